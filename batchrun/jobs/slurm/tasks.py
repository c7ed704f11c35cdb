"""Works out which shard a run without --shard is to take, from SLURM's environment variables."""

import os
from collections.abc import Mapping

import psutil

from batchrun.core.errors import Refusal
from batchrun.core.shards import Shard
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console

_ARRAY_PIN = "array"
_REMEDY = "give each task its --shard I/N"


def shard_of_task(folder: OutputFolder, environment: Mapping[str, str] = os.environ) -> Shard:
    """Return this process's shard, which outside SLURM is the whole job.

    An array splits the job, and the tasks of an srun step split their array task's share.
    """
    rank = 0
    num_shards = 1
    if "SLURM_ARRAY_TASK_ID" in environment:
        rank, num_shards = _array_rank(folder, environment)

    # A batch script sees SLURM_NTASKS and SLURM_PROCID too, but runs once. So does a shell under `srun --pty`.
    if "SLURM_STEP_NUM_TASKS" in environment and not _is_interactive(environment):
        step_rank = _number(environment, "SLURM_PROCID")
        step_size = _number(environment, "SLURM_STEP_NUM_TASKS")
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
    # Steps that such a shell starts inherit its variable, but their tasks have no terminal.
    try:
        task_pid = int(environment.get("SLURM_TASK_PID", ""))
        return psutil.Process(task_pid).terminal() is not None
    except (ValueError, psutil.Error):  # The task's process cannot be seen, as from inside a container.
        return psutil.Process().terminal() is not None


def stored_array(folder: OutputFolder) -> range | None:
    """Return the task ids of the output's first array, if it had one. A task's shard is its position among them."""
    pinned = folder.pinned(_ARRAY_PIN)
    if not pinned:
        return None
    return range(pinned["first"], pinned["last"] + 1, pinned["step"])


def store_array(folder: OutputFolder, tasks: range, replace: bool = False) -> None:
    """Record the task ids of the array that splits the output. An earlier record stays unless `replace` is set."""
    folder.pin(_ARRAY_PIN, {"first": tasks[0], "last": tasks[-1], "step": tasks.step}, replace)


def _array_rank(folder: OutputFolder, environment: Mapping[str, str]) -> tuple[int, int]:
    """Return this task's position in the output's first array, and the size of that array.

    The variables of a resubmitted subset look like those of a small array, so the first array's ids are stored.
    """
    task_id = _number(environment, "SLURM_ARRAY_TASK_ID")
    first = _number(environment, "SLURM_ARRAY_TASK_MIN")
    last = _number(environment, "SLURM_ARRAY_TASK_MAX")
    count = _number(environment, "SLURM_ARRAY_TASK_COUNT")
    step = 1
    if "SLURM_ARRAY_TASK_STEP" in environment:
        step = max(_number(environment, "SLURM_ARRAY_TASK_STEP"), 1)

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


def _number(environment: Mapping[str, str], name: str) -> int:
    if not environment.get(name, "").isdecimal():
        raise Refusal(f"{name} is not set to a number, so this SLURM task's shard cannot be known; {_REMEDY}")
    return int(environment[name])
