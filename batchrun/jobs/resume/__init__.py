"""Compares what a job asks for with what its output has stored, so that a run does only what is left."""
