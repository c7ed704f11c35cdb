"""Keeps a child process from outliving its parent. It does not import torch."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.


def end_with_parent() -> None:
    """Have Linux kill this process when its parent ends. This works even if Python is stuck in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
