"""Writes a tuned task, and beside it the files that it names. They can be moved together.

Several files cannot be replaced in one step. So none that an earlier task may name is ever replaced: new content
gets a new name, and the task itself is written last.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.errors import JobError, Refusal
from batchrun.core.remote import is_remote
from batchrun.core.settings.table import options_in
from batchrun.io.identity import Facts
from batchrun.io.permissions import Readers
from batchrun.jobs.job import Job
from batchrun.jobs.sources import manifest_files, with_earlier_passes
from batchrun.jobs.targets import check_target, refuse_gold_file, writing
from batchrun.manifests.record import Fields
from batchrun.quality.tuning import Tuning, digest_of_task, tuning_file
from batchrun.tasks.file import content_for_folder
from batchrun.tasks.syntax import read_file
from batchrun.tasks.task import ExampleFile, Question, Task
from batchrun.training.tune.strategies import task_of
from batchrun.training.tune.trials import WITH_PRIOR, Trial, TrialProbe, Variant

_MAX_QUESTION_CHARACTERS = 60  # Of a question's id in a file's name.
_DIGEST_CHARACTERS = 8  # Of the digest that tells a file from an earlier one of the same name.


class TunedTask:
    """The task file that `tune` is to write, with its few-shot examples, its linear probes and its metrics."""

    def __init__(self, job: Job, target: Path, gold_files: Sequence[Path]) -> None:
        """Refuse a target that could not be written, before any work."""
        if target.suffix.lower() not in (".yaml", ".yml", ".json") or is_remote(target):
            raise Refusal(f"--to {target} must be a local file whose name ends in .yaml or .json")
        check_target(target, [job])
        check_target(tuning_file(target), [job])
        refuse_gold_file(target, gold_files)
        tables = [path for earlier_job in with_earlier_passes([job]) for path in manifest_files(earlier_job)]
        # Examples and probes are made of the user's rows, so only who may read those may read them.
        self._readers_of_rows = Readers.of([*tables, *gold_files])
        self._readers_of_task = Readers.of([job.task] if job.task else [])
        if not os.access(target.parent, os.W_OK):
            raise Refusal(f"cannot write to the folder of {target}; name another")
        self._target = target.absolute()
        self._attached_files: dict[Path, bytes] = {}
        self._original_questions = task_of(job).questions

    def write(self, job: Job, winners: dict[str, Variant], model: Facts, tuning: Tuning) -> None:
        """Write the job's task, with each winner in place of the question of that id. `model` is the model identity."""
        task = task_of(job)
        questions = {}
        for question_id, question in task.questions.items():
            if question_id in winners:
                questions[question_id] = self._tuned_question(question_id, winners[question_id], model)
            else:  # It keeps the probe that was taken off it for tuning.
                questions[question_id] = question.replace(head=self._original_questions[question_id].head)
        task = task.with_settings(**_model_settings(job)).replace(questions=questions)
        task_bytes = self._encode(task)
        # A kill can come between the metrics and the task, so the metrics say which task they are of.
        tuning = msgspec.structs.replace(tuning, task_digest=self._digest_as_read(task_bytes))
        self._write_together(task_bytes, msgspec.json.encode(tuning))

    def _encode(self, task: Task) -> bytes:
        content = content_for_folder(task, self._target.parent)
        if self._target.suffix.lower() == ".json":
            return json.dumps(content, indent=2).encode()
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode()

    def _digest_as_read(self, task_bytes: bytes) -> str:
        """Return the digest that a later reading of the task's file will give."""
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, self._target.name)
            draft.write_bytes(task_bytes)
            return digest_of_task(read_file(draft))

    def _write_together(self, task_bytes: bytes, metrics: bytes) -> None:
        """Write all the files. After a failure, the folder is as it was."""
        metrics_file = tuning_file(self._target)
        earlier_metrics = _content_of(metrics_file)
        new_files = [path for path in (*self._attached_files, metrics_file) if not os.path.lexists(path)]
        try:
            for path, content in self._attached_files.items():
                _write(path, content, self._readers_of_rows)
            with writing(self._target, self._readers_of_task) as file:
                file.write(task_bytes)
                file.flush()  # A full disk shows here, before the earlier metrics are replaced.
                _write(metrics_file, metrics, self._readers_of_task)
        except BaseException:
            if _content_of(self._target) != task_bytes:
                self._roll_back(new_files, earlier_metrics)
            raise

    def _roll_back(self, new_files: list[Path], earlier_metrics: bytes | None) -> None:
        metrics_file = tuning_file(self._target)
        with contextlib.suppress(OSError, JobError):
            for path in new_files:
                path.unlink(missing_ok=True)
            if earlier_metrics is not None and earlier_metrics != _content_of(metrics_file):
                _write(metrics_file, earlier_metrics, self._readers_of_task)

    def _tuned_question(self, question_id: str, winner: Variant, model: Facts) -> Question:
        """Return the question as the winner asks it, and note the files that it needs."""
        question = winner.trial.strategy.question
        examples = question.examples
        if isinstance(examples, ExampleFile) and examples != self._original_questions[question_id].examples:
            path = self._attach(question_id, "examples.jsonl", Path(examples.path).read_bytes())
            question = question.replace(examples=ExampleFile(path))
        if winner.probe is not None:
            path = self._attach(question_id, "head.safetensors", _probe_file(winner.trial, winner.probe, model))
            return question.replace(head=path, prior=None)
        if winner.addition == WITH_PRIOR:
            return question.replace(prior="batch")
        return question

    def _attach(self, question_id: str, ending: str, content: bytes) -> str:
        """Note a file to be written beside the task, and return its path, which holds no other content."""
        stem = self._target.stem
        if question_id:
            safe_id = re.sub(r"[^a-z0-9_-]+", "_", question_id.lower())
            stem += "." + safe_id[:_MAX_QUESTION_CHARACTERS]
        path = self._target.with_name(f"{stem}.{ending}")
        while self._has_other_content(path, content):
            stem += "." + hashlib.sha256(content).hexdigest()[:_DIGEST_CHARACTERS]
            path = self._target.with_name(f"{stem}.{ending}")
        self._attached_files[path] = content
        return str(path)

    def _has_other_content(self, path: Path, content: bytes) -> bool:
        if path in self._attached_files:
            return self._attached_files[path] != content
        return os.path.lexists(path) and _content_of(path) != content


def _probe_file(trial: Trial, probe: TrialProbe, model: Facts) -> bytes:
    """Return the probe as safetensors, with the model, the prompt and the rows that it was fitted on."""
    input_digests = [trial.rows.queries[index].input_digest for index in probe.row_indices]
    probe_file = ProbeFile(
        weight=probe.fitted.weight,
        bias=probe.fitted.bias,
        seen=np.array(input_digests, np.uint64),
        depth=probe.depth,
        model=model,
        prompt=trial.job.attachments.prompt_digest(trial.rows.question_id),
    )
    return probe_file.encode()


def _write(path: Path, content: bytes, readers: Readers) -> None:
    with writing(path, readers) as file:
        readers.restrict(file.fileno())  # A file that is there already would keep its own.
        file.write(content)


def _content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _model_settings(job: Job) -> Fields:
    """Return the model, and the flags that say more of it. What was measured holds for them alone."""
    job = replace(job, output=Path()).with_absolute_paths()
    values: dict[str, Any] = vars(job) | vars(job.engine) | vars(job.file_options)
    model_options = options_in("model_files", "adapter", "placement")
    names = ["model", *(option.name for option in model_options if option.name in job.given)]
    return {name: msgspec.to_builtins(values[name], enc_hook=str) for name in names}
