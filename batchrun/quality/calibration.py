"""Fits a temperature and a review threshold for each question, and applies them to rows as they are read.

A decision is an answer chosen among options. The temperature rescales its probabilities, so that its confidence matches
how often it is right. A row whose confidence is below the threshold needs review by a person, and the others are
accepted. Precision is the share of accepted rows that are right. The temperature and the threshold are fitted on gold
rows, which are those with a known answer. Gold rows arrive in column-oriented blocks (`Decisions` in `graded.py`).

`Calibration` and `Fit` are stored in the output folder, so their fields are part of its format.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, distinct, has_value
from batchrun.core.errors import Refusal
from batchrun.core.requests import NOT_ASKED, canonical_json
from batchrun.io.keys import strings_of
from batchrun.quality import decisions, metrics, thresholds
from batchrun.quality.graded import (
    Decisions,
    GradedQuestions,
    Outcomes,
    count_of,
    joined_weights,
    outcomes_of,
    without_review,
)
from batchrun.quality.metrics import Metrics
from batchrun.quality.priors import Priors
from batchrun.quality.temperature import best_temperature

_MIN_GOLD_ROWS = 20  # One fit needs at least this many gold rows.
# Of a review, at most this share of the surest rows is held out, so that some are left to fit the temperature on.
_LARGEST_HELD_OUT_CHANCE = 0.75
WITNESSES_PER_FIT = 32
_MIN_WITNESSES_PER_QUESTION = 8  # A fit that pools several questions keeps this many for each, if there are enough.
_MAX_LISTED_CHARACTERS = 200  # A message cuts its list of question ids to this length.

# A witness is a gold row that is saved with a fit, so that a later run can tell whether the question or the model has
# changed since. It is (id, question id, request hash, fingerprint), where the fingerprint identifies the model that
# answered. The last two are empty until the fit is stored.
Witness = tuple[str, str | None, str, str]


class Fit(msgspec.Struct):
    """The temperature and the review threshold of one question, or of several that were pooled."""

    question_ids: list[str | None]  # There are several ids if each question alone has too few gold rows.
    temperature: float
    threshold: float | None  # None if no confidence reaches the wanted precision.
    fitted_rows: int  # The number of gold rows that the temperature was fitted on.
    held_out: Metrics  # The metrics of the remaining gold rows.
    witnesses: list[Witness]  # A sample of the gold rows, with some from every question.
    rows_needed: int | None = None  # The number of gold rows needed to find a threshold, if every answer is correct.
    with_prior: list[str | None] = []  # The ids of the questions that had a batch prior (`priors.py`) when fitted.
    cohorts: list[str] = []  # The ids of the tests under which students had answered rows of its questions.


class Calibration(msgspec.Struct):
    """All the fits of one output folder, and the precision that their thresholds promise."""

    precision: float
    fits: list[Fit]
    # The statistical confidence level at which the precision holds. It is None if an earlier release stored this.
    confidence: float | None = None
    reviewed_rows: int = 0  # The number of gold rows that were excluded because they were labelled in a review.
    not_fitted: list[str | None] = []  # The ids of the questions that have some gold rows, but too few to fit.

    def by_question(self) -> dict[str | None, Fit]:
        fit_of_question = {}
        for fit in self.fits:
            for question_id in fit.question_ids:
                fit_of_question[question_id] = fit
        return fit_of_question


@dataclass(frozen=True)
class _Goal:
    """The parameters that all the fits of one calibration share."""

    precision: float
    held_out_share: float  # The fraction of the gold rows that is kept for testing.
    risk: float  # The tolerated probability that a threshold passes the test but does not reach the precision.

    def gold_rows_needed(self) -> int | None:
        """Return how many gold rows a threshold needs if every answer is correct, or None if the precision is 1."""
        num_tested = thresholds.rows_needed(self.precision, self.risk)
        if not num_tested:
            return num_tested
        return max(math.ceil(num_tested / self.held_out_share), _MIN_GOLD_ROWS)


def calibrate(questions: GradedQuestions, precision: float, held_out_share: float, confidence: float) -> Calibration:
    """Fit every question that has enough gold decisions, and pool the others into one fit.

    The rows of a review without weights are left out. They were picked as the least confident, so they say nothing
    about the precision of the accepted rows.
    """
    sampled = without_review(questions)
    num_reviewed = sum(count_of(question.part(is_from_review=True).decisions) for question in questions.values())
    # The held-out rows both test the threshold and choose between the fitted temperature and 1.0. To keep the overall
    # confidence level, the test at each of those two temperatures gets half of the risk.
    goal = _Goal(precision, held_out_share, risk=(1 - confidence) / 2)

    fits = []
    fitted_ids: set[str | None] = set()
    for question_ids in _groups_to_fit(sampled):
        blocks: list[Decisions] = []
        for question_id in question_ids:
            blocks += sampled[question_id].decisions
        if count_of(blocks) >= _MIN_GOLD_ROWS:
            fits.append(_fit(question_ids, blocks, goal))
            fitted_ids.update(question_ids)
    if not fits:
        raise _too_few_rows(goal, num_reviewed)

    with_decisions = [question_id for question_id, question in questions.items() if count_of(question.decisions)]
    not_fitted = [question_id for question_id in with_decisions if question_id not in fitted_ids]
    return Calibration(precision, fits, confidence=confidence, reviewed_rows=num_reviewed, not_fitted=not_fitted)


def _groups_to_fit(questions: GradedQuestions) -> list[list[str | None]]:
    """Group the question ids for fitting. A question with enough rows is alone, and the rest share the last group."""
    pools = []
    small_questions = []
    for question_id, question in questions.items():
        num_rows = count_of(question.decisions)
        if num_rows >= _MIN_GOLD_ROWS:
            pools.append([question_id])
        elif num_rows:
            small_questions.append(question_id)
    pools.append(small_questions)
    return pools


def _too_few_rows(goal: _Goal, num_reviewed: int) -> Refusal:
    message = f"calibrating needs at least {_MIN_GOLD_ROWS} decisions with a gold value"
    rows_needed = goal.gold_rows_needed()
    if rows_needed:
        message += f", and promising a precision of {_percent(goal.precision)} at least {rows_needed:,}"
    if num_reviewed:
        message += (
            f". The {num_reviewed:,} from a review do not count, since they were chosen as the least confident; "
            "label a random sample, as `batchrun export --review N` draws one"
        )
    else:
        message += "; `batchrun evaluate` counts them"
    return Refusal(message)


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _fit(question_ids: list[str | None], blocks: list[Decisions], goal: _Goal) -> Fit:
    """Fit a temperature on some of the rows, and test it and the threshold on the rest."""
    num_rows = count_of(blocks)
    order = _order_by_id_hash(blocks)
    witnesses = _witnesses(blocks, order, len(question_ids))
    is_held_out, blocks = _split(blocks, order, goal.held_out_share)
    num_held_out = int(is_held_out.sum())
    del order  # Free its 8 bytes per row before fitting.

    temperature = best_temperature(blocks, is_used=~is_held_out)
    error_before = metrics.calibration_error(outcomes_of(blocks).where(is_held_out))
    error_after = metrics.calibration_error(outcomes_of(blocks, temperature).where(is_held_out))
    rejected = None
    if error_after > error_before:  # The fitted temperature is worse on the held-out rows, so do not rescale.
        rejected = {"temperature": temperature, "error": error_after}
        temperature = 1.0
        error_after = error_before

    outcomes = outcomes_of(blocks, temperature)
    planning = outcomes.where(~is_held_out)  # These rows suggest thresholds, and the held-out ones test them.
    testing = outcomes.where(is_held_out)
    del outcomes  # `planning` and `testing` are copies. Free the memory, which the threshold search needs for sorting.
    threshold = thresholds.lowest_threshold(planning, testing, goal.precision, goal.risk)
    held_out = {
        "rows": num_held_out,
        "accuracy": float(testing.is_correct.mean()),
        "error_before": error_before,
        "error_after": error_after,
        "rejected": rejected,
    }
    return Fit(
        question_ids=question_ids,
        temperature=temperature,
        threshold=threshold,
        fitted_rows=num_rows - num_held_out,
        held_out=held_out | _metrics_of_accepted(testing, threshold),
        witnesses=witnesses,
        rows_needed=goal.gold_rows_needed(),
    )


def _split(blocks: list[Decisions], order: np.ndarray, held_out_share: float) -> tuple[np.ndarray, list[Decisions]]:
    """Return which rows are held out, and the blocks with weights that make either side stand for the table.

    The exact test of a threshold needs a uniform sample. So where the rows have weights, a row is held out with a
    chance in proportion to its weight, which undoes a review's preference for the doubtful ones.
    """
    num_rows = len(order)
    weights = joined_weights(blocks)
    is_held_out = np.zeros(num_rows, bool)
    if weights is None:
        num_held_out = min(max(round(num_rows * held_out_share), 1), num_rows - 1)  # Neither side may be empty.
        is_held_out[order[:num_held_out]] = True
        return is_held_out, blocks

    largest_chance = max(held_out_share, _LARGEST_HELD_OUT_CHANCE)
    chances = weights * min(held_out_share / weights.mean(), largest_chance / weights.max())
    is_held_out[order] = (np.arange(num_rows) + 0.5) / num_rows < chances[order]  # `order` is a random shuffle.
    is_held_out[order[0]] = True
    is_held_out[order[-1]] = False
    new_weights = np.where(is_held_out, 1, weights / (1 - chances))
    new_weights[~is_held_out] /= new_weights[~is_held_out].mean()
    block_ends = np.cumsum([len(block) for block in blocks])
    by_block = np.split(new_weights, block_ends[:-1])
    return is_held_out, [replace(block, weights=own) for block, own in zip(blocks, by_block, strict=True)]


def _metrics_of_accepted(testing: Outcomes, threshold: float | None) -> Metrics:
    """Return the share of the rows that a threshold accepts, and the precision among those."""
    is_correct = testing.is_correct[testing.confidences >= _min_confidence(threshold)]
    if not len(is_correct):
        return {"coverage": 0.0, "precision": None, "interval": None}
    return {
        "coverage": len(is_correct) / len(testing.is_correct),
        "precision": float(is_correct.mean()),
        "interval": metrics.interval(int(is_correct.sum()), len(is_correct)),
    }


def _min_confidence(threshold: float | None) -> float:
    """Return the confidence that a row needs to be accepted. Without a threshold, no row is accepted."""
    return math.inf if threshold is None else threshold


def _order_by_id_hash(blocks: list[Decisions]) -> np.ndarray:
    """Return the row numbers, counted across all blocks, shuffled reproducibly by the hash of each row's id.

    The questions about one document share an id, so their rows stay together.
    """
    hashes = np.zeros(count_of(blocks), np.uint64)
    start = 0
    for block in blocks:
        request_ids = strings_of(block.rows["id"])
        digests = b"".join(hashlib.sha256(canonical_json(request_id)).digest() for request_id in request_ids)
        # Each SHA-256 digest is four 64-bit integers, and [::4] keeps the first of each.
        hashes[start : start + len(block)] = np.frombuffer(digests, ">u8")[::4]
        start += len(block)
    return np.argsort(hashes, kind="stable")


def _witnesses(blocks: list[Decisions], order: np.ndarray, num_questions: int) -> list[Witness]:
    """Return the first rows of each question in `order` as witnesses.

    A pooled fit needs witnesses from every question, since any one of them may later be reworded.
    """
    num_per_question = max(WITNESSES_PER_FIT // num_questions, _MIN_WITNESSES_PER_QUESTION)
    if num_questions == 1:  # The first rows are all that is needed, so avoid looping over the rest.
        order = order[:num_per_question]
    block_starts = np.cumsum([0] + [len(block) for block in blocks])  # `order` counts rows through all the blocks.
    by_question: dict[str | None, list[Witness]] = defaultdict(list)
    for row in order:
        block_index = int(block_starts.searchsorted(row, "right")) - 1
        block = blocks[block_index]
        if len(by_question[block.question_id]) < num_per_question:
            row_in_block = int(row - block_starts[block_index])
            request_id = block.rows["id"][row_in_block].as_py()
            by_question[block.question_id].append((request_id, block.question_id, "", ""))
    return [witness for witnesses in by_question.values() for witness in witnesses]


@dataclass
class Corrections:
    """The adjustments to stored probabilities that are applied on reading: batch priors, and then each question's fit.

    A batch prior divides each option's probability by its mean over the question's rows (see `priors.py`).
    """

    priors: Priors = field(default_factory=Priors)
    fits: dict[str | None, Fit] = field(default_factory=dict)

    def temperatures_and_thresholds(self, question_ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's temperature and review threshold. For a question without a fit, they are 1 and NaN."""
        # Look up each distinct question once, by the first row that has it, and then expand the results to all rows.
        first_rows, question_of_row = distinct(codes_of(question_ids))
        temperatures = np.ones(len(first_rows))
        min_confidences = np.full(len(first_rows), math.nan)
        for index, question_id in enumerate(strings_of(question_ids.take(first_rows))):
            fit = self.fits.get(question_id)
            if fit is not None:
                temperatures[index] = fit.temperature
                min_confidences[index] = _min_confidence(fit.threshold)
        return temperatures[question_of_row], min_confidences[question_of_row]

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the table with corrected probabilities, and with the columns `confidence` and `needs_review`.

        `needs_review` is true for an error row. Where nothing was fitted, it is true for a row with a `review_reason`,
        and otherwise null.
        """
        table = self.priors.apply(table)
        temperatures, min_confidences = self.temperatures_and_thresholds(column_of(table, "question_id"))
        confidences = np.full(len(table), math.nan)
        for rows, probabilities in list(decisions.probabilities_in(table)):
            # A multi-label question has one yes/no part for each label. Any other question has a single part.
            parts = probabilities.parts(temperatures[rows])  # [rows, parts, options]
            # The confidence is the chance that the likeliest option is right in every part.
            confidences[rows] = parts.max(axis=2).prod(axis=1)
            has_fit = ~np.isnan(min_confidences[rows])
            if has_fit.any():
                table = decisions.with_probabilities(table, rows[has_fit], probabilities.with_parts(parts[has_fit]))

        lacks_confidence = np.isnan(confidences)
        is_failed = lacks_confidence & ~has_value(table["status"], "ok") & ~has_value(table["status"], NOT_ASKED)
        # A fit has measured the answers against gold values, which overrules a doubt that had none to go on.
        is_doubted = np.isnan(min_confidences) & decisions.is_filled_in(table, "review_reason", np.arange(len(table)))
        needs_review = (confidences < min_confidences) | is_failed | is_doubted
        cannot_compare = lacks_confidence | np.isnan(min_confidences)
        is_undecided = cannot_compare & ~needs_review
        table = table.append_column("confidence", pa.array(confidences, mask=lacks_confidence))
        return table.append_column("needs_review", pa.array(needs_review, mask=is_undecided))


def calibration_lines(calibration: Calibration) -> Iterator[str]:
    """Yield the lines that `batchrun calibrate` prints."""
    if calibration.reviewed_rows:
        yield f"Left out: {calibration.reviewed_rows:,} rows from a review, which are no random sample"
    if calibration.not_fitted:
        listed = ", ".join(question_id or "(no id)" for question_id in calibration.not_fitted)
        yield f"Not calibrated, with too few gold rows: {listed[:_MAX_LISTED_CHARACTERS]}"
    promise = f"a precision of {_percent(calibration.precision)} at {_percent(calibration.confidence or 0)} confidence"
    for fit in calibration.fits:
        yield from _temperature_lines(fit)
        yield from _threshold_lines(fit, promise)


def _title_of(fit: Fit) -> str:
    if len(fit.question_ids) > 1:
        return f"{len(fit.question_ids):,} questions with few gold rows"
    if fit.question_ids[0]:
        return f"Question {fit.question_ids[0]}"
    return "All rows"


def _temperature_lines(fit: Fit) -> Iterator[str]:
    held_out = fit.held_out
    yield f"{_title_of(fit)}: temperature {fit.temperature:.2f}, fitted on {fit.fitted_rows:,} rows"
    yield (
        f"  On {held_out['rows']:,} held-out rows: calibration error {held_out['error_before']:.3f} before, "
        f"{held_out['error_after']:.3f} after"
    )
    rejected = held_out.get("rejected")
    if rejected:
        yield (
            f"  The fitted temperature of {rejected['temperature']:.2f} is not stored: it made that worse, "
            f"{rejected['error']:.3f}"
        )


def _threshold_lines(fit: Fit, promise: str) -> Iterator[str]:
    held_out = fit.held_out
    if fit.threshold is not None:
        yield (
            f"  A threshold of {fit.threshold:.3f} accepts {held_out['coverage']:.0%} of them, of which "
            f"{held_out['precision']:.1%} are right. That promises {promise}"
        )
        return
    yield f"  No threshold can promise {promise}, so all rows need review"
    if fit.rows_needed:
        yield (
            f"  That needs {fit.rows_needed:,} gold rows if every answer is right, and more if only the surest "
            f"are; there are {fit.fitted_rows + held_out['rows']:,}"
        )
