"""Asks SLURM which array tasks of earlier submissions are still waiting or running, to avoid resubmitting them."""

import getpass
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from batchrun.core.errors import JobError, one_line
from batchrun.jobs.records import Submission

# These environment variables filter the output of squeue and scontrol, or point them at another cluster.
_FILTER_VARIABLE_PREFIXES = ("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS")


class _QueuedTask(NamedTuple):
    job_id: str  # The id of the whole array job.
    task_id: int  # The task's index in the array.


def own_cluster() -> str | None:
    """Return the name of this machine's cluster, or None if SLURM does not give one."""
    if shutil.which("scontrol") is None:
        return None
    configuration = _run_unfiltered("scontrol", "show", "config").stdout
    match = re.search(r"^ClusterName\s*= (\S+)", configuration, re.MULTILINE)
    return match[1] if match else None


def queued_tasks(submissions: Iterable[Submission]) -> set[int]:
    """Return the ids of the submissions' array tasks that are waiting or running."""
    # Job ids are unique only within a cluster, so query each cluster separately.
    job_ids_by_cluster_and_user: dict[tuple[str | None, str], set[str | None]] = defaultdict(set)
    for submission in submissions:
        user = submission.user or getpass.getuser()
        job_ids_by_cluster_and_user[submission.cluster, user].add(submission.slurm_job_id)
    if not job_ids_by_cluster_and_user or shutil.which("squeue") is None:
        return set()

    local_cluster = own_cluster()
    task_ids = set()
    for (cluster, user), job_ids in job_ids_by_cluster_and_user.items():
        remote_cluster = None if cluster == local_cluster else cluster
        for task in _list_queue(user, remote_cluster):
            if task.job_id in job_ids:
                task_ids.add(task.task_id)
    return task_ids


def _list_queue(user: str, remote_cluster: str | None) -> list[_QueuedTask]:
    """Return all of a user's array tasks on `remote_cluster`, or on the local cluster if that is None."""
    scope = "--federation" if remote_cluster is None else f"--clusters={remote_cluster}"
    # Without --all, hidden partitions are left out. %F is the array's job id, and %K the task's id within it.
    squeue = _run_unfiltered("squeue", "--noheader", "--array", "--all", scope, f"--user={user}", "--format=%F %K")
    if squeue.returncode:
        place = "" if remote_cluster is None else f" on the cluster {remote_cluster}"
        reason = one_line(Exception(squeue.stderr))  # `one_line` accepts only exceptions.
        raise JobError(f"squeue cannot say which shards are still queued{place}: {reason}")

    tasks = []
    for line in squeue.stdout.splitlines():
        job_id, _, task_id = line.partition(" ")
        if task_id.isdecimal():  # Other lines are headings, or jobs that are not arrays.
            tasks.append(_QueuedTask(job_id, int(task_id)))
    return tasks


def _run_unfiltered(*command: str) -> subprocess.CompletedProcess[str]:
    """Run a SLURM command without the environment variables that would hide jobs from it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FILTER_VARIABLE_PREFIXES)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
