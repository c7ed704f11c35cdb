"""Implements `batchrun init`, which drafts a task file by inspecting a job's manifest (its input data)."""

from functools import partial

from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.tasks.init import task_text_for
from batchrun.tasks.init.sample import Table


def guessed_task(job: Job) -> str:
    """Return the text of a task file that works on the job's manifest without any change to the data."""
    open_quietly = partial(open_manifest, job, warn=lambda warning: None)
    # `job.manifest` is a tuple of input paths, and `job.reading` holds the options for parsing them.
    table = Table(path=job.manifest[0], reading=job.reading, open=open_quietly)
    return task_text_for(table)
