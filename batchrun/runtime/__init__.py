"""Requests to answers. Knows nothing of manifest or result files."""
