"""The text of a job's sbatch script."""

import re
import sys
from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.core.shards import as_ranges
from batchrun.jobs.command_line import arguments_for, shell_word
from batchrun.jobs.records import Submission

_WARNING_SECONDS = 60
_SET_BY_US = re.compile(r"-a|--(arr(ay?)?|wrap)(=|$)")

_BODY = """
# Written by batchrun submit. Each array task runs one shard, and resumes where it stopped.
export HF_HUB_OFFLINE=1

# SLURM warns only this shell before the time limit, and a shell runs no trap while a foreground command runs.
time_is_up=
trap 'time_is_up=yes interrupted=yes; kill -TERM $pid 2>/dev/null' USR1
trap 'interrupted=yes; kill -TERM $pid 2>/dev/null' TERM

{command} \\
    --shard="$SLURM_ARRAY_TASK_ID/{shards}" &
pid=$!
while interrupted=; wait $pid; status=$?; [[ $interrupted ]]; do :; done

# 75: it saved its rows and stopped. 143: the signal came before it had begun.
if [[ $time_is_up && ($status == 75 || $status == 143) ]]; then
    if (( ${{SLURM_RESTART_COUNT:-0}} < {max_requeues} )); then
        echo "batchrun: the time limit is near; requeueing" >&2
        # Not $SLURM_JOB_ID: for one of the tasks, that names the whole array.
        scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"
    else
        echo "batchrun: giving up after {max_requeues} requeue(s); submit again to go on" >&2
    fi
fi
exit $status
"""


def sbatch_options(submission: Submission, tasks: list[int], logs: Path) -> list[str]:
    """Ours, then the user's, which therefore win."""
    for option in submission.sbatch_options:
        if _SET_BY_US.match(option):
            raise Refusal(f"batchrun submit cannot pass on {option}; use --shards and --max-running")
    if submission.sbatch_options and not submission.sbatch_options[0].startswith("-"):
        raise Refusal(f"{submission.sbatch_options[0]} is not an option of batchrun or sbatch")
    cap = f"%{submission.max_running}" if submission.max_running else ""
    options = [
        "--job-name=batchrun",
        f"--array={as_ranges(tasks)}{cap}",
        f"--output={str(logs).replace('%', '%%')}/%A_%a.log",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:USR1@{_WARNING_SECONDS}",
        *submission.sbatch_options,
    ]
    if "\\" in str(logs) or not all(option.isprintable() for option in options):
        raise Refusal("SLURM cannot take a control character in an option, or a backslash in the output's path")
    return options


def sbatch_script(submission: Submission, options: list[str]) -> str:
    header = "".join(("\n#SBATCH " if each.startswith("-") else " ") + _directive_word(each) for each in options)
    words = [f"{shell_word(sys.executable)} -P -m batchrun", *map(shell_word, arguments_for(submission.job))]
    body = _BODY.format(command=" \\\n    ".join(words), shards=submission.shards, max_requeues=submission.max_requeues)
    return f"#!/bin/bash{header}\n{body}"


def _directive_word(word: str) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    return word if re.fullmatch(r"[\w@%+=:,./-]+", word) else '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'
