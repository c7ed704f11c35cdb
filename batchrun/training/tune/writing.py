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

from batchrun.checkpoints.head_file import HeadFile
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
from batchrun.tasks.task import ExampleFile, Question
from batchrun.training.tune.trials import Variant
from batchrun.training.tune.ways import task_of


class TunedTask:
    def __init__(self, job: Job, target: Path, gold_files: Sequence[Path]) -> None:
        """Refuses a target that could not be written, before any work."""
        if target.suffix.lower() not in (".yaml", ".yml", ".json") or is_remote(target):
            raise Refusal(f"--to {target} must be a local file whose name ends in .yaml or .json")
        check_target(target, [job])
        check_target(tuning_file(target), [job])
        refuse_gold_file(target, gold_files)
        tables = [path for earlier in with_earlier_passes([job]) for path in manifest_files(earlier)]
        self._readers_of_rows = Readers.of([*tables, *gold_files])
        self._readers_of_task = Readers.of([job.task] if job.task else [])
        if not os.access(target.parent, os.W_OK):
            raise Refusal(f"cannot write to the folder of {target}; name another")
        self._target, self._files = target.absolute(), dict[Path, bytes]()
        self._before = task_of(job).questions

    def write(self, job: Job, winners: dict[str, Variant], model: Facts, found: Tuning) -> None:
        questions = {}
        for name, question in task_of(job).questions.items():
            if name in winners:
                questions[name] = self._question(name, winners[name], model)
            else:
                questions[name] = question.replace(head=self._before[name].head)
        tuned = task_of(job).with_settings(**_model_settings(job)).replace(questions=questions)
        task = content_for_folder(tuned, self._target.parent)
        is_json = self._target.suffix.lower() == ".json"
        text = json.dumps(task, indent=2) if is_json else yaml.safe_dump(task, sort_keys=False, allow_unicode=True)
        # A kill can come between the figures and the task, so the figures say which task they are of.
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, self._target.name)
            draft.write_bytes(text.encode())
            found = msgspec.structs.replace(found, task_digest=digest_of_task(read_file(draft)))
        self._write_together(text.encode(), msgspec.json.encode(found))

    def _write_together(self, task: bytes, figures: bytes) -> None:
        """After a failure, the folder is as it was."""
        figures_file = tuning_file(self._target)
        earlier_figures = _content_of(figures_file)
        new_files = [path for path in (*self._files, figures_file) if not os.path.lexists(path)]
        try:
            for path, content in self._files.items():
                _write(path, content, self._readers_of_rows)
            with writing(self._target, self._readers_of_task) as file:
                file.write(task)
                file.flush()  # A full disk shows here, before the earlier figures are replaced.
                _write(figures_file, figures, self._readers_of_task)
        except BaseException:
            if _content_of(self._target) != task:
                with contextlib.suppress(OSError, JobError):
                    for path in new_files:
                        path.unlink(missing_ok=True)
                    if earlier_figures is not None and earlier_figures != _content_of(figures_file):
                        _write(figures_file, earlier_figures, self._readers_of_task)
            raise

    def _question(self, name: str, chosen: Variant, model: Facts) -> Question:
        trial = chosen.trial
        question = trial.way.question
        if isinstance(question.examples, ExampleFile) and question.examples != self._before[name].examples:
            path = self._add(name, "examples.jsonl", Path(question.examples.path).read_bytes())
            question = question.replace(examples=ExampleFile(path))
        if chosen.addition == "head":
            seen = np.array([trial.rows.queries[at].input_digest for at in trial.fitted_rows], np.uint64)
            facts = trial.depths[trial.head.layer], model, trial.job.attachments.prompt_digest(name)
            head = HeadFile(trial.head.weight, trial.head.bias, seen, *facts)
            return question.replace(head=self._add(name, "head.safetensors", head.encode()), prior=None)
        return question.replace(prior="batch") if chosen.addition == "prior" else question

    def _add(self, question: str, ending: str, content: bytes) -> str:
        stem = ".".join(filter(None, [self._target.stem, re.sub(r"[^a-z0-9_-]+", "_", question.lower())[:60]]))
        path = self._target.with_name(f"{stem}.{ending}")
        while self._is_taken(path, content):
            stem += f".{hashlib.sha256(content).hexdigest()[:8]}"
            path = self._target.with_name(f"{stem}.{ending}")
        self._files[path] = content
        return str(path)

    def _is_taken(self, path: Path, content: bytes) -> bool:
        if path in self._files:
            return self._files[path] != content
        return os.path.lexists(path) and _content_of(path) != content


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
    """The model, and the flags that say more of it. What was measured holds for them alone."""
    job = replace(job, output=Path()).with_absolute_paths()
    held: dict[str, Any] = vars(job) | vars(job.engine) | vars(job.file_options)
    names = [
        "model",
        *(each.name for each in options_in("model_files", "adapter", "placement") if each.name in job.given),
    ]
    return {name: msgspec.to_builtins(held[name], enc_hook=str) for name in names}
