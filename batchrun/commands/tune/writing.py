"""Writes a tuned task, and beside it the files that it names. They can be moved together."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from batchrun.checkpoints.head_file import HeadFile
from batchrun.commands.tune.trials import Variant
from batchrun.errors import Refusal
from batchrun.io.identity import Facts
from batchrun.jobs.job import Job
from batchrun.jobs.targets import check_target, writing
from batchrun.manifests.record import Fields
from batchrun.manifests.tasks.file import with_relative_paths
from batchrun.quality.tuning import Tuning, tuning_file
from batchrun.remote import is_remote
from batchrun.settings.table import options_in


class TunedTask:
    def __init__(self, job: Job, target: Path) -> None:
        """Refuses a target that could not be written, before any work."""
        if target.suffix.lower() not in (".yaml", ".yml", ".json") or is_remote(target):
            raise Refusal(f"--to {target} must be a local file whose name ends in .yaml or .json")
        check_target(target, [job])
        if not os.access(target.parent, os.W_OK):
            raise Refusal(f"cannot write to the folder of {target}; name another")
        self._target, self._files = target.absolute(), dict[Path, bytes]()
        self._before: dict[str, Fields] = (job.task_content or {})["questions"]

    def write(self, job: Job, winners: dict[str, Variant], model: Facts, found: Tuning) -> None:
        task = dict(job.task_content or {})
        questions = {
            name: self._question(name, winners[name], model) if name in winners else keys | self._before[name]
            for name, keys in task.pop("questions").items()
        }
        task |= _model_settings(job) | {"questions": questions}
        task = with_relative_paths(task, self._target.parent)
        task |= task.pop("questions")[""] if "" in questions else {}
        is_json = self._target.suffix.lower() == ".json"
        text = json.dumps(task, indent=2) if is_json else yaml.safe_dump(task, sort_keys=False, allow_unicode=True)
        self._files |= {tuning_file(self._target): msgspec.json.encode(found), self._target: text.encode()}
        for path, content in self._files.items():
            with writing(path) as file:
                file.write(content)

    def _question(self, name: str, chosen: Variant, model: Facts) -> Fields:
        trial, keys = chosen.trial, dict(chosen.trial.way.keys)
        if keys.get("examples") != self._before[name].get("examples") and "examples" in keys:
            keys["examples"] = {"from": self._add(name, "examples.jsonl", Path(keys["examples"]["from"]).read_bytes())}
        if chosen.addition == "head":
            seen = np.array([trial.rows.queries[at].input_digest for at in trial.fitted_rows], np.uint64)
            facts = trial.depths[trial.head.layer], model, trial.job.attachments.prompt_digest(name)
            keys["head"] = self._add(
                name, "head.safetensors", HeadFile(trial.head.weight, trial.head.bias, seen, *facts).encode()
            )
            keys.pop("prior", None)
        return keys | ({"prior": "batch"} if chosen.addition == "prior" else {})

    def _add(self, question: str, ending: str, content: bytes) -> str:
        stem = ".".join(filter(None, [self._target.stem, re.sub(r"[^a-z0-9_-]+", "_", question.lower())[:60]]))
        while (path := self._target.with_name(f"{stem}.{ending}")) in self._files:
            stem += "_"
        self._files[path] = content
        return str(path)


def _model_settings(job: Job) -> Fields:
    """The model, and the flags that say more of it. What was measured holds for them alone."""
    job = replace(job, output=Path()).with_absolute_paths()
    held: dict[str, Any] = vars(job) | vars(job.engine) | vars(job.file_options)
    names = [
        "model",
        *(each.name for each in options_in("model_files", "adapter", "placement") if each.name in job.given),
    ]
    return {name: msgspec.to_builtins(held[name], enc_hook=str) for name in names}
