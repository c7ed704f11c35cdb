"""Turns requests into answers by running a model. It knows nothing of manifests or result files.

Start with `engine.py`, which `loading.py` builds.
"""
