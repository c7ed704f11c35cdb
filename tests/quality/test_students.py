"""Tests the student and its bounds against brute force, scikit-learn, and simulated tables."""

from itertools import combinations

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from batchrun.quality.students import classifier
from batchrun.quality.students.bounds import fewest_in_population, tolerated_errors
from batchrun.quality.students.promises import Bound, Promise
from benchmarks.promises import PROMISES, simulate


@pytest.mark.parametrize(("max_errors", "delta"), [(2, 0.1), (3, 0.05), (4, 0.3), (5, 0.2), (1, 0.05)])
def test_the_tolerated_errors_are_the_most_that_keep_the_chance_of_failure(max_errors, delta):
    """Every row is an error, which is the worst case, and every possible sample is tried."""
    num_open, num_sampled = 16, 7

    def chance_of_failure(num_tolerated):
        failures = []
        for sample in combinations(range(num_open), num_sampled):
            threshold = sample[num_tolerated] if num_tolerated < num_sampled else num_open
            failures.append(len(set(range(threshold)) - set(sample)) > max_errors)
        return np.mean(failures)

    allowed = [count for count in range(num_sampled + 1) if chance_of_failure(count) <= delta]
    assert tolerated_errors(num_open, num_sampled, max_errors, delta) == max(allowed, default=None)


@pytest.mark.parametrize("true_count", range(0, 15, 2))
def test_the_lower_bound_on_a_count_is_seldom_above_it(true_count):
    num_rows, num_sampled, delta = 14, 6, 0.1
    bounds = [fewest_in_population(num_rows, num_sampled, found, delta) for found in range(num_sampled + 1)]
    found = [sum(row < true_count for row in sample) for sample in combinations(range(num_rows), num_sampled)]
    assert np.mean([bounds[count] > true_count for count in found]) <= delta
    assert bounds[-1] > num_sampled  # It says more than the sample itself does.


def test_a_bound_lapses_with_a_stricter_promise_or_a_smaller_table():
    bound = Bound(Promise("agreement", 0.9), threshold=0.3, max_errors=98, base=1000)
    assert bound.keeps(Promise("agreement", 0.9), num_removed=20)
    assert not bound.keeps(Promise("agreement", 0.9), num_removed=21)
    assert not bound.keeps(Promise("agreement", 0.91), num_removed=0)
    assert not bound.keeps(Promise("recall", 0.5, "a"), num_removed=0)


def test_the_student_is_kernel_ridge_regression(monkeypatch):
    monkeypatch.setattr(classifier, "_PENALTIES", (0.3,))
    random = np.random.default_rng(0)
    features, new_features = random.normal(size=(2, 60, 5))
    labels = features[:, :3].argmax(axis=1)
    student = classifier.fit_student(classifier.Examples.without_doubt(features, labels, num_options=3))
    scores = KernelRidge(0.3, kernel="rbf", gamma=student.gamma).fit(features, np.eye(3)[labels]).predict(new_features)
    logits = student.logits(new_features)
    assert logits == pytest.approx(scores * logits.std() / scores.std(), abs=1e-8)


@pytest.mark.parametrize("name", PROMISES)
def test_a_promise_fails_no_more_often_than_its_confidence_allows(name):
    """The confidence is low, so that few runs can show an excess. `benchmarks.promises` has 1,000 at the default."""
    are_broken, shares, _ = np.array([simulate(name, seed, confidence=0.7, num_rows=2000) for seed in range(20)]).T
    assert are_broken.mean() <= 0.3
    assert shares.mean() > 0.3
