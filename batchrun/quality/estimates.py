"""Estimates each label's share of a table, and each ordered question's mean, for `batchrun estimate`.

A "quantity" is one such figure. The model has a value for it in every row: its probability of the label, or its
expected value. The gold rows also have the true value. `prediction_powered.py` combines the two.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, grouped, has_value
from batchrun.core.errors import Refusal
from batchrun.core.requests import NOT_ASKED, option_values
from batchrun.quality import decisions, sampling
from batchrun.quality.decisions import Probabilities
from batchrun.quality.graded import Decisions, GradedQuestion, GradedQuestions, count_of, weights_of
from batchrun.quality.prediction_powered import (
    Estimate,
    Moments,
    could_be_equal,
    could_be_random,
    gold_only,
    prediction_powered,
)

MIN_GOLD_ROWS = 20  # With fewer, the intervals' normal approximation is poor.
_RISK_OF_FALSE_ALARM = 2e-3  # The chance that a question's random gold rows are refused as not random.
_RISK_OF_SETTING_ASIDE = 0.05  # Beside a review, a false alarm only widens the intervals, so it may be commoner.
_ORDERED = "ordered"
_DRAW_A_REVIEW = "label a sample from `batchrun export --review N`, and give it as --gold-file"

Estimates = dict[str, Any]  # In the form that `batchrun estimate --json` prints.


@dataclass(frozen=True)
class _Options:
    """The options that all rows of a question have."""

    labels: list[str]
    is_multi_label: bool
    scale: np.ndarray | None  # The number that each option of an ordered question stands for.

    def quantities(self, values: np.ndarray) -> np.ndarray:
        """Return [rows, quantities] from a value for each option: those values, and then any mean on the scale."""
        return values if self.scale is None else np.column_stack([values, values @ self.scale])

    def indicators(self, answers: np.ndarray) -> np.ndarray:
        """Return [rows, options] with 1 for each label that the answers give. An answer has an option for each part."""
        if self.is_multi_label:
            return 1.0 - answers  # In each part, option 0 is yes.
        return np.eye(len(self.labels))[answers[:, 0]]

    def limits(self, quantity: int) -> tuple[float, float]:
        """Return the least and the greatest value that a quantity can have."""
        if quantity < len(self.labels) or self.scale is None:
            return 0.0, 1.0
        return float(self.scale.min()), float(self.scale.max())


@dataclass
class _Sums:
    """Sums over some rows, with an item for each quantity."""

    num_rows: int = 0
    values: Any = 0.0
    squares: Any = 0.0
    cubes: Any = 0.0
    labelled: Any = 0.0  # The sum over the model's own labels, which gives the uncorrected figures.

    def add(self, options: _Options, probabilities: Probabilities) -> None:
        values = options.quantities(probabilities.values)
        self.num_rows += len(values)
        self.values += values.sum(0)
        self.squares += (values**2).sum(0)
        self.cubes += (values**3).sum(0)
        self.labelled += options.quantities(options.indicators(probabilities.predictions())).sum(0)

    def moments(self, quantity: int) -> Moments:
        mean = float(self.values[quantity] / self.num_rows)
        variance = float(self.squares[quantity] / self.num_rows) - mean**2
        third_moment = float(self.cubes[quantity] / self.num_rows) - 3 * mean * variance - mean**3
        return Moments(self.num_rows, mean, max(variance, 0.0), third_moment)


@dataclass
class ModelAnswers:
    """What the model said of all rows, by question id. It fills as the caller iterates over `count_while_iterating`."""

    options: dict[str | None, _Options] = field(default_factory=dict)
    sums: dict[str | None, _Sums] = field(default_factory=lambda: defaultdict(_Sums))
    group_sums: dict[str | None, dict[str, _Sums]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(_Sums))
    )
    with_own_options: set[str | None] = field(default_factory=set)  # The questions whose options differ by row.
    num_unanswered: int = 0  # The rows that are errors, or stale.
    not_asked: Counter[str | None] = field(default_factory=Counter)  # The rows whose `if` was false, by question id.

    def count_while_iterating(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Count each table and yield it unchanged. A table may have the `group` column of `evaluation.with_groups`."""
        for table in tables:
            is_answered = has_value(table["status"], "ok")
            is_not_asked = has_value(table["status"], NOT_ASKED)
            self.num_unanswered += int((~is_answered & ~is_not_asked).sum())
            self.not_asked.update(table["question_id"].filter(is_not_asked).to_pylist())
            question_codes = codes_of(column_of(table, "question_id"))
            option_codes = codes_of(column_of(table, "choices"))
            for rows, probabilities in decisions.probabilities_in(table, is_answered):
                for part in grouped(question_codes[rows], option_codes[rows]):
                    self._count(table, rows[part], probabilities.take(part))
            yield table

    def _count(self, table: pa.Table, rows: np.ndarray, probabilities: Probabilities) -> None:
        """Count rows that have one question and one list of options."""
        question_id = table["question_id"][rows[0]].as_py()
        if question_id in self.with_own_options:
            return
        labels = table["choices"][rows[0]].as_py()
        is_ordered = table["type"][rows[0]].as_py() == _ORDERED
        scale = np.array(option_values(labels)) if is_ordered else None
        options = self.options.setdefault(question_id, _Options(labels, probabilities.is_multi_label, scale))
        if options.labels != labels or options.is_multi_label != probabilities.is_multi_label:
            self.with_own_options.add(question_id)
            return
        self.sums[question_id].add(options, probabilities)
        if "group" in table.schema.names:
            groups = column_of(table, "group").take(rows)
            for part in grouped(codes_of(groups)):
                self.group_sums[question_id][groups[part[0]].as_py()].add(options, probabilities.take(part))


