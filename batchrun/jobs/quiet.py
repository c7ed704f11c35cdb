"""Keeps libraries' advice out of the user's log."""

import logging
import os
import warnings


def quiet_libraries() -> None:
    """For our own processes only, before they import the libraries. BATCHRUN_DEBUG=1 lets everything through."""
    if os.environ.get("BATCHRUN_DEBUG"):
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
