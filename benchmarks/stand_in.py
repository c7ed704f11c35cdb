"""Runs the batchrun command with a substitute for its worker processes, such as one that needs no model.

Usage: python -m benchmarks.stand_in WORKER_MODULE [batchrun's arguments]
"""

import sys
from pathlib import Path

from batchrun.cli.main import main
from batchrun.jobs.workers import process


def save_empty_model(folder: Path) -> Path:
    """Write a dummy model folder, and return it. A job can hash its files, but no real engine can load them."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text("{}")
    (folder / "model.safetensors").write_text("none")
    return folder


def run_with_workers(module: str) -> None:
    """Run batchrun's command line, starting each worker from `module` instead of the real worker module."""
    process.WORKER_COMMAND[-1] = module  # The command ends with "-m MODULE".
    main()


if __name__ == "__main__":
    run_with_workers(sys.argv.pop(1))
