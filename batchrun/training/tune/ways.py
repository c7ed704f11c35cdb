"""A question's gold rows, and the ways to ask it that are worth a trial."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchrun.core.errors import RowError
from batchrun.core.requests import Query, content_hash
from batchrun.core.values import LETTERS
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.manifests.index import scan_unique
from batchrun.manifests.record import Fields, Source
from batchrun.quality import beliefs
from batchrun.quality.gold import Gold
from batchrun.quality.labelled import Graded, Labelled, labelled
from batchrun.tasks.examples import as_row, balanced, example_of
from batchrun.tasks.task import ExampleFile, Question, Task
from batchrun.training.tune.example_rows import write_examples

_STRATEGY_SETTINGS = ("scoring", "rotations", "reason")
_ROTATIONS, _REASON_TOKENS = 4, 96
_LEAST_EXAMPLES, _MOST_EXAMPLES, _OWN_OPTIONS_EXAMPLES = 8, 100, 4
_ROWS_PER_EXAMPLE = 4


class Way(NamedTuple):
    name: str
    question: Question


def task_of(job: Job) -> Task:
    """Return the task of a job that is being tuned, which always has one."""
    assert job.task_content is not None
    return job.task_content


def without_fits(job: Job) -> Job:
    """Return the job with a task that can be read whatever its linear probes were fitted on.

    Each of its decisions says itself how it is asked, so that one can be asked in another way than the others.
    """
    task = task_of(job)
    job_settings = {name: job.defaults[name] for name in _STRATEGY_SETTINGS if name in job.defaults}
    questions = {
        question_id: _with_own_strategy(question.replace(head=None), job_settings)
        for question_id, question in task.questions.items()
    }
    task = task.replace(settings=_without_strategy(task.settings), questions=questions)
    return replace(job, defaults=_without_strategy(job.defaults)).with_task(task)


def _with_own_strategy(question: Question, job_settings: Fields) -> Question:
    """Return a decision with the settings by which the job would ask it as its own."""
    if not question.has_choices:
        return question
    settings = dict(job_settings)
    if len(question.choices or ()) > len(LETTERS):
        settings = {"scoring": "name"} | settings
    if "multi" in (question.type or "").lower():
        settings.pop("scoring", None)
    return question.replace(settings=settings | question.settings)


def _without_strategy(settings: Fields) -> Fields:
    return {name: value for name, value in settings.items() if name not in _STRATEGY_SETTINGS}


def gold_questions(job: Job, gold: Gold) -> dict[str | None, Labelled]:
    """Each row has its `query`, and in `record` what a parser takes to ask it in another way."""
    manifest = open_manifest(job)
    scan_unique(manifest)
    rows = (
        as_row(request) | {"record": record}
        for record in manifest.records()
        for request in manifest.parser.parse(*record).requests
    )
    return labelled(gold, rows)


class GoldRows:
    """Shuffled, but with those of one document together."""

    def __init__(self, name: str, keys: Question, graded: list[Graded], reads_files: bool) -> None:
        self.name, self._keys = name, keys
        self.graded = sorted(graded, key=lambda each: (_group(each.row["query"]), each.key[0]))
        self.queries: list[Query] = [each.row["query"] for each in self.graded]
        self.groups = np.array(list(map(_group, self.queries)))
        self.has_fixed_options = keys.choices is not None
        self.is_multi_label = beliefs.is_multi_label(graded[0].row)
        can_show = keys.examples is None and keys.messages is None and not reads_files
        self._examples = self._chosen_examples(graded) if can_show else []
        shown = {each.row["query"].input_digest for each in self._examples}
        self.is_example = np.array([each.input_digest in shown for each in self.queries])

    def record(self, at: int) -> tuple[Source, int, int, Fields | RowError]:
        return self.graded[at].row["record"]

    @property
    def majority(self) -> float:
        judged = [each for each, is_shown in zip(self.graded, self.is_example, strict=True) if not is_shown]
        return max(Counter(tuple(each.gold) for each in judged).values()) / len(judged)

    def ways(self, job: Job, examples_file: Path) -> list[Way]:
        """The task's own is first. It writes the examples that they name."""
        own = self._keys
        plain = own.replace(examples=None, prior=None, head=None, settings=_without_strategy(own.settings))
        examples = own.examples
        if self._examples and write_examples(examples_file, job, self.name, plain, self._examples):
            examples = ExampleFile(str(examples_file))

        max_options = max(len(query.choices or ()) for query in self.queries)
        ways = []
        if self.is_multi_label or max_options <= len(LETTERS):
            rotations = min(_ROTATIONS, 2 if self.is_multi_label else max_options)
            ways.append(Way("letters", plain))
            ways.append(Way("letters, rotations", plain.with_settings(rotations=rotations)))
            if examples is not None:
                ways.append(Way("letters, examples", plain.replace(examples=examples)))
            ways.append(Way("letters, reasoning", plain.with_settings(reason={"max_tokens": _REASON_TOKENS})))
        if not self.is_multi_label:
            by_name = plain.with_settings(scoring="name")
            ways.append(Way("names", by_name))
            if examples is not None:
                ways.append(Way("names, examples", by_name.replace(examples=examples)))
            if not any(query.descriptions for query in self.queries):
                ways.append(Way("text", plain.with_settings(scoring="text")))
        first = next((way for way in ways if way.question == own), Way("as given", own))
        return [first, *(way for way in ways if way is not first)]

    def _chosen_examples(self, graded: list[Graded]) -> list[Graded]:
        by_digest = {each.row["query"].input_digest: each for each in graded}
        examples, size = list(map(example_of, graded)), len(self._keys.choices or ())
        count = max(2 * size, _LEAST_EXAMPLES) if size else _OWN_OPTIONS_EXAMPLES
        count = min(count, _MOST_EXAMPLES, len(by_digest) // _ROWS_PER_EXAMPLE)
        chosen = balanced(examples, n=count) if count >= _OWN_OPTIONS_EXAMPLES else []
        return [by_digest[each.query.input_digest] for each in chosen]


def _group(query: Query) -> str:
    return content_hash(query.document or query.input_digest)
