"""Fits a temperature and a review threshold for each question, and applies them to rows."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import msgspec
import numpy as np

from batchrun.errors import Refusal
from batchrun.io.schema import Row
from batchrun.quality import beliefs, metrics
from batchrun.quality.evaluation import Questions
from batchrun.quality.gold import Graded
from batchrun.quality.metrics import Figures
from batchrun.requests import content_hash, scale_of

LEAST_ROWS = 20
_LEAST_ACCEPTED = 10  # Fewer rows say nothing of a precision.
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

    def needs_review(self, confidence: float) -> bool:
        return self.threshold is None or confidence < self.threshold


class Calibration(msgspec.Struct):
    precision: float
    fits: list[Fit]

    def by_question(self) -> dict[str | None, Fit]:
        return {question_id: fit for fit in self.fits for question_id in fit.question_ids}


def calibrate(questions: Questions, precision: float, held_out_share: float) -> Calibration:
    large = [[name] for name, each in questions.items() if len(each.decisions) >= LEAST_ROWS]
    small = [name for name, each in questions.items() if 0 < len(each.decisions) < LEAST_ROWS]
    groups = [(names, [graded for name in names for graded in questions[name].decisions]) for names in [*large, small]]
    fits = [_fit(names, graded, precision, held_out_share) for names, graded in groups if len(graded) >= LEAST_ROWS]
    if not fits:
        raise Refusal(
            f"calibrating needs at least {LEAST_ROWS} decisions with a gold value; `batchrun evaluate` counts them"
        )
    return Calibration(precision, fits)


def _fit(question_ids: list[str | None], graded: list[Graded], precision: float, held_out_share: float) -> Fit:
    shuffled = sorted(graded, key=lambda each: (content_hash(each.key[0]), each.key[1] or ""))  # Documents stay whole.
    count = min(max(round(len(graded) * held_out_share), 1), len(graded) - 1)
    held_out, fitted = shuffled[:count], shuffled[count:]
    temperature = best_temperature(fitted)
    errors = [metrics.calibration_error(*_outcomes(held_out, each)) for each in (1.0, temperature)]
    rejected = {"temperature": temperature, "error": errors[1]} if errors[1] > errors[0] else None
    temperature = 1.0 if rejected else temperature
    curve = metrics.coverage_curve(*_outcomes(fitted, temperature))
    threshold = min(
        (sure for sure, rows, right in curve if right >= precision and rows >= _LEAST_ACCEPTED), default=None
    )

    confidences, rights = _outcomes(held_out, temperature)
    accepted = [right for sure, right in zip(confidences, rights, strict=True) if threshold and sure >= threshold]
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
    return Fit(question_ids, temperature, threshold, len(fitted), figures, witnesses)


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


def applied(row: Row, fit: Fit | None) -> Row:
    """With `confidence` and `needs_review`. The latter is true for an error row, and null where nothing was fitted."""
    if row["probabilities"] is None:
        return row | {"confidence": None, "needs_review": True if row["status"] != "ok" else None}
    if fit is None:
        return row | {"confidence": beliefs.confidence(row), "needs_review": None}
    parts, sure = beliefs.belief(row, fit.temperature), beliefs.confidence(row, fit.temperature)
    shares = (parts[:, 0] if beliefs.is_multi_label(row) else parts[0]).tolist()
    row = row | {
        "probabilities": shares,
        "calibrated": True,
        "confidence": sure,
        "needs_review": fit.needs_review(sure),
    }
    if row["expected_value"] is not None:
        row["expected_value"] = float(np.dot(shares, scale_of(row["choices"])))
    if row["yes_probability"] is not None:
        row["yes_probability"] = shares[0]
    return row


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
        if fit.threshold is None:
            yield f"  No confidence reaches a precision of {calibration.precision:.0%}, so all rows need review"
        elif found["precision"] is None:
            yield f"  No held-out row reaches the threshold of {fit.threshold:.3f}, so its precision is unchecked"
        else:
            is_short = found["precision"] < calibration.precision
            shortfall = f", short of the {calibration.precision:.0%} wanted" * is_short
            yield (
                f"  A confidence of {fit.threshold:.3f} accepts {found['coverage']:.0%} of them, with a precision of "
                f"{found['precision']:.1%} ({found['interval'][0]:.1%} to {found['interval'][1]:.1%}){shortfall}"
            )
