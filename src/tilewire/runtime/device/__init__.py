"""Where a rank runs: a GPU, a partition of one, or the interpreter."""
