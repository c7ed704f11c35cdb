"""What `scripts/gpu-trial` runs: all that is to be learnt on a GPU, in stages."""
