"""`batchrun save-student`, which writes a task that a job's students answer without the job's model."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import job_from_last_run, print_result
from batchrun.cli.help import Command


@click.command("save-student", cls=Command)
@options.settings("manifest", "output")
@options.target_file("The task file to write.", required=True)
@options.as_json
def save_student(target: Path, as_json: bool, **flags: Any) -> int:
    """Keep the student of an --agreement job, as a task.

    The new task needs no language model, and comes with no promise.
    """
    from batchrun.training.saved_student import save_student as write_task

    question_ids = write_task(job_from_last_run(flags), target)
    lines = [f"Run it with --task {target}. It answers every row, and no promise of agreement holds for them"]
    print_result({"file": str(target), "questions": question_ids}, lines, as_json)
    return 0