@dataclass(frozen=True)
class _GoldRows:
    """The quantities of a question's gold rows, as [rows, quantities]."""

    true_values: np.ndarray
    model_values: np.ndarray
    weights: np.ndarray
    groups: np.ndarray  # The group of each row, or None for a row without one.

    @classmethod
    def of(cls, blocks: list[Decisions], options: _Options) -> "_GoldRows":
        groups: list[str | None] = []
        for block in blocks:
            has_groups = "group" in block.rows.schema.names
            groups += block.rows["group"].to_pylist() if has_groups else [None] * len(block)
        gold = np.concatenate([block.gold for block in blocks])
        probabilities = np.concatenate([block.probabilities.values for block in blocks])
        return cls(
            true_values=options.quantities(options.indicators(gold)),
            model_values=options.quantities(probabilities),
            weights=np.concatenate([weights_of(block) for block in blocks]),
            groups=np.array(groups, object),
        )

    def in_group(self, group: str) -> "_GoldRows":
        rows = np.flatnonzero(self.groups == group)
        return _GoldRows(self.true_values[rows], self.model_values[rows], self.weights[rows], self.groups[rows])


def estimate(answers: ModelAnswers, questions: GradedQuestions) -> Estimates:
    """Return the estimates of each question that has the same options in all rows and enough gold rows."""
    by_question = {}
    left_out = {}
    for question_id in sorted(answers.options, key=lambda name: name or ""):
        question = questions.get(question_id, GradedQuestion())
        obstacle = _obstacle(question, has_own_options=question_id in answers.with_own_options)
        if obstacle:
            left_out[question_id or ""] = obstacle
        else:
            by_question[question_id or ""] = _estimate_question(question_id, question, answers)
    if not by_question:
        cause = next(iter(left_out.values()), "no row is an answered decision; ask a question with 'choices'")
        raise Refusal(f"nothing can be estimated: {cause}")
    return {"questions": by_question, "left_out": left_out, "unanswered_rows": answers.num_unanswered}


def _obstacle(question: GradedQuestion, has_own_options: bool) -> str | None:
    """Return why a question has no estimates, and the remedy. Return None if it has them."""
    if has_own_options:
        return "its options differ from row to row, so a label has no share; ask with the same 'choices' in all rows"
    num_sampled = count_of(question.part(is_from_review=False).decisions)
    if num_sampled >= MIN_GOLD_ROWS:
        return None
    problem = f"it has {num_sampled} randomly drawn gold rows, of {MIN_GOLD_ROWS} needed"
    if question.has_outgrown_review:
        problem += ", since the review was drawn from only part of today's table, or an earlier one's file is not given"
    elif question.part(is_from_review=True).decisions:
        problem += ", since the review's file does not say with what probability its rows were drawn"
    elif question.seen:
        problem += f", since the model has been shown {question.seen:,} others"
    return f"{problem}; {_DRAW_A_REVIEW}"


