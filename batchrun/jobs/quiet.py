"""Keeps the warnings and progress bars of libraries out of the user's log."""

import logging
import os
import warnings

_STDERR_FD = 2


def quiet_libraries() -> None:
    """Silence the libraries in this process, unless BATCHRUN_DEBUG is set.

    Call it before importing them. It changes global settings, so call it only in batchrun's own processes, and never
    in a user's program that imports batchrun.
    """
    if os.environ.get("BATCHRUN_DEBUG"):
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not os.isatty(_STDERR_FD):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
