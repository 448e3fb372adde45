"""The model of a GPU: programs, streams, heaps and memory accesses."""
