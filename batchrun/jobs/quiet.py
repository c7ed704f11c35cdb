"""Keeps the warnings and progress bars of libraries out of the user's log."""

import logging
import os
import warnings

_STANDARD_ERROR = 2  # Its file descriptor.


def quiet_libraries() -> None:
    """Silence the libraries in this process, unless BATCHRUN_DEBUG is set.

    Call it before they are imported, and only in batchrun's own processes, never in a program that uses the API.
    """
    if os.environ.get("BATCHRUN_DEBUG"):
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not os.isatty(_STANDARD_ERROR):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
