"""Compares strategies for `batchrun tune`: decides which to drop and which to choose, and formats the results table.

A strategy is one way to ask a question, such as with lettered options or with few-shot examples. The task's own
strategy is the one that the task file had before tuning.

The structs are stored as JSON beside the tuned task file. There and in the table, a strategy is called a "way".
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchrun.core.requests import content_hash
from batchrun.quality import class_metrics
from batchrun.quality.metrics import share_of

# The number of standard errors by which a strategy must trail the leader to be dropped.
_LEAD_TO_DROP = 2.0
_LEAD_TO_DROP_EXPENSIVE = 1.0
_KEYS_THAT_ASK_NOTHING = ("gold", "where", "id", "extract", "agreement", "recall", "precision")


class Score(msgspec.Struct):
    """How well a strategy did, and what it costs. A strategy that was not tried has only a name and a note."""

    name: str
    rows: int = 0  # The number of rows that it was scored on.
    accuracy: float | None = None
    interval: list[float] | None = None  # The 95% interval of the accuracy.
    tokens: float | None = None  # The marginal cost: the tokens that the model computes for each additional row.
    layers: int | None = None  # The number of model layers that it runs. A linear probe may need only some.
    note: str = ""
    macro_f1: float | None = None  # It is measured only if some classes are much commoner than others.

    @property
    def merit(self) -> float:
        """What strategies are compared by: the macro F1 if it was measured, and otherwise the accuracy."""
        return (self.accuracy or 0) if self.macro_f1 is None else self.macro_f1


class HeldOut(msgspec.Struct):
    """The chosen strategy's predictions for gold rows that it was not fitted on. `batchrun calibrate` uses them."""

    probabilities: list[list[float]]  # For each row, as in the results.
    gold: list[list[int]]  # For each row, its correct option, or 0 for yes and 1 for no for each label.
    is_multi_label: bool
    is_of_probe: bool
    model: str | None  # A digest of the language model that made them, if one did.
    weights: list[float] | None = None  # How much each row counts, if a review drew some of them.


class Compared(msgspec.Struct):
    """The strategies compared for one question. A question that was not tuned has only an id and a note."""

    id: str | None
    chosen: str | None = None  # The name of the winning strategy.
    majority: float | None = None  # The accuracy of always giving the commonest answer.
    ways: list[Score] = []
    note: str = ""
    held_out: HeldOut | None = None


class Tuning(msgspec.Struct, omit_defaults=True):
    """The content of a task's `.tuning.json`."""

    model: str
    questions: list[Compared]
    # The `digest_of_task` of the task file that was written together with this file. Earlier releases stored none.
    task_digest: str | None = None


def digest_of_task(content: Any) -> str:
    """Hash only what a task file's questions ask, so that editing a key like `where` or `gold` keeps the digest."""
    questions = content.get("questions", {"": content}) if isinstance(content, dict) else content
    if isinstance(questions, dict):
        questions = {question_id: _asked_part(question) for question_id, question in questions.items()}
    return content_hash(json.dumps(questions, default=str))


def _asked_part(question: Any) -> Any:
    if not isinstance(question, dict):
        return question
    return {key: value for key, value in question.items() if key not in _KEYS_THAT_ASK_NOTHING}


def tuning_file(task: Path) -> Path:
    """Return where the metrics of a tuned task are kept."""
    return task.with_suffix(".tuning.json")


def score_of(name: str, is_correct: np.ndarray, tokens: float, layers: int, weights: np.ndarray | None = None) -> Score:
    """Return a strategy's score, given whether it was correct on each row."""
    accuracy, interval = share_of(is_correct, weights)
    return Score(name, rows=len(is_correct), accuracy=accuracy, interval=interval, tokens=tokens, layers=layers)


