"""Reads an output: its current rows, the wide table, reviews, overlays, exports and their metrics."""
