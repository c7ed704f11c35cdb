"""Fits things to a model: tuned tasks, linear probes, draft heads and statistics of the KV cache."""