def macro_f1(gold: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the mean F1 of the options that are gold or predicted at least once. A prediction of -1 names none."""
    if weights is None:
        weights = np.ones(len(gold))
    pairs: class_metrics.LabelPairs = defaultdict(float)
    for gold_option, predicted, weight in zip(gold.tolist(), predictions.tolist(), weights.tolist(), strict=True):
        predicted_labels = (str(predicted),) if predicted >= 0 else ()
        pairs[(str(gold_option),), predicted_labels] += weight
    return class_metrics.macro_f1(class_metrics.class_metrics(pairs, pairs))


def lead(first_is_correct: np.ndarray, second_is_correct: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return how far the first strategy is ahead on the rows that both have answered, in standard errors.

    `weights` says how much each row counts. By default all count the same.
    """
    num_rows = min(len(first_is_correct), len(second_is_correct))
    differences = first_is_correct[:num_rows].astype(float) - second_is_correct[:num_rows]
    if weights is not None:
        differences *= weights[:num_rows]
    # With equal weights, this is McNemar's z statistic.
    return float(differences.sum() / math.sqrt((differences**2).sum())) if differences.any() else 0.0


def is_poor(
    is_correct: np.ndarray, leader_is_correct: np.ndarray, is_expensive: bool = False, weights: np.ndarray | None = None
) -> bool:
    """Return whether to drop a strategy. An expensive one costs at least twice what the leader does."""
    lead_to_drop = _LEAD_TO_DROP_EXPENSIVE if is_expensive else _LEAD_TO_DROP
    return lead(leader_is_correct, is_correct, weights) >= lead_to_drop


def best(
    is_correct: list[np.ndarray],
    costs: list[float],
    has_own: bool = True,
    merits: list[float] | None = None,
    weights: np.ndarray | None = None,
) -> int:
    """Return the index of the strategy of the highest merit, by default its accuracy, with ties going to the cheapest.

    If `has_own` is true, index 0 is the task's own strategy. Another can replace it only by leading it by at least one
    standard error, or by being at least as accurate at no more than half the cost.
    """

    def may_win(index: int) -> bool:
        if index == 0 or not has_own:
            return True
        is_half_the_cost = 2 * costs[index] <= costs[0]
        needed_lead = 0 if is_half_the_cost else 1
        return lead(is_correct[index], is_correct[0], weights) >= needed_lead

    candidates = filter(may_win, range(len(is_correct)))
    merit_of = merits or [float(verdicts.sum()) for verdicts in is_correct]
    return max(candidates, key=lambda index: (merit_of[index], -costs[index]))


def tuning_lines(tuning: Tuning) -> Iterator[str]:
    """Yield the lines of the table that `tune` prints."""
    for question in tuning.questions:
        title = f"Question {question.id}" if question.id else "All rows"
        if question.majority is None:
            yield f"{title}: {question.note}"
            continue
        yield f"{title}, where the commonest answer is right in {question.majority:.0%}"
        has_macro_f1 = any(score.macro_f1 is not None for score in question.ways)
        if has_macro_f1:
            yield "  Some classes are much commoner than others, so macro F1 decides."
        measures = f"{'accuracy, 95% interval':>24}" + (f" {'macro F1':>9}" if has_macro_f1 else "")
        yield f"  {'way':<36} {measures} {'rows':>6} {'tokens a row':>13} {'layers':>7}"
        for score in question.ways:
            yield _score_line(score, is_chosen=score.name == question.chosen)
        if question.note:
            yield f"  {question.note}"
    yield "* is chosen. Being the best of several flatters its figure a little, so evaluate it on new rows too."


def _score_line(score: Score, is_chosen: bool) -> str:
    mark = "*" if is_chosen else " "
    start = f"{mark} {score.name:<36}"
    if score.interval is None:
        return f"{start} {score.note}"
    low, high = score.interval
    accuracy = f"{score.accuracy:.1%} ({low:.0%} to {high:.0%})"
    measures = f"{accuracy:>24}" + ("" if score.macro_f1 is None else f" {score.macro_f1:>9.3f}")
    return f"{start} {measures} {score.rows:>6,} {score.tokens:>13,.0f} {score.layers:>7}  {score.note}".rstrip()
