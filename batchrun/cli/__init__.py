"""The command line. Each command has a file with its flags, its call and its printing, and `main.py` gathers them.

`run.py` is `batchrun` itself. `options.py` declares flags, `help.py` lays out `--help`, and `common.py` has the steps
that several commands share. A command imports its work inside its function, so that `--help` is quick.
"""
