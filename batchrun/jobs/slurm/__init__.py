"""Submits a job to SLURM as an array, and works out which shard a SLURM task is to run."""
