"""The batchrun command with other workers: python -m benchmarks.stand_in WORKER_MODULE [arguments]"""

import sys
from pathlib import Path

from batchrun.cli.main import main
from batchrun.jobs.workers import process


def save_empty_model(folder: Path) -> Path:
    """Enough files for the job layer to hash."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text("{}")
    (folder / "model.safetensors").write_text("none")
    return folder


def run_with_workers(module: str) -> None:
    process.WORKER_COMMAND[-1] = module
    main()


if __name__ == "__main__":
    run_with_workers(sys.argv.pop(1))
