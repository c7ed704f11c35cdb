"""Offline batch inference. The names here are the public Python API; every submodule is internal."""

from batchrun.api import Engine, Summary, read_results, run
from batchrun.errors import JobError, Refusal

__version__ = "0.3.0"
__all__ = ["Engine", "JobError", "Refusal", "Summary", "read_results", "run"]
