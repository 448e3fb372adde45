"""Expert parallelism. Each token has `TOP_K` slots, and each slot names an expert, or -1.

Routing gives every rank `places` [ranks, capacity, TOP_K]: for each slot of each rank's tokens, its row among
those of this rank's experts, or -1. Rows are in order of expert, source rank, token and slot. It also gives
`owners` [tokens, TOP_K]: for each of the rank's own slots, the rank of its expert, or -1.

Where all ranks hold the same tokens, `places` has only the rank's own, and the `local` kernels send nothing.
"""
