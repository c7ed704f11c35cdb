"""Composes the options and the script that `batchrun submit` gives to sbatch. Nothing here needs a cluster."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.core.shards import as_ranges
from batchrun.jobs.command_line import arguments_for, shell_word
from batchrun.jobs.records import Submission

_WARNING_SECONDS = 60  # SLURM signals the script this long before the time limit.
# Users may not pass --array (also spelt -a, --arr or --arra) or --wrap, which would override the array or the script.
_RESERVED_OPTION = re.compile(r"-a|--(arr(ay?)?|wrap)(=|$)")

# The script runs batchrun in the background, so that the shell can forward signals to it. A trapped signal makes `wait`
# return early, so the `while` line waits again until it has the real exit status. This is a template for `str.format`,
# so the shell's own braces are doubled.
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
    """Return the sbatch options that run these array tasks. The user's options come last, to take precedence."""
    _check_user_options(submission.sbatch_options)
    array = as_ranges(tasks)
    if submission.max_running:
        array += f"%{submission.max_running}"
    # In --output, "%" starts a placeholder: %A is the array's job id, and %a is the task's index.
    escaped_logs = str(logs).replace("%", "%%")
    options = [
        "--job-name=batchrun",
        f"--array={array}",
        f"--output={escaped_logs}/%A_%a.log",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:USR1@{_WARNING_SECONDS}",  # "B:" sends the signal only to the batch shell.
        *submission.sbatch_options,
    ]
    if "\\" in str(logs) or not all(option.isprintable() for option in options):
        raise Refusal("SLURM cannot take a control character in an option, or a backslash in the output's path")
    return options


def _check_user_options(options: Sequence[str]) -> None:
    for option in options:
        if _RESERVED_OPTION.match(option):
            raise Refusal(f"batchrun submit cannot pass on {option}; use --shards and --max-running")
    if options and not options[0].startswith("-"):
        raise Refusal(f"{options[0]} is not an option of batchrun or sbatch")


def sbatch_script(submission: Submission, options: list[str]) -> str:
    """Return a script that runs one shard, and requeues itself when its time limit is near."""
    header_lines = ["#!/bin/bash"]
    for word in options:
        if word.startswith("-"):
            header_lines.append(f"#SBATCH {_directive_word(word)}")
        else:  # The value of the option before it, as in `-p gpu`.
            header_lines[-1] += f" {_directive_word(word)}"

    # -P keeps the working directory off sys.path, so that the user's files cannot shadow modules.
    command_lines = [f"{shell_word(sys.executable)} -P -m batchrun"]
    command_lines += [shell_word(argument) for argument in arguments_for(submission.job)]
    body = _BODY.format(
        command=" \\\n    ".join(command_lines),
        shards=submission.shards,
        max_requeues=submission.max_requeues,
    )
    return "\n".join([*header_lines, body])


def _directive_word(word: str) -> str:
    """Quote a word for an #SBATCH line.

    sbatch parses these lines, not the shell. It understands quotes and backslash escapes, but expands nothing.
    """
    needs_no_quotes = re.fullmatch(r"[\w@%+=:,./-]+", word)
    if needs_no_quotes:
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'
