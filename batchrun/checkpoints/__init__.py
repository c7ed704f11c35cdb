"""Finds, describes and hashes a model's files. No torch."""