def _estimate_question(question_id: str | None, question: GradedQuestion, answers: ModelAnswers) -> Estimates:
    options = answers.options[question_id]
    sums = answers.sums[question_id]
    blocks = question.part(is_from_review=False).decisions
    gold_rows = _GoldRows.of(blocks, options)
    num_drawn = count_of(block for block in blocks if block.draws is not None)
    is_by_review_alone = num_drawn >= MIN_GOLD_ROWS and (
        _contradicts_review(question, options) or not _could_be_random(gold_rows, sums, options)
    )
    if is_by_review_alone:
        gold_rows = _GoldRows.of(sampling.weighted(question, trusts_other_gold=False).decisions, options)
    if not _could_be_random(gold_rows, sums, options):
        subject = f"the gold rows of '{question_id}'" if question_id else "the gold rows"
        problem = "are no random sample: the model's labels on them are far from those on the whole table"
        raise Refusal(f"{subject} {problem}; {_DRAW_A_REVIEW}")

    result = _estimates_of(gold_rows, sums, options)
    result["not_asked_rows"] = answers.not_asked[question_id]
    result["is_by_review_alone"] = is_by_review_alone
    result["assumed_random_rows"] = 0 if is_by_review_alone else count_of(blocks) - num_drawn
    group_sums = answers.group_sums.get(question_id)
    if group_sums:
        result["groups"] = {
            group: _estimates_of(gold_rows.in_group(group), group_sums[group], options) for group in sorted(group_sums)
        }
    return result


def _could_be_random(gold_rows: _GoldRows, sums: _Sums, options: _Options) -> bool:
    num_labels = len(options.labels)
    risk = _RISK_OF_FALSE_ALARM / num_labels
    return all(
        could_be_random(gold_rows.model_values[:, label], gold_rows.weights, sums.moments(label), risk)
        for label in range(num_labels)
    )


def _contradicts_review(question: GradedQuestion, options: _Options) -> bool:
    """Return whether the gold rows from outside a review have other true shares than those of the review."""
    other_blocks = [block for block in question.decisions if block.draws is None]
    if count_of(other_blocks) < 2:
        return False
    others = _GoldRows.of(other_blocks, options)
    review = _GoldRows.of(sampling.weighted(question, trusts_other_gold=False).decisions, options)
    for label in range(len(options.labels)):
        from_others = gold_only(others.true_values[:, label], np.ones(len(others.weights)))
        from_review = gold_only(review.true_values[:, label], review.weights)
        if not could_be_equal(from_others, from_review, risk=_RISK_OF_SETTING_ASIDE / len(options.labels)):
            return True
    return False


def _estimates_of(gold_rows: _GoldRows, sums: _Sums, options: _Options) -> Estimates:
    """Return the share of each label among some rows, and their mean if the question is ordered."""
    figures = [_figure(gold_rows, sums, options, quantity) for quantity in range(len(sums.values))]
    result = {
        "rows": sums.num_rows,
        "gold_rows": len(gold_rows.weights),
        "shares": dict(zip(options.labels, figures, strict=False)),
    }
    if options.scale is not None:
        result["mean"] = figures[-1]
    return result


def _figure(gold_rows: _GoldRows, sums: _Sums, options: _Options, quantity: int) -> Estimates:
    """Return the estimates of one quantity. With too few gold rows, only the model's own figure is filled in."""
    figure = dict.fromkeys(("estimate", "interval", "gold_only", "gold_only_interval"))
    figure["model_only"] = float(sums.labelled[quantity] / sums.num_rows)
    if len(gold_rows.weights) < MIN_GOLD_ROWS:
        return figure

    least, greatest = options.limits(quantity)
    is_share = quantity < len(options.labels)
    step = 1.0 if is_share else (greatest - least) / (len(options.labels) - 1)

    def within_limits(estimate: Estimate) -> tuple[float, list[float]]:
        value, low, high = np.clip(estimate, least, greatest).tolist()
        return value, [low, high]

    true_values = gold_rows.true_values[:, quantity]
    model_values = gold_rows.model_values[:, quantity]
    powered = prediction_powered(true_values, model_values, gold_rows.weights, sums.moments(quantity), step)
    figure["estimate"], figure["interval"] = within_limits(powered)
    figure["gold_only"], figure["gold_only_interval"] = within_limits(gold_only(true_values, gold_rows.weights, step))
    return figure
