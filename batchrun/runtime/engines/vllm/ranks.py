"""Makes vLLM's worker processes exit when the process that started them does.

A rank is one of the processes across which vLLM splits a model. Each rank imports this module before it loads the
model, because `Rank` is registered as vLLM's worker extension. That import runs the last line of this file.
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
        """Delete the shared-memory files that CPU ranks use. Call this once all ranks have mapped them.

        The mappings stay valid. Files left in place would outlive a killed process and keep using memory.
        """
        name = os.environ.get("VLLM_DIST_IDENT")
        if name:
            for path in Path("/dev/shm").glob(f"{name}-*-cpushm_*"):
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def tied_to_this_process(num_ranks: int) -> Iterator[None]:
    """Make ranks that start inside the block exit with this process, and divide its threads among them."""
    threads_per_rank = str(max(torch.get_num_threads() // num_ranks, 1))
    rank_environment = {
        _PARENT_VARIABLE: str(os.getpid()),
        "OMP_NUM_THREADS": threads_per_rank,
        "MKL_NUM_THREADS": threads_per_rank,
    }
    original_environment = dict(os.environ)
    os.environ.update(rank_environment)
    try:
        yield
    finally:
        # vLLM itself sets LD_PRELOAD for the ranks. Restore that too, so that other child processes do not inherit it.
        for name in (*rank_environment, "LD_PRELOAD"):
            if name in original_environment:
                os.environ[name] = original_environment[name]
            else:
                os.environ.pop(name, None)


def _end_with_parent_if_rank() -> None:
    """Arrange for this process to exit when its parent does, if it is a rank.

    vLLM's own monitoring only closes the ranks' queues. A rank that is blocked waiting for a dead rank never notices.
    """
    parent = int(os.environ.get(_PARENT_VARIABLE, os.getpid()))
    if parent == os.getpid():  # This process is not a rank: the variable is unset, or holds its own id.
        return
    end_with_parent()
    if os.getppid() != parent:  # The parent exited before `end_with_parent` took effect.
        os._exit(1)


_end_with_parent_if_rank()
