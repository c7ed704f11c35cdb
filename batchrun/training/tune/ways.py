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
from batchrun.training.tune.example_rows import write_examples

WAY_SETTINGS = ("scoring", "rotations", "reason")
_WAY_KEYS = (*WAY_SETTINGS, "examples", "prior", "head")
_ROTATIONS, _REASON_TOKENS = 4, 96
_LEAST_EXAMPLES, _MOST_EXAMPLES, _OWN_OPTIONS_EXAMPLES = 8, 100, 4
_ROWS_PER_EXAMPLE = 4


class Way(NamedTuple):
    name: str
    keys: Fields  # The whole question, as a task has it.


def without_fits(job: Job) -> Job:
    """With a task that can be read whatever its heads were fitted on, and whose decisions each say how they ask."""
    task = {key: each for key, each in (job.task_content or {}).items() if key not in WAY_SETTINGS}
    general = {key: job.defaults[key] for key in WAY_SETTINGS if key in job.defaults}
    questions = {}
    for name, question in task["questions"].items():
        question = {key: each for key, each in question.items() if key != "head"}
        if "choices" in question or "choices_from" in question:
            is_multi = "multi" in question.get("type", "").lower()
            many = {"scoring": "name"} if len(question.get("choices", ())) > len(LETTERS) else {}
            question = {x: y for x, y in (many | general).items() if not (is_multi and x == "scoring")} | question
        questions[name] = question
    defaults = {key: each for key, each in job.defaults.items() if key not in WAY_SETTINGS}
    return replace(job, defaults=defaults).with_task(task | {"questions": questions})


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

    def __init__(self, name: str, keys: Fields, graded: list[Graded], reads_files: bool) -> None:
        self.name, self._keys = name, keys
        self.graded = sorted(graded, key=lambda each: (_group(each.row["query"]), each.key[0]))
        self.queries: list[Query] = [each.row["query"] for each in self.graded]
        self.groups = np.array(list(map(_group, self.queries)))
        self.has_fixed_options = "choices" in keys
        self.is_multi_label = beliefs.is_multi_label(graded[0].row)
        can_show = not ("examples" in keys or "messages" in keys or reads_files)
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
        plain = {key: each for key, each in self._keys.items() if key not in _WAY_KEYS}
        shown = {"examples": self._keys["examples"]} if "examples" in self._keys else {}
        if self._examples and write_examples(examples_file, job, self.name, plain, self._examples):
            shown = {"examples": {"from": str(examples_file)}}
        most = max(len(each.choices or ()) for each in self.queries)
        letters: dict[str, Fields] = {
            "letters": {},
            "letters, rotations": {"rotations": min(_ROTATIONS, 2 if self.is_multi_label else most)},
            "letters, examples": shown,
            "letters, reasoning": {"reason": {"max_tokens": _REASON_TOKENS}},
        }
        others: dict[str, Fields] = {"names": {"scoring": "name"}, "names, examples": {"scoring": "name"} | shown}
        others |= {} if any(each.descriptions for each in self.queries) else {"text": {"scoring": "text"}}
        chosen = letters if self.is_multi_label else others if most > len(LETTERS) else letters | others
        ways = [Way(name, plain | keys) for name, keys in chosen.items() if shown or "examples" not in name]
        own = next((each for each in ways if each.keys == self._keys), Way("as given", self._keys))
        return [own, *(each for each in ways if each is not own)]

    def _chosen_examples(self, graded: list[Graded]) -> list[Graded]:
        by_digest = {each.row["query"].input_digest: each for each in graded}
        examples, size = list(map(example_of, graded)), len(self._keys.get("choices", ()))
        count = max(2 * size, _LEAST_EXAMPLES) if size else _OWN_OPTIONS_EXAMPLES
        count = min(count, _MOST_EXAMPLES, len(by_digest) // _ROWS_PER_EXAMPLE)
        chosen = balanced(examples, n=count) if count >= _OWN_OPTIONS_EXAMPLES else []
        return [by_digest[each.query.input_digest] for each in chosen]


def _group(query: Query) -> str:
    return content_hash(query.document or query.input_digest)
