"""Chooses the shard for a run without --shard, from SLURM's environment variables.

In this file, a task is a SLURM task: a member of a job array, or one of the processes that srun starts.
"""

import os
from collections.abc import Mapping

import psutil

from batchrun.core.errors import Refusal
from batchrun.core.shards import Shard
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console

_ARRAY_PIN = "array"  # The name under which the output folder stores the task ids of the array that split the job.
_REMEDY = "give each task its --shard I/N"


def shard_of_task(folder: OutputFolder, environment: Mapping[str, str] = os.environ) -> Shard:
    """Return this process's shard, which outside SLURM is the whole job.

    A job array splits the job, and an srun step splits each share further. For example, with an array of 4 and srun
    steps of 2 tasks, the second process of the array's last task gets shard 7/8.
    """
    rank = 0
    num_shards = 1
    if "SLURM_ARRAY_TASK_ID" in environment:
        rank, num_shards = _array_rank(folder, environment)

    # SLURM_NTASKS is not used, because a batch script also has it and SLURM_PROCID, yet runs only once.
    # An interactive shell under `srun --pty` is a step, but a command typed there also runs only once.
    if "SLURM_STEP_NUM_TASKS" in environment and not _is_interactive(environment):
        step_rank = _int_variable(environment, "SLURM_PROCID")
        step_size = _int_variable(environment, "SLURM_STEP_NUM_TASKS")
        if step_rank >= step_size:
            raise Refusal(f"SLURM_PROCID is {step_rank} in a step of {step_size} tasks; {_REMEDY}")
        rank = rank * step_size + step_rank
        num_shards *= step_size

    if num_shards > 1:
        console.say(f"this SLURM task runs shard {rank}/{num_shards}; --shard 0/1 would run the whole manifest")
    return Shard(rank, num_shards)


def _is_interactive(environment: Mapping[str, str]) -> bool:
    """Return whether this process was started from the shell of `srun --pty`."""
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    # An srun step started from that shell inherits SLURM_PTY_PORT. Unlike the shell, its tasks have no terminal.
    try:
        task_pid = int(environment.get("SLURM_TASK_PID", ""))
        return psutil.Process(task_pid).terminal() is not None
    except (ValueError, psutil.Error):  # The task's process cannot be seen, as from inside a container.
        return psutil.Process().terminal() is not None


def stored_array(folder: OutputFolder) -> range | None:
    """Return the task ids of the array that split the job, or None. A task's shard is its position among these ids."""
    pinned = folder.pinned(_ARRAY_PIN)
    if not pinned:
        return None
    return range(pinned["first"], pinned["last"] + 1, pinned["step"])


def store_array(folder: OutputFolder, tasks: range, replace: bool = False) -> None:
    """Record the task ids of the array that splits the output. An earlier record stays unless `replace` is set."""
    folder.pin(_ARRAY_PIN, {"first": tasks[0], "last": tasks[-1], "step": tasks.step}, replace)


def _array_rank(folder: OutputFolder, environment: Mapping[str, str]) -> tuple[int, int]:
    """Return this task's position in the array that first split the job, and the size of that array.

    Resubmitting tasks 2-3 of an array 0-7 looks the same in the environment as a new array of two tasks. So the first
    array's ids are stored in the output folder, and later arrays are treated as subsets of it.
    """
    task_id = _int_variable(environment, "SLURM_ARRAY_TASK_ID")
    first = _int_variable(environment, "SLURM_ARRAY_TASK_MIN")
    last = _int_variable(environment, "SLURM_ARRAY_TASK_MAX")
    count = _int_variable(environment, "SLURM_ARRAY_TASK_COUNT")
    step = 1
    if "SLURM_ARRAY_TASK_STEP" in environment:
        step = max(_int_variable(environment, "SLURM_ARRAY_TASK_STEP"), 1)

    if stored_array(folder) is None:
        task_ids = range(first, last + 1, step)
        if len(task_ids) != count or task_id not in task_ids:
            raise Refusal(
                f"this array of {count} tasks from {first} to {last} has gaps, and {folder.path} knows no earlier "
                f"array, so the task's shard cannot be known; submit a range like --array=0-{count - 1}, or {_REMEDY}"
            )
        folder.check_writable()
        store_array(folder, task_ids)

    stored = stored_array(folder) or range(0)  # Read again, since another array may have stored its ids first.
    is_subset = count <= len(stored) and task_id in stored and first in stored and last in stored
    if not is_subset:
        raise Refusal(
            f"{folder.path} was split by the array {stored[0]}-{stored[-1]}:{stored.step}, and this one ({first} to "
            f"{last}) is not a part of it; for another split, {_REMEDY}, or use `batchrun submit`"
        )
    return stored.index(task_id), len(stored)


def _int_variable(environment: Mapping[str, str], name: str) -> int:
    if not environment.get(name, "").isdecimal():
        raise Refusal(f"{name} is not set to a number, so this SLURM task's shard cannot be known; {_REMEDY}")
    return int(environment[name])
