"""The symmetric heap, and the table through which kernels find it."""
