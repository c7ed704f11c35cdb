"""Asks SLURM which tasks of earlier submissions are still waiting or running."""

import getpass
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable

from batchrun.core.errors import JobError, one_line
from batchrun.jobs.records import Submission


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    """Without the variables by which a user narrows a listing, or turns it to another cluster."""
    plain = {
        name: each
        for name, each in os.environ.items()
        if not name.startswith(("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS"))
    }
    return subprocess.run(command, env=plain, capture_output=True, text=True, check=False)


def own_cluster() -> str | None:
    found = shutil.which("scontrol") and re.search(
        r"^ClusterName\s*= (\S+)", _ask("scontrol", "show", "config").stdout, re.MULTILINE
    )
    return found[1] if found else None


def queued_tasks(submissions: Iterable[Submission]) -> set[int]:
    """A job's id means something only on its own cluster."""
    job_ids: dict[tuple[str | None, str], set[str | None]] = defaultdict(set)
    for each in submissions:
        job_ids[each.cluster, each.user or getpass.getuser()].add(each.slurm_job_id)
    if not job_ids or shutil.which("squeue") is None:
        return set()
    here, tasks = own_cluster(), set()
    for (cluster, user), earlier in job_ids.items():
        where = "--federation" if cluster in (None, here) else f"--clusters={cluster}"
        # Without --all, hidden partitions are left out.
        listed = _ask("squeue", "--noheader", "--array", "--all", where, f"--user={user}", "--format=%F %K")
        if listed.returncode:
            place = "" if cluster in (None, here) else f" on the cluster {cluster}"
            raise JobError(
                f"squeue cannot say which shards are still queued{place}: {one_line(Exception(listed.stderr))}"
            )
        pairs = (line.partition(" ") for line in listed.stdout.splitlines())
        tasks |= {int(task) for job_id, _, task in pairs if job_id in earlier and task.isdecimal()}
    return tasks
