"""Reads a manifest, which is a job's input files, into typed and checked requests. Nothing here imports torch.

`manifest.py` opens the files, a reader in `formats/` gives their records, and `parser.py` makes requests of each.
Throughout, a folded name is a column's name in lower case and trimmed, and an origin is how a message says where a
record is, like "data.csv, line 3".
"""
