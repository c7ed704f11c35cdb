"""Fits a temperature and a review threshold for each question, and applies them to rows."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, distinct, has_value
from batchrun.core.errors import Refusal
from batchrun.core.requests import canonical_json
from batchrun.io.keys import strings_of
from batchrun.quality import beliefs, metrics, thresholds
from batchrun.quality.graded import Decisions, Questions, count_of, outcomes_of, without_review
from batchrun.quality.metrics import Figures
from batchrun.quality.priors import Priors

LEAST_ROWS = 20
_TEMPERATURES = (0.05, 50.0)
_WITNESSES = 32
_LEAST_WITNESSES = 8  # Of each question in a pooled fit, if it has so many gold rows.


class Fit(msgspec.Struct):
    question_ids: list[str | None]  # Several, if each alone has too few gold rows.
    temperature: float
    threshold: float | None  # None if no confidence reaches the wanted precision.
    fitted_rows: int
    held_out: Figures
    # Some gold rows of each of its questions: id, question id, and once it is stored, request hash and fingerprint.
    witnesses: list[tuple[str, str | None, str, str]]
    rows_needed: int | None = None  # The gold rows that a threshold takes, if every answer is right.
    with_prior: list[str | None] = []  # Those of its questions that had a batch prior.


class Calibration(msgspec.Struct):
    precision: float
    fits: list[Fit]
    confidence: float | None = None  # That the precision holds. None in a fit that an earlier release stored.
    reviewed_rows: int = 0  # They were left out.
    not_fitted: list[str | None] = []  # Questions that have decisions with gold values, but too few.

    def by_question(self) -> dict[str | None, Fit]:
        return {question_id: fit for fit in self.fits for question_id in fit.question_ids}


def calibrate(questions: Questions, precision: float, held_out_share: float, confidence: float) -> Calibration:
    """Leave out the rows that a review chose. They are the least confident, and say nothing of the accepted ones."""
    num_decisions = {name: count_of(question.decisions) for name, question in questions.items()}
    questions = without_review(questions)
    num_reviewed = sum(num_decisions.values()) - sum(count_of(question.decisions) for question in questions.values())
    large = [[name] for name, each in questions.items() if count_of(each.decisions) >= LEAST_ROWS]
    small = [name for name, each in questions.items() if 0 < count_of(each.decisions) < LEAST_ROWS]
    groups = [(names, [graded for name in names for graded in questions[name].decisions]) for names in [*large, small]]
    # The held-out rows also choose between two temperatures, so each of those gets half of the risk.
    risk = (1 - confidence) / 2
    fits = [
        _fit(names, graded, precision, held_out_share, risk)
        for names, graded in groups
        if count_of(graded) >= LEAST_ROWS
    ]
    if not fits:
        needed = _gold_rows_needed(precision, held_out_share, risk)
        remedy = (
            f". The {num_reviewed:,} from a review do not count, since they were chosen as the least confident; "
            "label a random sample of the rows"
        )
        raise Refusal(
            f"calibrating needs at least {LEAST_ROWS} decisions with a gold value"
            + (f", and promising a precision of {_share(precision)} at least {needed:,}" if needed else "")
            + (remedy if num_reviewed else "; `batchrun evaluate` counts them")
        )
    fitted = {name for fit in fits for name in fit.question_ids}
    not_fitted = [name for name, count in num_decisions.items() if count and name not in fitted]
    return Calibration(precision, fits, confidence, num_reviewed, not_fitted)


def _gold_rows_needed(precision: float, held_out_share: float, risk: float) -> int | None:
    tested = thresholds.rows_needed(precision, risk)
    return tested and max(math.ceil(tested / held_out_share), LEAST_ROWS)


def _share(value: float) -> str:
    return f"{100 * value:g}%"


def _fit(
    question_ids: list[str | None], graded: list[Decisions], precision: float, held_out_share: float, risk: float
) -> Fit:
    count = min(max(round(count_of(graded) * held_out_share), 1), count_of(graded) - 1)
    is_held, witnesses = _split(graded, count, len(question_ids))
    temperature = best_temperature(graded, ~is_held)
    errors = [
        metrics.calibration_error(*(x[is_held] for x in outcomes_of(graded, each))) for each in (1.0, temperature)
    ]
    rejected = {"temperature": temperature, "error": errors[1]} if errors[1] > errors[0] else None
    temperature = 1.0 if rejected else temperature
    confidences, rights = outcomes_of(graded, temperature)
    planning = confidences[~is_held], rights[~is_held]
    confidences, rights = tested = confidences[is_held], rights[is_held]
    threshold = thresholds.lowest_threshold(planning, tested, precision, risk)
    accepted = rights[confidences >= (math.inf if threshold is None else threshold)]
    figures = {
        "rows": count,
        "accuracy": float(rights.mean()),
        "error_before": errors[0],
        "error_after": min(errors),
        "rejected": rejected,
        "coverage": len(accepted) / count,
        "precision": float(accepted.mean()) if len(accepted) else None,
        "interval": metrics.interval(int(accepted.sum()), len(accepted)) if len(accepted) else None,
    }
    needed = _gold_rows_needed(precision, held_out_share, risk)
    return Fit(question_ids, temperature, threshold, len(is_held) - count, figures, witnesses, needed)


def _split(
    graded: list[Decisions], count: int, num_questions: int
) -> tuple[np.ndarray, list[tuple[str, str | None, str, str]]]:
    """Return which rows are held out, and the witnesses. Both go by a hash of the ids, so documents stay whole."""
    ends = np.cumsum([len(each) for each in graded])
    hashes = np.zeros(ends[-1], np.uint64)
    for block, end in zip(graded, ends, strict=True):
        digests = b"".join(hashlib.sha256(x).digest() for x in map(canonical_json, strings_of(block.rows["id"])))
        hashes[end - len(block) : end] = np.frombuffer(digests, ">u8")[::4]
    order, is_held = np.argsort(hashes, kind="stable"), np.zeros(len(hashes), bool)
    is_held[order[:count]] = True
    # Any one of a pooled fit's questions may be reworded, so each needs witnesses of its own.
    wanted = max(_WITNESSES // num_questions, _LEAST_WITNESSES)
    witnesses: dict[str | None, list[tuple[str, str | None, str, str]]] = defaultdict(list)
    for place in order[: _WITNESSES if num_questions == 1 else None]:
        number = int(ends.searchsorted(place, "right"))
        block = graded[number]
        if len(witnesses[block.question_id]) < wanted:
            request_id = block.rows["id"][int(place - ends[number])].as_py()
            witnesses[block.question_id].append((request_id, block.question_id, "", ""))
    return is_held, [witness for own in witnesses.values() for witness in own]


def best_temperature(graded: list[Decisions], is_used: np.ndarray) -> float:
    """By the gold options' likelihood, which has one peak."""
    by_width, of_gold = defaultdict(list), 0.0
    for block, own in zip(graded, np.split(is_used, np.cumsum([len(each) for each in graded])), strict=False):
        logs = beliefs.relative_logs(block.beliefs.take(own).parts())
        of_gold += np.take_along_axis(logs, block.gold[own, :, None].astype(int), 2).sum()
        by_width[logs.shape[2]].append(logs.reshape(-1, logs.shape[2]).T.copy())
    # Small blocks are joined, and large ones stay within the processor's cache.
    groups = [x for each in by_width.values() for x in ([np.hstack(each)] if len(is_used) < 1 << 18 else each)]

    def likelihood(log_temperature: float) -> float:
        sharpness = math.exp(-log_temperature)
        return of_gold * sharpness - sum(np.log(np.exp(logs * sharpness).sum(0)).sum() for logs in groups)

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

    def fitted(self, question_ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """For each row: its temperature, and the confidence below which it needs review, which is NaN without a fit."""
        firsts, numbers = distinct(codes_of(question_ids))
        fits = map(self.fits.get, strings_of(question_ids.take(firsts)))
        pairs = [
            (x.temperature, math.inf if x.threshold is None else x.threshold) if x else (1, math.nan) for x in fits
        ]
        temperatures, least = np.reshape(pairs, (-1, 2))[numbers].T
        return temperatures, least

    def applied(self, table: pa.Table) -> pa.Table:
        """With `confidence` and `needs_review`, which is true for an error row, and null where nothing was fitted."""
        table, confidences = self.priors.applied(table), np.full(len(table), math.nan)
        temperatures, least = self.fitted(column_of(table, "question_id"))
        for rows, stored in list(beliefs.beliefs_in(table)):
            parts, has_fit = stored.parts(temperatures[rows]), ~np.isnan(least[rows])
            confidences[rows] = parts.max(2).prod(1)
            if has_fit.any():
                table = beliefs.with_beliefs(table, rows[has_fit], stored.with_parts(parts[has_fit]))
        is_failed = np.isnan(confidences) & ~has_value(table["status"], "ok")
        is_open = (np.isnan(confidences) | np.isnan(least)) & ~is_failed
        table = table.append_column("confidence", pa.array(confidences, mask=np.isnan(confidences)))
        return table.append_column("needs_review", pa.array((confidences < least) | is_failed, mask=is_open))


def calibration_lines(calibration: Calibration) -> Iterator[str]:
    if calibration.reviewed_rows:
        yield f"Left out: {calibration.reviewed_rows:,} rows from a review, which are no random sample"
    if calibration.not_fitted:
        listed = ", ".join(name or "(no id)" for name in calibration.not_fitted)[:200]
        yield f"Not calibrated, with too few gold rows: {listed}"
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
