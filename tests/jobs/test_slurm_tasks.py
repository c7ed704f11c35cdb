"""Tests how a SLURM task works out its shard from environment variables. No test needs a cluster.

A task is a member of a job array, or one of the processes that an `srun` command (a "step") starts.
"""

import os
import subprocess

import pytest

from batchrun.core.errors import Refusal
from batchrun.core.shards import WHOLE, Shard
from batchrun.io.folder import OutputFolder
from batchrun.jobs.slurm.tasks import shard_of_task
from tests.support.command import prompts

# The interactive shell of `srun --pty` has these variables. So does the first task of a step started from that shell.
FIRST_TASK_UNDER_PTY = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}


def array_variables(task_ids, task_id, step=1):
    """Return the variables that SLURM gives to one task of an array."""
    return {
        "SLURM_ARRAY_TASK_ID": str(task_id),
        "SLURM_ARRAY_TASK_MIN": str(min(task_ids)),
        "SLURM_ARRAY_TASK_MAX": str(max(task_ids)),
        "SLURM_ARRAY_TASK_COUNT": str(len(task_ids)),
        "SLURM_ARRAY_TASK_STEP": str(step),
    }


@pytest.mark.parametrize("task_ids", [range(8), range(1, 9), range(0, 16, 4)], ids=str)
def test_the_first_array_decides_the_shards_of_later_ones(tmp_path, task_ids):
    folder = OutputFolder(tmp_path)
    num_shards = len(task_ids)
    for position, task_id in enumerate(task_ids):
        assert shard_of_task(folder, array_variables(task_ids, task_id, task_ids.step)) == Shard(position, num_shards)

    # The output folder now records the first array, so a task keeps its shard when only a subset is resubmitted.
    fourth_id = task_ids[3]
    for subset in ([task_ids[1], fourth_id], [task_ids[2], fourth_id], [fourth_id]):
        assert shard_of_task(folder, array_variables(subset, fourth_id)) == Shard(3, num_shards)
    with pytest.raises(Refusal, match="not a part of it"):
        shard_of_task(folder, array_variables(range(20), 4))


@pytest.mark.parametrize("task_ids", [[1, 3, 5, 7], [0, 6, 16, 17, 18], [2, 5]])
def test_a_first_array_with_gaps_is_refused(tmp_path, task_ids):
    with pytest.raises(Refusal, match="cannot be known"):
        shard_of_task(OutputFolder(tmp_path), array_variables(task_ids, task_ids[0]))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, WHOLE),  # A batch script has these too, but runs only once.
        (FIRST_TASK_UNDER_PTY, Shard(0, 4)),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}, Shard(3, 4)),
        # Three array tasks with two step tasks each make six shards. This process is the last of them.
        (array_variables(range(3), 2) | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, Shard(5, 6)),
    ],
)
def test_only_a_real_step_splits_by_task(tmp_path, environment, expected):
    # A process in a new session has no terminal, like a step's task.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as task:
        shard = shard_of_task(OutputFolder(tmp_path), environment | {"SLURM_TASK_PID": str(task.pid)})
    assert shard == expected


def test_a_command_in_an_interactive_shell_runs_the_whole_job(quick_job):
    quick_job.write(prompts(20))
    # Imitate `srun --pty`: --ctty makes stdin the shell's controlling terminal, and SLURM_TASK_PID is the shell's pid.
    shell = ["setsid", "--wait", "--ctty", "sh", "-c", 'SLURM_TASK_PID=$$ "$@"', "sh"]
    command = [*shell, *quick_job.command, *quick_job.arguments()]
    screen, terminal = os.openpty()
    subprocess.run(command, stdin=terminal, env=os.environ | FIRST_TASK_UNDER_PTY, check=True, timeout=100)
    os.close(screen)
    os.close(terminal)
    quick_job.assert_complete(20)
