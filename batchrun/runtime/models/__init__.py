"""Turns the files of a checkpoint into a network that an engine can run."""
