"""A query in progress: from its branches in the radix tree to its answer. Start with `tasks.py`."""
