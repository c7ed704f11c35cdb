"""Which shard a SLURM task is to run."""

import os
from collections.abc import Mapping

import psutil

from batchrun.core.errors import Refusal
from batchrun.core.shards import Shard
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console

_PIN = "array"
_REMEDY = "give each task its --shard I/N"


def shard_of_task(folder: OutputFolder, environment: Mapping[str, str] = os.environ) -> Shard:
    """An array splits the job, and the tasks of an srun step split their array task's share."""
    rank, count = _array_rank(folder, environment) if "SLURM_ARRAY_TASK_ID" in environment else (0, 1)
    # A batch script sees SLURM_NTASKS and SLURM_PROCID too, but runs once. So does a shell under `srun --pty`.
    if "SLURM_STEP_NUM_TASKS" in environment and not _is_interactive(environment):
        task, tasks = _number(environment, "SLURM_PROCID"), _number(environment, "SLURM_STEP_NUM_TASKS")
        if task >= tasks:
            raise Refusal(f"SLURM_PROCID is {task} in a step of {tasks} tasks; {_REMEDY}")
        rank, count = rank * tasks + task, count * tasks
    if count > 1:
        console.say(f"this SLURM task runs shard {rank}/{count}; --shard 0/1 would run the whole manifest")
    return Shard(rank, count)


def _is_interactive(environment: Mapping[str, str]) -> bool:
    """Steps that such a shell starts inherit its variable, but their tasks have no terminal."""
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    try:
        return psutil.Process(int(environment.get("SLURM_TASK_PID", ""))).terminal() is not None
    except (ValueError, psutil.Error):  # In a container, say.
        return psutil.Process().terminal() is not None


def stored_array(folder: OutputFolder) -> range | None:
    """The task ids of the output's first array. A task's shard is its place among them."""
    pinned = folder.pinned(_PIN)
    return range(pinned["first"], pinned["last"] + 1, pinned["step"]) if pinned else None


def store_array(folder: OutputFolder, tasks: range, replace: bool = False) -> None:
    folder.pin(_PIN, {"first": tasks[0], "last": tasks[-1], "step": tasks.step}, replace)


def _array_rank(folder: OutputFolder, environment: Mapping[str, str]) -> tuple[int, int]:
    """The variables of a resubmitted subset look like those of a small array, so the first array's ids are stored."""
    task, first, last, count = (_number(environment, f"SLURM_ARRAY_TASK_{n}") for n in ("ID", "MIN", "MAX", "COUNT"))
    step = _number(environment, "SLURM_ARRAY_TASK_STEP") if "SLURM_ARRAY_TASK_STEP" in environment else 1
    if stored_array(folder) is None:
        tasks = range(first, last + 1, max(step, 1))
        if len(tasks) != count or task not in tasks:
            raise Refusal(
                f"this array of {count} tasks from {first} to {last} has gaps, and {folder.path} knows no earlier "
                f"array, so the task's shard cannot be known; submit a range like --array=0-{count - 1}, or {_REMEDY}"
            )
        folder.check_writable()
        store_array(folder, tasks)
    stored = stored_array(folder) or range(0)
    if count > len(stored) or not all(each in stored for each in (task, first, last)):
        raise Refusal(
            f"{folder.path} was split by the array {stored[0]}-{stored[-1]}:{stored.step}, and this one ({first} to "
            f"{last}) is not a part of it; for another split, {_REMEDY}, or use `batchrun submit`"
        )
    return stored.index(task), len(stored)


def _number(environment: Mapping[str, str], name: str) -> int:
    if not environment.get(name, "").isdecimal():
        raise Refusal(f"{name} is not set to a number, so this SLURM task's shard cannot be known; {_REMEDY}")
    return int(environment[name])
