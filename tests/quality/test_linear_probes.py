"""Tests linear probes, which predict a row's right ("gold") option from a hidden state by ridge regression."""

import numpy as np
import pytest

from batchrun.training import ridge

NUM_ROWS = 90
HIDDEN_SIZE = 120
GOLD = np.arange(NUM_ROWS) % 3
GROUPS = np.arange(NUM_ROWS)  # Cross-validation keeps a group's rows in one fold. Here each row is its own group.


def cases_of(states, gold=GOLD, groups=GROUPS, **options):
    return ridge.Cases(states, gold, num_options=gold.max() + 1, folds=ridge.folds_of(groups), **options)


@pytest.fixture(scope="module")
def states():
    """Return states of [rows, 3 layers, hidden]. Layer 0 is noise. Layers 1 and 2 are equal and encode the gold."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(NUM_ROWS, 3, HIDDEN_SIZE))
    states[:, 1] += rng.normal(size=(3, HIDDEN_SIZE))[GOLD]
    states[:, 2] = states[:, 1]
    return states


@pytest.fixture(scope="module")
def probe(states):
    return ridge.fit(cases_of(states))


def test_a_probe_uses_the_lowest_informative_layer(probe):
    assert probe.layer == 1


def test_a_probe_is_ridge_regression(probe, states):
    inputs = (states[:, 1] - states[:, 1].mean(axis=0)) / states[:, 1].std(axis=0)
    penalty = HIDDEN_SIZE * probe.strength * np.eye(HIDDEN_SIZE)
    weight = np.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ np.eye(3)[GOLD])
    expected = inputs @ weight + 1 / 3  # The intercept is the mean of the one-hot targets.
    logits = probe.logits(states)
    # The logits are the regression's scores times a constant. Each row's scores sum to 1, so this divides it out.
    unscaled = logits / logits.sum(axis=1, keepdims=True)
    assert unscaled == pytest.approx(expected, abs=1e-4)


def test_cross_validation_recovers_the_gold_options(states):
    assert (ridge.cross_validated(cases_of(states)).argmax(axis=1) == GOLD).all()


def test_cross_validation_gives_no_credit_for_remembering_a_document():
    # Each of 40 documents has five equal rows, and a random gold option.
    rng = np.random.default_rng(0)
    documents = np.arange(200) // 5
    states = rng.normal(size=(40, 1, 64))[documents]
    gold = rng.integers(4, size=40)[documents]
    by_document = ridge.cross_validated(cases_of(states, gold, documents)).argmax(axis=1)
    by_row = ridge.cross_validated(cases_of(states, gold, np.arange(200))).argmax(axis=1)
    assert (by_document == gold).mean() < 0.5
    assert (by_row == gold).mean() > 0.9


def test_balancing_lets_a_rare_class_be_given():
    rng = np.random.default_rng(0)
    gold = (np.arange(300) % 11 == 0).astype(int)
    states = rng.normal(size=(300, 1, 100)) + 0.25 * gold[:, None, None]

    def recall_of_rare_class(balances):
        predictions = ridge.cross_validated(cases_of(states, gold, np.arange(300), balances=balances)).argmax(axis=1)
        return predictions[gold == 1].mean()

    assert recall_of_rare_class(balances=True) > recall_of_rare_class(balances=False) + 0.2
