"""Implements `batchrun save-student`: writes a task that an output's students answer alone, with no language model.

Each student becomes a head, which is a file beside the task. Its test covered only the table that it was taught on.
"""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from batchrun.checkpoints.head_file import ProbeEncoder, ProbeFile
from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.core.shards import WHOLE
from batchrun.io.folder import OutputFolder
from batchrun.io.permissions import Readers
from batchrun.jobs import console
from batchrun.jobs.cohorts import Cohort, Register, read_register, read_student, standing_of
from batchrun.jobs.job import Job
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.targets import check_target, writing
from batchrun.tasks.file import content_for_folder
from batchrun.tasks.task import Question, Task

_HEADER = "# A saved student. It was tested only on the table that taught it, so no promise of agreement holds here.\n"
_KEPT_SETTINGS = ("encoding", "columns", "table", "pdf", "gold_as")  # These say how to read a table.
_MAX_QUESTION_CHARACTERS = 60
_DIGEST_CHARACTERS = 8


def save_student(job: Job, target: Path) -> list[str]:
    """Write the task and its heads, and return the ids of its questions."""
    if target.suffix.lower() not in (".yaml", ".yml") or is_remote(target):
        raise Refusal(f"--to {target} must be a local file whose name ends in .yaml")
    check_target(target, [job])
    if target.exists() and not target.read_bytes().startswith(_HEADER.encode()):
        raise Refusal(f"{target} is not a saved student, and would be lost; name another file, or delete it first")
    target = target.absolute()
    folder = OutputFolder(job.output_path)
    register, cohorts = _students_of(job, folder)
    assert job.task_content is not None
    encoder = ProbeEncoder(register.student.name, register.student.commit, register.student.digest or "")
    task = _task_of_students(job.task_content, list(cohorts), encoder)
    attachments = replace(job, defaults={}).with_task(task).attachments

    readers = Readers.of([folder.path])  # A student holds the embeddings of rows.
    questions = {}
    for question_id, cohort in cohorts.items():
        content = _head_of(folder, cohort, encoder, attachments.prompt_digest(question_id))
        path = _head_path(target, question_id, content)
        with writing(path, readers) as file:
            file.write(content)
        console.say(f"the student is {path.name}; keep it beside the task")
        questions[question_id] = task.questions[question_id].replace(head=str(path))
    # The task is written last, so an earlier one stays whole if this fails.
    written = content_for_folder(task.replace(questions=questions), target.parent)
    with writing(target, Readers.of([job.task] if job.task else [])) as file:
        file.write((_HEADER + yaml.safe_dump(written, sort_keys=False, allow_unicode=True)).encode())
    return list(questions)


def _students_of(job: Job, folder: OutputFolder) -> tuple[Register, dict[str, Cohort]]:
    """Return the register, and the latest cohort with a student of each of the task's questions."""
    register = read_register(folder)
    if job.task_content is None:
        raise Refusal("a saved student is a task file, so it needs a job that was run with --task")
    if register and register.student.kind != "encoder":
        raise Refusal(
            f"only a student that reads embeddings can be saved, and this one runs {register.student.name}; "
            "run the job again with an embedding model as --student"
        )
    standing = standing_of(folder, register, job, Indexer(job).index(WHOLE), register.model if register else {})
    cohorts = {cohort.question_id: cohort for cohort in standing.cohorts if cohort.gamma is not None}
    if register is None or not cohorts:
        raise Refusal(f"{folder.path} has no student for its present table and task; run the job with --agreement")
    for question_id in job.task_content.questions:
        if question_id not in cohorts:
            console.say(f"the question '{question_id}' has no student, and is left out")
        elif not cohorts[question_id].bounds:
            console.warn(f"the student of '{question_id}' was too weak to answer any row of its own table")
    return register, cohorts


def _task_of_students(task: Task, question_ids: list[str], encoder: ProbeEncoder) -> Task:
    """Return the task without all that concerns the language model, and with the encoder as its model."""
    questions = {}
    for question_id in question_ids:
        asked = task.questions[question_id]
        questions[question_id] = Question(
            question=asked.question,
            prompt=asked.prompt,
            messages=asked.messages,
            choices=asked.choices,
            type=asked.type,
            gold=asked.gold,
        )
    settings = {name: value for name, value in task.settings.items() if name in _KEPT_SETTINGS}
    settings["model"] = encoder.name
    if encoder.commit:
        settings["revision"] = encoder.commit
    return task.replace(settings=settings, questions=questions)


def _head_of(folder: OutputFolder, cohort: Cohort, encoder: ProbeEncoder, prompt_digest: str) -> bytes:
    student = read_student(folder, cohort)
    num_options = len(cohort.choices)
    head = ProbeFile(
        weight=np.zeros((num_options, 0)),
        bias=np.zeros(num_options),
        seen=np.zeros(0, np.uint64),  # It has learnt from the model's labels, and from no gold value.
        depth=0,
        model={},
        prompt=prompt_digest,
        encoder=encoder,
        encoder_weight=student.weight,
        centres=student.examples.features,
        gamma=student.gamma,
        review_reason=cohort.review_reason,
    )
    return head.encode()


def _head_path(target: Path, question_id: str, content: bytes) -> Path:
    """Return a name with a digest of the content, so that a file which another task names is never replaced."""
    safe_id = re.sub(r"[^a-z0-9_-]+", "_", question_id.lower())[:_MAX_QUESTION_CHARACTERS]
    digest = hashlib.sha256(content).hexdigest()[:_DIGEST_CHARACTERS]
    return target.with_name(".".join(filter(None, [target.stem, safe_id, digest, "head.safetensors"])))
