"""How much memory this process can really use, and how it gives it back. No torch."""

import atexit
import contextlib
import ctypes
import gc
from collections.abc import Iterator
from pathlib import Path

import psutil

# Per cgroup version: where it is mounted, its limit, its usage, and its reclaimable page cache in memory.stat.
_V2 = ("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *cgroup_headrooms(Path("/"))])


def cgroup_headrooms(root: Path) -> Iterator[int]:
    """What is left under each limit above this process. SLURM sets its limit on the job, not on the task's leaf."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_keys = _V1 if controllers else _V2
        leaf = Path(name.lstrip("/"))
        for group in (leaf, *leaf.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with contextlib.suppress(OSError, ValueError):  # No such group here, or the limit is "max".
                headroom = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(headroom + sum(int(statistics.get(key, 0)) for key in cache_keys), 0)


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's activations back to the system, only to fault them in again."""
    with contextlib.suppress(AttributeError):  # Another C library.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # What loading left behind.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it accepts.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def collect_garbage_rarely() -> None:
    """Imports and steps make thousands of small objects, and each collection would walk all that is loaded."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.
    gc.set_threshold(50_000)


def collect_garbage_briefly() -> None:
    """For a loop that keeps a device busy: many collections of a few young objects, and hardly any of all."""
    gc.set_threshold(300, 0, 2000)
