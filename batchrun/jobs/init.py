"""Guesses a task for a job's manifest, for `batchrun init`."""

from functools import partial

from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.tasks.init import task_text_for
from batchrun.tasks.init.sample import Table


def guessed_task(job: Job) -> str:
    """Return the text of a task that runs on the job's manifest as it is."""
    open_quietly = partial(open_manifest, job, warn=lambda warning: None)
    return task_text_for(Table(job.manifest[0], job.reading, open_quietly))
