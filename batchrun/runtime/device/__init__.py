"""The machine that a worker runs on: its devices, its memory and its limits."""
