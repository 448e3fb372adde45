"""Each workload declares its tensors, its call and the right answer. `_driver` does the rest."""
