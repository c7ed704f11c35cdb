"""Tests the batch prior correction against a direct NumPy implementation.

The prior is each option's mean probability over all rows. Dividing by it removes the model's bias towards an option.
"""

import random

import numpy as np
import pytest

from batchrun.quality.priors import Priors
from tests.quality.rows import ANIMALS, make_row, make_table

# These are 300 rows of three probabilities, strongly biased towards the first option.
PROBABILITIES = np.random.default_rng(0).dirichlet([9, 1, 0.1], 300)
DIVIDED_BY_MEAN = PROBABILITIES / PROBABILITIES.mean(axis=0)


@pytest.fixture(scope="module")
def rows():
    return [
        make_row(number, None, probabilities.tolist(), choice_index=int(probabilities.argmax()))
        for number, probabilities in enumerate(PROBABILITIES)
    ]


@pytest.fixture(scope="module")
def corrected(rows):
    table = make_table(rows)
    return Priors([table]).apply(table)


def test_the_prior_divides_by_the_mean(corrected):
    expected = DIVIDED_BY_MEAN / DIVIDED_BY_MEAN.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(corrected["probabilities"].to_pylist(), expected, rtol=1e-9)


def test_the_choice_follows_the_corrected_probabilities(corrected):
    assert corrected["choice"].to_pylist() == [ANIMALS[option] for option in DIVIDED_BY_MEAN.argmax(axis=1)]


def test_the_prior_is_bitwise_identical_for_any_order_of_rows(rows, corrected):
    shuffled = make_table(random.Random(0).sample(rows, len(rows)))
    priors = Priors([shuffled[:7], shuffled[7:]])
    assert priors.apply(make_table(rows)).to_pylist() == corrected.to_pylist()


def test_fewer_rows_than_options_give_no_prior(rows):
    table = make_table(rows)
    assert Priors([make_table(rows[:2])]).apply(table) == table
