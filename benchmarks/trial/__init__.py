"""What `scripts/gpu-trial` runs: the checks and measurements that need a GPU, in stages."""
