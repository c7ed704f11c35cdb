"""Measurements of batchrun. docs/internals/performance.md has the method and the figures."""
