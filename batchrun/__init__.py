"""Offline batch inference. The names here are the public Python API; every submodule is internal."""

from batchrun.api import Engine, Summary, embed, label, read_results, run
from batchrun.core.errors import JobError, Refusal
from batchrun.version import __version__ as __version__

__all__ = ["Engine", "JobError", "Refusal", "Summary", "embed", "label", "read_results", "run"]
