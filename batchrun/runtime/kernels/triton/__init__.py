"""The GPU's fast path, in Triton."""
