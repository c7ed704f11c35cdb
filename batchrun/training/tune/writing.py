"""Writes a tuned task file, with its few-shot examples, linear probes and metrics beside it so they can move together.

Several files cannot be replaced in one atomic step. So an examples or probe file that an existing task may refer to is
never overwritten. Different content gets a new file name, and the task file itself is replaced last.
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

from batchrun.checkpoints.head_file import ProbeEncoder, ProbeFile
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
from batchrun.training.tune.variants import WITH_PRIOR, Entrant, FittedProbe, Variant

_MAX_QUESTION_CHARACTERS = 60  # A question id is truncated to this length in a file name.
_DIGEST_CHARACTERS = 8  # The length of the content hash that is added to a file name that is already taken.


class TunedTask:
    """The task file that `tune` is to write, with its few-shot examples, its linear probes and its metrics."""

    def __init__(self, job: Job, target: Path, gold_files: Sequence[Path]) -> None:
        """Check the target now, so that an unwritable one raises Refusal before any tuning is done."""
        if target.suffix.lower() not in (".yaml", ".yml", ".json") or is_remote(target):
            raise Refusal(f"--to {target} must be a local file whose name ends in .yaml or .json")
        check_target(target, [job])
        check_target(tuning_file(target), [job])
        refuse_gold_file(target, gold_files)
        # A job can read another job's results, so include the manifests of those earlier jobs too.
        tables = [path for earlier_job in with_earlier_passes([job]) for path in manifest_files(earlier_job)]
        # Examples and probes derive from the user's data, so only users who can read that data may read them.
        self.readers_of_rows = Readers.of([*tables, *gold_files])
        self._readers_of_task = Readers.of([job.task] if job.task else [])
        if not os.access(target.parent, os.W_OK):
            raise Refusal(f"cannot write to the folder of {target}; name another")
        self._target = target.absolute()
        self._attached_files: dict[Path, bytes] = {}  # These are the examples and probe files to write.
        self._original_questions = task_of(job).questions

    def write(self, job: Job, winners: dict[str, Variant], model: Facts, tuning: Tuning) -> None:
        """Write the job's task, with each tuned question replaced by its winning variant.

        `winners` is keyed by question id. `model` identifies the model, and is recorded in the probe files.
        """
        task = task_of(job)
        questions = {}
        for question_id, question in task.questions.items():
            if question_id in winners:
                questions[question_id] = self._tuned_question(question_id, winners[question_id], model)
            else:  # The question was not tuned, so restore the probe (`head`) that was removed before tuning.
                questions[question_id] = question.replace(head=self._original_questions[question_id].head)
        encoder = _only_encoder(winners) if winners.keys() == questions.keys() else None
        task = _run_by_encoder(task, encoder) if encoder else task.with_settings(**_model_settings(job))
        task = task.replace(questions=questions)
        task_bytes = self._encode(task)
        # The process could die between writing the metrics and the task, so the metrics record their task's digest.
        tuning = msgspec.structs.replace(tuning, task_digest=self._digest_as_read(task_bytes))
        self._write_together(task_bytes, msgspec.json.encode(tuning))

    def _encode(self, task: Task) -> bytes:
        content = content_for_folder(task, self._target.parent)
        if self._target.suffix.lower() == ".json":
            return json.dumps(content, indent=2).encode()
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode()

    def _digest_as_read(self, task_bytes: bytes) -> str:
        """Return the task's digest as a later reader will compute it, by parsing a temporary copy of the file."""
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, self._target.name)
            draft.write_bytes(task_bytes)
            return digest_of_task(read_file(draft))

    def _write_together(self, task_bytes: bytes, metrics: bytes) -> None:
        """Write all the files. If that fails before the task file is replaced, restore the folder's earlier state."""
        metrics_file = tuning_file(self._target)
        earlier_metrics = _content_of(metrics_file)
        new_files = [path for path in (*self._attached_files, metrics_file) if not os.path.lexists(path)]
        try:
            for path, content in self._attached_files.items():
                _write(path, content, self.readers_of_rows)
            with writing(self._target, self._readers_of_task) as file:
                file.write(task_bytes)
                file.flush()  # Detect a full disk now, before the earlier metrics are replaced.
                _write(metrics_file, metrics, self._readers_of_task)
        except BaseException:
            # If the new task is already in place, it refers to the new files, so they must stay.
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
        """Return the winning variant as a question for the task file, and queue the files that it needs."""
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
        """Queue a file to be written beside the task, and return its path.

        The name is like `tuned.topic.examples.jsonl`. If that is taken by different content, a hash is added to it.
        """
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


def _only_encoder(winners: dict[str, Variant]) -> ProbeEncoder | None:
    """Return the encoder if every winner reads nothing but its embeddings, and otherwise None."""
    probes = [winner.probe for winner in winners.values()]
    encoders = {probe.encoder if probe and not probe.depth else None for probe in probes}
    return encoders.pop() if len(encoders) == 1 else None


def _run_by_encoder(task: Task, encoder: ProbeEncoder) -> Task:
    """Return the task with the encoder as its model, so that a run loads no language model."""
    of_language_model = {option.name for option in options_in("model_files", "engine", "states", "precision")}
    settings = {name: value for name, value in task.settings.items() if name not in of_language_model}
    settings["model"] = encoder.name
    if encoder.commit:
        settings["revision"] = encoder.commit
    return task.replace(settings=settings)


def _probe_file(trial: Entrant, probe: FittedProbe, model: Facts) -> bytes:
    """Encode the probe as safetensors, recording which model, prompt and rows it was fitted on."""
    input_digests = [trial.rows.queries[index].input_digest for index in probe.row_indices]
    probe_file = ProbeFile(
        weight=probe.weight,
        bias=probe.bias,
        seen=np.array(input_digests, np.uint64),
        depth=probe.depth,
        model=model if probe.depth else {},
        encoder=probe.encoder,
        encoder_weight=probe.encoder_weight,
        prompt=trial.job.attachments.prompt_digest(trial.rows.question_id),
    )
    return probe_file.encode()


def _write(path: Path, content: bytes, readers: Readers) -> None:
    with writing(path, readers) as file:
        readers.restrict(file.fileno())  # Otherwise, replacing an existing file would keep that file's permissions.
        file.write(content)


def _content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _model_settings(job: Job) -> Fields:
    """Return the model, and the model-file, adapter and placement flags that the user gave.

    They are saved in the tuned task, because its measurements are valid only for this configuration.
    """
    # `with_absolute_paths` needs an output path, but its value does not matter here.
    job = replace(job, output=Path()).with_absolute_paths()
    values: dict[str, Any] = vars(job) | vars(job.engine) | vars(job.file_options)
    model_options = options_in("model_files", "adapter", "placement")
    names = ["model", *(option.name for option in model_options if option.name in job.given)]
    return {name: msgspec.to_builtins(values[name], enc_hook=str) for name in names}
