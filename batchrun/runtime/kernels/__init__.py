"""The tensor operations of a step: a plain PyTorch set, and faster sets that are checked against it."""
