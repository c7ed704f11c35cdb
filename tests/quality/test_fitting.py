"""Thresholds, heads, priors and the choice among ways, each against a slow version or a simulation."""

import math
import random

import numpy as np
import pytest

from batchrun.quality import calibration, thresholds, tuning
from batchrun.quality.priors import Priors
from batchrun.training import ridge
from tests.quality.test_figures import graded, row, table


def simulated_failures(count, accuracy_at, precision, confidence):
    """Of 1,000 calibrations: how many promise the precision, and how many of those promises are false."""
    grid, promises, failures = np.linspace(0.5, 1, 2001)[:-1] + 1 / 8000, 0, 0
    for seed in range(1000):
        chance = np.random.default_rng(seed)
        shares = chance.uniform(0.5, 1, count)
        golds = (chance.random(count) > accuracy_at(shares)).astype(int)
        rows = [row(at, "ab"[golds[at]], [share, 1 - share], ("a", "b")) for at, share in enumerate(shares)]
        (fit,) = calibration.calibrate(graded(rows), precision, 0.5, confidence).fits
        if fit.threshold is not None:
            accepted = grid[1 / (1 + (1 / grid - 1) ** (1 / fit.temperature)) >= fit.threshold]
            promises, failures = promises + 1, failures + (accuracy_at(accepted).mean() < precision)
    return promises, failures


@pytest.mark.parametrize(
    ("count", "accuracy_at", "least_promises"),
    [
        pytest.param(60, lambda x: np.full_like(x, 0.795), 0, id="just short everywhere"),
        pytest.param(400, lambda x: x, 500, id="calibrated"),
        pytest.param(400, lambda x: 0.95 - 3.2 * (x - 0.9) ** 2, 100, id="not monotone"),
    ],
)
@pytest.mark.slow
def test_the_promised_precision_fails_no_more_often_than_the_confidence_allows(count, accuracy_at, least_promises):
    promises, failures = simulated_failures(count, accuracy_at, 0.8, 0.9)
    print(promises, "promises and", failures, "failures")
    assert failures <= 100 and promises > least_promises


def test_ten_right_rows_out_of_ten_promise_nothing_and_it_says_how_many_would():
    def fitted(count):
        return calibration.calibrate(
            graded(row(at, "a", [0.99, 0.01], ("a", "b")) for at in range(count)), 0.95, 0.5, 0.95
        )

    assert "needs 144 gold rows" in "".join(calibration.calibration_lines(fitted(20)))
    assert [fitted(count).fits[0].threshold is None for count in (20, 142, 144)] == [True, True, False]


def test_the_binomial_tail():
    for right, count in [(0, 5), (5, 5), (37, 40), (880, 1000)]:
        terms = (math.comb(count, x) * 0.9**x * 0.1 ** (count - x) for x in range(right, count + 1))
        assert thresholds.chance_of(right, count, 0.9) == pytest.approx(math.fsum(terms))


def test_a_head_is_ridge_regression_at_the_lowest_layer_that_tells():
    chance = np.random.default_rng(0)
    gold, states = np.arange(90) % 3, chance.normal(size=(90, 3, 120))
    states[:, 1] += chance.normal(size=(3, 120))[gold]
    states[:, 2] = states[:, 1]
    head = ridge.fit(states, gold, 3, np.arange(90))
    inputs = (states[:, 1] - states[:, 1].mean(0)) / states[:, 1].std(0)
    slow = inputs @ np.linalg.solve(inputs.T @ inputs + 120 * head.strength * np.eye(120), inputs.T @ np.eye(3)[gold])
    logits = head.logits(states)
    assert head.layer == 1 and logits / logits.sum(1, keepdims=True) == pytest.approx(slow + 1 / 3, abs=1e-4)
    assert (ridge.cross_validated(states, gold, 3, np.arange(90)) == gold).all()


def test_cross_validation_gives_no_credit_for_remembering_a_document():
    chance, groups = np.random.default_rng(0), np.arange(200) // 5
    states, gold = chance.normal(size=(40, 1, 64))[groups], chance.integers(4, size=40)[groups]
    assert (ridge.cross_validated(states, gold, 4, groups) == gold).mean() < 0.5
    assert (ridge.cross_validated(states, gold, 4, np.arange(200)) == gold).mean() > 0.9


def test_the_prior_divides_by_the_mean_and_has_the_same_bits_in_any_order():
    shares = np.random.default_rng(0).dirichlet([9, 1, 0.1], 300)
    rows = [row(at, None, each.tolist(), choice_index=int(each.argmax())) for at, each in enumerate(shares)]
    found = Priors([table(rows)]).applied(table(rows)).to_pylist()
    divided = shares / shares.mean(0)
    np.testing.assert_allclose([x["probabilities"] for x in found], divided / divided.sum(1, keepdims=True), rtol=1e-9)
    assert [each["choice"] for each in found] == [rows[0]["choices"][at] for at in divided.argmax(1)]
    shuffled = table(random.Random(0).sample(rows, 300))
    assert Priors([shuffled[:7], shuffled[7:]]).applied(table(rows)).to_pylist() == found
    assert Priors([table(rows[:2])]).applied(table(rows)) == table(rows)


def test_the_tasks_own_way_stays_unless_another_is_clearly_better_or_much_cheaper():
    own = np.arange(100) < 70
    luckier, better = np.roll(np.arange(100) < 72, 20), np.arange(100) < 80
    assert tuning.best([own, luckier], [10, 10]) == 0 and tuning.best([own, luckier], [10, 4]) == 1
    assert tuning.best([own, luckier, better], [10, 4, 30]) == 2
    assert tuning.is_poor(own, better) and not tuning.is_poor(own, luckier)
    assert tuning.best([own, luckier], [10, 10], has_own=False) == 1
    assert tuning.is_poor(own[:72], better, is_dear=True) and not tuning.is_poor(own[:72], better)
