"""Queueing kernels and copies, in the order that all ranks share."""
