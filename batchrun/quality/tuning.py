"""How ways to ask a question compare: which to drop, which to choose, and the table of them."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchrun.core.requests import content_hash
from batchrun.quality.metrics import interval

_DROP_AT, _DROP_DEAR_AT = 2.0, 1.0  # Standard errors behind the leader.


class Score(msgspec.Struct):
    name: str
    rows: int = 0
    accuracy: float | None = None
    interval: list[float] | None = None
    tokens: float | None = None  # Computed for each further row.
    layers: int | None = None
    note: str = ""


class Compared(msgspec.Struct):
    id: str | None
    chosen: str | None = None
    majority: float | None = None  # The accuracy of always giving the commonest answer.
    ways: list[Score] = []
    note: str = ""


class Tuning(msgspec.Struct, omit_defaults=True):
    model: str
    questions: list[Compared]
    task_digest: str | None = None  # Of the task that was written with it. Earlier releases stored none.


def digest_of_task(content: Any) -> str:
    """Return a digest of the questions in a task file's content, which a new `where`, say, does not change."""
    questions = content.get("questions", content) if isinstance(content, dict) else content
    return content_hash(json.dumps(questions, default=str))


def tuning_file(task: Path) -> Path:
    return task.with_suffix(".tuning.json")


def score_of(name: str, rights: np.ndarray, tokens: float, layers: int) -> Score:
    return Score(name, len(rights), float(rights.mean()), interval(int(rights.sum()), len(rights)), tokens, layers)


def lead(first: np.ndarray, second: np.ndarray) -> float:
    """How far the first is ahead on the rows that both have answered, in standard errors."""
    first, second = first[: len(second)], second[: len(first)]
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    return (wins - losses) / math.sqrt(wins + losses or 1)


def is_poor(rights: np.ndarray, leader: np.ndarray, is_dear: bool = False) -> bool:
    """A dear way costs at least twice what the leader does."""
    return lead(leader, rights) >= (_DROP_DEAR_AT if is_dear else _DROP_AT)


def best(rights: list[np.ndarray], costs: list[float], has_own: bool = True) -> int:
    """If the first is the task's own way, another must lead it by a standard error, or match it at half the cost."""
    worthy = (
        at
        for at, each in enumerate(rights)
        if at == 0 or not has_own or lead(each, rights[0]) >= (0 if 2 * costs[at] <= costs[0] else 1)
    )
    return max(worthy, key=lambda at: (rights[at].sum(), -costs[at]))


def tuning_lines(tuning: Tuning) -> Iterator[str]:
    for question in tuning.questions:
        title = f"Question {question.id}" if question.id else "All rows"
        if question.majority is None:
            yield f"{title}: {question.note}"
            continue
        yield f"{title}, where the commonest answer is right in {question.majority:.0%}"
        yield f"  {'way':<32} {'accuracy, 95% interval':>24} {'rows':>6} {'tokens a row':>13} {'layers':>7}"
        for way in question.ways:
            start = f"{'*' if way.name == question.chosen else ' '} {way.name:<32}"
            if way.interval is None:
                yield f"{start} {way.note}"
                continue
            accuracy = f"{way.accuracy:.1%} ({way.interval[0]:.0%} to {way.interval[1]:.0%})"
            yield f"{start} {accuracy:>24} {way.rows:>6,} {way.tokens:>13,.0f} {way.layers:>7}  {way.note}".rstrip()
        yield from [f"  {question.note}"] if question.note else []
    yield "* is chosen. Being the best of several flatters its figure a little, so evaluate it on new rows too."
