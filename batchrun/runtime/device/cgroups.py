"""Reads this process's memory and CPU limits from Linux control groups (cgroups). It does not import torch.

Each function takes the root of the file system, so that tests can pass a fake directory tree.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Layout(NamedTuple):
    """The file names and keys that one version of cgroups uses."""

    memory_limit_file: str
    memory_usage_file: str
    page_cache_keys: tuple[str, ...]  # The lines of memory.stat that count reclaimable page cache.
    cpu_quota_files: tuple[str, ...]  # Together they hold two numbers: the quota, and the period that it applies to.


_VERSION_1 = _Layout(
    memory_limit_file="memory.limit_in_bytes",
    memory_usage_file="memory.usage_in_bytes",
    page_cache_keys=("total_active_file", "total_inactive_file"),
    cpu_quota_files=("cpu.cfs_quota_us", "cpu.cfs_period_us"),
)
_VERSION_2 = _Layout(
    memory_limit_file="memory.max",
    memory_usage_file="memory.current",
    page_cache_keys=("active_file", "inactive_file"),
    cpu_quota_files=("cpu.max",),
)


def memory_headrooms(root: Path) -> Iterator[int]:
    """Yield the bytes that are left under each memory limit. Page cache counts as free."""
    for folder, layout in _enclosing_groups(root, "memory"):
        try:
            limit = int((folder / layout.memory_limit_file).read_text())
            usage = int((folder / layout.memory_usage_file).read_text())
            stat_lines = (folder / "memory.stat").read_text().splitlines()
            statistics = dict(line.split() for line in stat_lines)
            page_cache = sum(int(statistics.get(key, 0)) for key in layout.page_cache_keys)
        except (OSError, ValueError):  # The group's files are missing, or its limit is "max" (unlimited).
            continue
        yield max(limit - usage + page_cache, 0)


def cpu_quotas(root: Path) -> Iterator[int]:
    """Yield each CPU quota as a number of cores, rounded down but at least 1.

    Rounding up would get a thread throttled, and the other threads would only spin while they wait for it.
    """
    for folder, layout in _enclosing_groups(root, "cpu"):
        try:
            text = " ".join((folder / name).read_text() for name in layout.cpu_quota_files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # The group's files are missing, or its quota is "max" (unlimited).
            continue
        if quota > 0:  # Version 1 writes -1 for no limit.
            yield max(quota // period, 1)


def _enclosing_groups(root: Path, controller: str) -> Iterator[tuple[Path, _Layout]]:
    """Yield the folder and the layout of this process's group, and of all its ancestors.

    The ancestors matter because SLURM sets its limits on the job, and not on the task.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        # A line looks like "4:memory:/slurm/job_1" in version 1, and like "0::/slurm/job_1" in version 2.
        _, controllers, group_name = membership.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            layout = _VERSION_2
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            layout = _VERSION_1
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        innermost = Path(group_name.lstrip("/"))
        for group in (innermost, *innermost.parents):
            yield mount / group, layout
