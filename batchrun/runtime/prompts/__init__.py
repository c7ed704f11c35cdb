"""Turns requests into the token ids that a model reads. `renderer.py` is the way in."""
