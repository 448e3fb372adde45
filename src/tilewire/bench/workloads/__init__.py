"""Each workload declares its tensors, its call and the right answer. `driver` does the rest."""
