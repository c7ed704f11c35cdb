"""Fits a temperature and a review threshold for each question, and applies them to rows."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

import msgspec
import numpy as np

from batchrun.errors import Refusal
from batchrun.io.schema import Row
from batchrun.quality import beliefs, metrics, thresholds
from batchrun.quality.evaluation import Questions
from batchrun.quality.gold import Graded
from batchrun.quality.metrics import Figures
from batchrun.quality.priors import Priors
from batchrun.requests import content_hash

LEAST_ROWS = 20
_TEMPERATURES = (0.05, 50.0)
_WITNESSES = 32


class Fit(msgspec.Struct):
    question_ids: list[str | None]  # Several, if each alone has too few gold rows.
    temperature: float
    threshold: float | None  # None if no confidence reaches the wanted precision.
    fitted_rows: int
    held_out: Figures
    # Some of the rows that it was fitted on: id, question id, request hash and fingerprint.
    witnesses: list[tuple[str, str | None, str, str]]
    rows_needed: int | None = None  # The gold rows that a threshold takes, if every answer is right.
    with_prior: list[str | None] = []  # Those of its questions that had a batch prior.

    def needs_review(self, confidence: float) -> bool:
        return self.threshold is None or confidence < self.threshold


class Calibration(msgspec.Struct):
    precision: float
    fits: list[Fit]
    confidence: float | None = None  # That the precision holds. None in a fit that an earlier release stored.

    def by_question(self) -> dict[str | None, Fit]:
        return {question_id: fit for fit in self.fits for question_id in fit.question_ids}


def calibrate(questions: Questions, precision: float, held_out_share: float, confidence: float) -> Calibration:
    large = [[name] for name, each in questions.items() if len(each.decisions) >= LEAST_ROWS]
    small = [name for name, each in questions.items() if 0 < len(each.decisions) < LEAST_ROWS]
    groups = [(names, [graded for name in names for graded in questions[name].decisions]) for names in [*large, small]]
    # The held-out rows also choose between two temperatures, so each of those gets half of the risk.
    risk = (1 - confidence) / 2
    fits = [
        _fit(names, graded, precision, held_out_share, risk) for names, graded in groups if len(graded) >= LEAST_ROWS
    ]
    if not fits:
        needed = _gold_rows_needed(precision, held_out_share, risk)
        raise Refusal(
            f"calibrating needs at least {LEAST_ROWS} decisions with a gold value"
            + (f", and promising a precision of {_share(precision)} at least {needed:,}" if needed else "")
            + "; `batchrun evaluate` counts them"
        )
    return Calibration(precision, fits, confidence)


def _gold_rows_needed(precision: float, held_out_share: float, risk: float) -> int | None:
    tested = thresholds.rows_needed(precision, risk)
    return tested and max(math.ceil(tested / held_out_share), LEAST_ROWS)


def _share(value: float) -> str:
    return f"{100 * value:g}%"


def _fit(
    question_ids: list[str | None], graded: list[Graded], precision: float, held_out_share: float, risk: float
) -> Fit:
    shuffled = sorted(graded, key=lambda each: (content_hash(each.key[0]), each.key[1] or ""))  # Documents stay whole.
    count = min(max(round(len(graded) * held_out_share), 1), len(graded) - 1)
    held_out, fitted = shuffled[:count], shuffled[count:]
    temperature = best_temperature(fitted)
    errors = [metrics.calibration_error(*_outcomes(held_out, each)) for each in (1.0, temperature)]
    rejected = {"temperature": temperature, "error": errors[1]} if errors[1] > errors[0] else None
    temperature = 1.0 if rejected else temperature
    confidences, rights = tested = _outcomes(held_out, temperature)
    threshold = thresholds.lowest_threshold(_outcomes(fitted, temperature), tested, precision, risk)
    accepted = [y for x, y in zip(confidences, rights, strict=True) if threshold is not None and x >= threshold]
    figures = {
        "rows": len(held_out),
        "accuracy": fmean(rights),
        "error_before": errors[0],
        "error_after": min(errors),
        "rejected": rejected,
        "coverage": len(accepted) / len(held_out),
        "precision": fmean(accepted) if accepted else None,
        "interval": metrics.interval(sum(accepted), len(accepted)) if accepted else None,
    }
    witnesses = [(*each.key, each.row["request_hash"], each.row["fingerprint"]) for each in fitted[:_WITNESSES]]
    needed = _gold_rows_needed(precision, held_out_share, risk)
    return Fit(question_ids, temperature, threshold, len(fitted), figures, witnesses, needed)


def _outcomes(graded: list[Graded], temperature: float) -> tuple[list[float], list[bool]]:
    return [beliefs.confidence(each.row, temperature) for each in graded], [each.is_right for each in graded]


def best_temperature(graded: list[Graded]) -> float:
    """By the gold options' likelihood, which has one peak."""
    by_width: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for row, gold in graded:
        parts = beliefs.belief(row)
        by_width[parts.shape[1]].append((parts, gold))
    groups = [[np.concatenate(column) for column in zip(*pairs, strict=True)] for pairs in by_width.values()]

    def likelihood(log_temperature: float) -> float:
        scaled = ((beliefs.log_shares(parts, np.exp(log_temperature)), gold) for parts, gold in groups)
        return sum(np.take_along_axis(shares, gold[:, None], 1).sum() for shares, gold in scaled)

    low, high = np.log(_TEMPERATURES)
    while high - low > 1e-4:
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        low, high = (left, high) if likelihood(left) < likelihood(right) else (low, right)
    return float(np.exp((low + high) / 2))


