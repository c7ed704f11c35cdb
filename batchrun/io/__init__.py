"""The output folder: its schema, crash-safe writing, the index of stored rows, and reading. It imports no torch."""
