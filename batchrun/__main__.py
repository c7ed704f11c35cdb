"""Makes `python -m batchrun` the same as the `batchrun` command."""

from batchrun.cli.main import main

main()
