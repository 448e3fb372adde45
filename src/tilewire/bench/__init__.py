"""What `tilewire bench` runs: workloads, their baselines, and sweeps over them."""
