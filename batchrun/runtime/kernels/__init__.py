"""The tensor operations of a step: a plain PyTorch set, and faster sets that are checked against it.

Start with plain.py, which defines every operation. native.py (C++ for the CPU) and triton/ (for GPUs) override some of
them. selection.py picks a set at start-up, and keeps only the operations that pass self_check.py.
"""