@dataclass
class Corrections:
    """What is applied to stored rows as they are read: batch priors, and then each question's fit."""

    priors: Priors = field(default_factory=Priors)
    fits: dict[str | None, Fit] = field(default_factory=dict)

    def applied(self, row: Row) -> Row:
        """With `confidence` and `needs_review`, which is true for an error row, and null where nothing was fitted."""
        row, fit = self.priors.applied(row), self.fits.get(row["question_id"])
        if row["probabilities"] is None:
            return row | {"confidence": None, "needs_review": True if row["status"] != "ok" else None}
        if fit is None:
            return row | {"confidence": beliefs.confidence(row), "needs_review": None}
        sure = beliefs.confidence(row, fit.temperature)
        row = beliefs.with_belief(row, beliefs.belief(row, fit.temperature))
        return row | {"confidence": sure, "needs_review": fit.needs_review(sure)}


def calibration_lines(calibration: Calibration) -> Iterator[str]:
    for fit in calibration.fits:
        names, found = fit.question_ids, fit.held_out
        title = (
            f"{len(names):,} questions with few gold rows"
            if names[1:]
            else f"Question {names[0]}"
            if names[0]
            else "All rows"
        )
        yield f"{title}: temperature {fit.temperature:.2f}, fitted on {fit.fitted_rows:,} rows"
        errors = "{error_before:.3f} before, {error_after:.3f} after".format(**found)
        yield f"  On {found['rows']:,} held-out rows: calibration error {errors}"
        if worse := found.get("rejected"):
            yield "  The fitted temperature of {temperature:.2f} is not stored: it made that worse, {error:.3f}".format(
                **worse
            )
        promise = f"a precision of {_share(calibration.precision)} at {_share(calibration.confidence or 0)} confidence"
        if fit.threshold is not None:
            yield (
                f"  A threshold of {fit.threshold:.3f} accepts {found['coverage']:.0%} of them, of which "
                f"{found['precision']:.1%} are right. That promises {promise}"
            )
            continue
        yield f"  No threshold can promise {promise}, so all rows need review"
        if fit.rows_needed:
            yield (
                f"  That needs {fit.rows_needed:,} gold rows if every answer is right, and more if only the surest "
                f"are; there are {fit.fitted_rows + found['rows']:,}"
            )
