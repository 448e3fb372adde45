"""The persistent GEMM: one tile schedule, one loop, and an entry point for each role."""
