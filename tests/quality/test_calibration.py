"""Tests calibration against simulated data and simple reference implementations.

Calibration uses rows whose right ("gold") answer is known. For each question it makes a "fit": a temperature that
rescales the probabilities, and a confidence threshold above which rows are accepted without human review. A threshold
is a statistical "promise" that the accepted rows reach a given precision. It is None if no such promise can be made.
"""

import math

import numpy as np
import pytest

from batchrun.core.errors import Refusal
from batchrun.core.requests import content_hash
from batchrun.quality import thresholds
from batchrun.quality.calibration import Corrections, calibration_lines
from tests.quality.rows import SURE_OF_CAT, calibrate, evaluate, grade, make_row, make_table


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def miscalibrated_rows(question_id, num_rows, temperature):
    """Return rows whose probabilities are well calibrated only after their logits are divided by `temperature`."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(num_rows, 3))
    true_probabilities = softmax(logits)
    stored_probabilities = softmax(temperature * logits)
    rows = []
    for number in range(num_rows):
        gold = int(rng.choice(3, p=true_probabilities[number]))
        rows.append(make_row(number, gold, stored_probabilities[number].tolist(), question_id=question_id))
    return rows


@pytest.fixture(scope="module")
def overconfident_rows():
    return miscalibrated_rows("a", num_rows=4000, temperature=3)


@pytest.fixture(scope="module")
def fits(overconfident_rows):
    """Calibrate an overconfident question (a), an underconfident one (b), and two with few rows (c and d)."""
    rows = overconfident_rows + miscalibrated_rows("b", num_rows=2000, temperature=0.5)
    rows += miscalibrated_rows("c", num_rows=15, temperature=1)
    rows += miscalibrated_rows("d", num_rows=15, temperature=1)
    return calibrate(grade(rows), precision=0.9).fits


def test_each_questions_temperature_is_recovered(fits):
    assert fits[0].temperature == pytest.approx(3, rel=0.1)
    assert fits[1].temperature == pytest.approx(0.5, rel=0.1)


def test_questions_with_few_rows_are_pooled(fits):
    assert [fit.question_ids for fit in fits] == [["a"], ["b"], ["c", "d"]]


def test_half_of_the_rows_are_held_out(fits):
    assert fits[0].fitted_rows == 2000
    assert fits[0].held_out["rows"] == 2000


def test_the_temperature_lowers_the_calibration_error(fits):
    assert fits[0].held_out["error_before"] > 0.1
    assert fits[0].held_out["error_after"] < 0.04


def test_accepted_rows_reach_the_precision(fits, overconfident_rows):
    assert fits[0].held_out["precision"] == pytest.approx(0.9, abs=0.03)
    corrected = Corrections(fits={"a": fits[0]}).apply(make_table(overconfident_rows))
    accepted = [row for row in corrected.to_pylist() if not row["needs_review"]]
    assert evaluate(accepted)["decisions"]["accuracy"] == pytest.approx(0.9, abs=0.02)


def rows_at_chance(num_rows):
    """Return rows that are 90% confident, but right only a third of the time."""
    return [make_row(number, number % 3, [0.9, 0.05, 0.05]) for number in range(num_rows)]


def test_an_unreachable_precision_marks_every_row_for_review():
    rows = rows_at_chance(60)
    (fit,) = calibrate(grade(rows), precision=0.9).fits
    assert fit.threshold is None
    corrected = Corrections(fits={None: fit}).apply(make_table(rows))  # These rows have None as their question id.
    assert corrected["needs_review"].to_pylist() == [True] * 60


def test_too_few_rows_are_refused():
    with pytest.raises(Refusal, match="at least 20"):
        calibrate(grade(rows_at_chance(19)), precision=0.9)


def test_a_temperature_that_is_worse_on_held_out_rows_is_not_stored():
    # Calibration orders the rows by the hash of their ids, and holds out the first half. Here that half is already well
    # calibrated, while the half that the temperature is fitted on is very overconfident.
    request_ids = sorted(map(str, range(40)), key=content_hash)
    held_out_golds = ["cat"] * 19 + ["dog"]
    fitted_golds = ["cat", "dog", "big_bird", "dog"] * 5
    golds = held_out_golds + fitted_golds
    rows = [make_row(request_id, gold, SURE_OF_CAT) for request_id, gold in zip(request_ids, golds, strict=True)]
    calibration = calibrate(grade(rows), precision=0.9)
    assert calibration.fits[0].temperature == 1
    assert "is not stored" in "".join(calibration_lines(calibration))


def simulated_rows(seed, num_rows, accuracy_at):
    """Return rows that all predict "a". Each is correct with the probability `accuracy_at(confidence)`."""
    rng = np.random.default_rng(seed)
    confidences = rng.uniform(0.5, 1, num_rows)
    is_wrong = rng.random(num_rows) > accuracy_at(confidences)
    rows = []
    for number, confidence in enumerate(confidences):
        gold = "b" if is_wrong[number] else "a"
        rows.append(make_row(number, gold, [confidence, 1 - confidence], choices=("a", "b")))
    return rows


def true_precision(fit, accuracy_at):
    """Return the expected accuracy of the `simulated_rows` that a fit accepts, by numerical integration."""
    # Take the midpoints of 2,000 equal steps of confidence between 0.5 and 1.
    half_step = 1 / 8000
    confidences = np.linspace(0.5, 1, 2001)[:-1] + half_step
    # With two options, applying a temperature T raises the odds to the power 1 / T.
    odds_against = 1 / confidences - 1
    calibrated = 1 / (1 + odds_against ** (1 / fit.temperature))
    return accuracy_at(confidences[calibrated >= fit.threshold]).mean()


@pytest.mark.parametrize(
    ("num_rows", "accuracy_at", "min_promises"),
    [
        pytest.param(60, lambda confidences: np.full_like(confidences, 0.795), 0, id="just short everywhere"),
        pytest.param(400, lambda confidences: confidences, 500, id="calibrated"),
        pytest.param(400, lambda confidences: 0.95 - 3.2 * (confidences - 0.9) ** 2, 100, id="not monotone"),
    ],
)
@pytest.mark.slow
def test_the_promised_precision_fails_no_more_often_than_the_confidence_allows(num_rows, accuracy_at, min_promises):
    num_promises = 0
    num_failures = 0
    for seed in range(1000):
        questions = grade(simulated_rows(seed, num_rows, accuracy_at))
        (fit,) = calibrate(questions, precision=0.8, confidence=0.9).fits
        if fit.threshold is not None:
            num_promises += 1
            if true_precision(fit, accuracy_at) < 0.8:
                num_failures += 1
    print(num_promises, "promises and", num_failures, "failures")
    assert num_failures <= 100  # At 90% confidence, a tenth of the 1,000 trials may break the promise.
    assert num_promises > min_promises  # Otherwise the test would pass by never making a promise.


def calibration_of_correct_rows(num_rows):
    rows = [make_row(number, "a", [0.99, 0.01], choices=("a", "b")) for number in range(num_rows)]
    return calibrate(grade(rows), precision=0.95)


# The test of a threshold has a significance level of 0.025, and 72 is the smallest n with 0.95**n <= 0.025. It uses
# only the held-out half of the rows, so 144 are needed.
@pytest.mark.parametrize(("num_rows", "has_threshold"), [(20, False), (142, False), (144, True)])
def test_a_promise_needs_enough_rows_even_if_all_are_correct(num_rows, has_threshold):
    (fit,) = calibration_of_correct_rows(num_rows).fits
    assert (fit.threshold is not None) == has_threshold


def test_it_says_how_many_rows_a_promise_needs():
    assert "needs 144 gold rows" in "".join(calibration_lines(calibration_of_correct_rows(20)))


@pytest.mark.parametrize(("num_correct", "num_rows"), [(0, 5), (5, 5), (37, 40), (880, 1000)])
def test_the_binomial_tail(num_correct, num_rows):
    counts = range(num_correct, num_rows + 1)
    terms = [math.comb(num_rows, count) * 0.9**count * 0.1 ** (num_rows - count) for count in counts]
    assert thresholds.binomial_tail(num_correct, num_rows, precision=0.9) == pytest.approx(math.fsum(terms))
