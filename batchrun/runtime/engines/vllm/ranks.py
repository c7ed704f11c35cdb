"""Ties vLLM's processes to the one that started them. Each imports this module before it loads the model."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from batchrun.runtime.device.parent import end_with_parent

_PARENT = "BATCHRUN_VLLM_PARENT"


class Rank:
    """An extension of vLLM's worker."""

    def unlink_shared_memory(self) -> None:
        """Once all ranks on a CPU have mapped it. Its files would outlast a killed process, and hold memory."""
        if name := os.environ.get("VLLM_DIST_IDENT"):
            for path in Path("/dev/shm").glob(f"{name}-*-cpushm_*"):
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def tied_to_this_process(count: int) -> Iterator[None]:
    """For ranks that start meanwhile. They also share out its threads."""
    added = {_PARENT: str(os.getpid()), "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1))}
    added["MKL_NUM_THREADS"], before = added["OMP_NUM_THREADS"], dict(os.environ)
    os.environ.update(added)
    try:
        yield
    finally:  # vLLM also sets LD_PRELOAD for them, which is not for other children.
        for name in (*added, "LD_PRELOAD"):
            os.environ.pop(name, None)
            os.environ.update({name: before[name]} if name in before else {})


# vLLM's own watch only closes their queues, which a rank that waits for a lost one never looks at.
if (_parent := int(os.environ.get(_PARENT, os.getpid()))) != os.getpid():
    end_with_parent()
    if os.getppid() != _parent:
        os._exit(1)
