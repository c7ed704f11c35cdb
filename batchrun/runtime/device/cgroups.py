"""The limits that control groups put on this process. No torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# Per version, 2 and then 1: its limit, its usage, and its reclaimable page cache in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Each above this process, and whether it is of version 1. SLURM sets its limits on the job, not on the task."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, leaf = root / "sys/fs/cgroup" / (controllers and controller), Path(name.lstrip("/"))
            yield from ((mount / group, bool(controllers)) for group in (leaf, *leaf.parents))


def memory_headrooms(root: Path) -> Iterator[int]:
    """What is left under each limit."""
    for folder, is_old in _groups(root, "memory"):
        limit_file, usage_file, cache_keys = _MEMORY_FILES[is_old]
        with contextlib.suppress(OSError, ValueError):  # No such group here, or the limit is "max".
            headroom = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield max(headroom + sum(int(statistics.get(key, 0)) for key in cache_keys), 0)


def cpu_quotas(root: Path) -> Iterator[int]:
    """In whole cores, since threads that wait for a throttled one only spin."""
    for folder, is_old in _groups(root, "cpu"):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[is_old]).split())
            yield from [max(quota // period, 1)] * (quota > 0)
