"""Keeps a process from outliving the one that it works for. It imports no torch."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.


def end_with_parent() -> None:
    """Have Linux kill this process when its parent ends. That works even while the interpreter is stuck in a kernel."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
