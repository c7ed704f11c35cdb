"""Ties vLLM's processes to the one that started them. Each imports this module before it loads the model.

A rank is one of the processes among which vLLM splits a model.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from batchrun.runtime.device.parent import end_with_parent

_PARENT_VARIABLE = "BATCHRUN_VLLM_PARENT"  # Holds the id of the process that starts the ranks.


class Rank:
    """An extension of vLLM's worker. Its methods are called in every rank, through `collective_rpc`."""

    def unlink_shared_memory(self) -> None:
        """Remove the files of the memory that ranks on a CPU share, once all of them have mapped it.

        The files would outlast a killed process, and hold memory.
        """
        name = os.environ.get("VLLM_DIST_IDENT")
        if name:
            for path in Path("/dev/shm").glob(f"{name}-*-cpushm_*"):
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def tied_to_this_process(num_ranks: int) -> Iterator[None]:
    """Make the ranks that start within the block end with this process, and share out its threads among them."""
    threads_per_rank = str(max(torch.get_num_threads() // num_ranks, 1))
    for_ranks = {
        _PARENT_VARIABLE: str(os.getpid()),
        "OMP_NUM_THREADS": threads_per_rank,
        "MKL_NUM_THREADS": threads_per_rank,
    }
    before = dict(os.environ)
    os.environ.update(for_ranks)
    try:
        yield
    finally:
        # vLLM also sets LD_PRELOAD for them, which is not for other children.
        for name in (*for_ranks, "LD_PRELOAD"):
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)


def _end_with_parent_if_rank() -> None:
    """In a rank, arrange to end when its parent does.

    vLLM's own watch only closes their queues, which a rank that waits for a lost one never looks at.
    """
    parent = int(os.environ.get(_PARENT_VARIABLE, os.getpid()))
    if parent == os.getpid():
        return
    end_with_parent()
    if os.getppid() != parent:  # It has ended already.
        os._exit(1)


_end_with_parent_if_rank()
