"""A request in progress: from its branches in the tree to its answer."""
