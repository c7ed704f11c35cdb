"""Offline batch inference. The public Python API is `read_results`; every submodule is internal."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow

__version__ = "0.1.0"
__all__ = ["read_results"]


def read_results(output: str | os.PathLike[str]) -> "pyarrow.Table":
    """The current row of every (`id`, `question_id`) in an output folder, at any time, during a run too."""
    from batchrun.io.reader import read_current_rows  # Keeps pyarrow out of `batchrun --help`.

    return read_current_rows(output)
