"""Expert parallelism. Each token has `TOP_K` slots, and each slot names an expert, or -1.

Routing gives every rank `places` [ranks, capacity, TOP_K]: for each slot of each rank's tokens, its row among
those of this rank's experts, or -1. Rows are in order of expert, source rank, token and slot.
"""
