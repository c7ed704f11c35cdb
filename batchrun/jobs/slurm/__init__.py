"""Running under SLURM, and submitting to it."""
