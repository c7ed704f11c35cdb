"""Tests prediction-powered estimates, and the weights of a review's rows, by simulation and against ppi-python."""

import json

import numpy as np
import pytest

from batchrun.core.errors import Refusal
from batchrun.quality import evaluation, sampling
from batchrun.quality.estimates import ModelAnswers, estimate
from batchrun.quality.gold import GoldReader
from batchrun.quality.prediction_powered import Moments, prediction_powered
from benchmarks.estimates import biased_labeller, coverage
from tests.quality.rows import calibrate, make_row, make_table

YES_NO = ("yes", "no")


@pytest.mark.parametrize("design", ["uniform", "review"])
def test_intervals_cover_the_truth_95_times_in_100(design):
    result = coverage(rate=0.3, num_gold=200, design=design, num_rows=4000)
    assert 0.93 <= result.coverage <= 0.97
    assert result.relative_width < 0.85
    assert result.coverage_of_labels < 0.1  # The labeller's own rate is biased.


def test_the_interval_agrees_with_ppi_python():
    truth, model = biased_labeller(np.random.default_rng(0), rate=0.3, num_rows=5000)
    all_rows = Moments(len(model), model.mean(), model.var())
    ours = prediction_powered(truth[:500], model[:500], np.ones(500), all_rows)
    # ppi-python 0.2.3 gave these for ppi_mean_ci(truth[:500], model[:500], model[500:], alpha=0.05).
    assert [ours.low, ours.high] == pytest.approx([0.254173, 0.310607], abs=0.002)


def test_rows_are_drawn_with_exactly_their_stated_probabilities():
    doubts = np.array([0, 0, 0, 0.01, 0.01, 0.1, 0.2, 0.9])
    probabilities = sampling.draw_probabilities(doubts, count=4)
    assert probabilities.sum() == pytest.approx(4)
    assert probabilities[-1] == 1
    assert probabilities.min() >= 0.5 * 4 / 8
    generator = np.random.default_rng(0)
    draws = np.array([sampling.draw(probabilities, generator) for _ in range(4000)])
    assert np.bincount(draws.ravel()) / 4000 == pytest.approx(probabilities, abs=0.025)


class Table:
    """A table that a biased labeller has answered, some of whose rows get gold values."""

    def __init__(self, seed, num_rows):
        self.generator = np.random.default_rng(seed)
        self.truth, self.model = biased_labeller(self.generator, rate=0.3, num_rows=num_rows)
        self.is_correct = (self.model > 0.5) == self.truth
        self.files = {}
        rows = [make_row(row, None, [chance, 1 - chance], YES_NO) for row, chance in enumerate(self.model)]
        self.table = make_table(rows)

    def label(self, rows, **columns):
        for place, row in enumerate(rows):
            cells = {name: values[place] for name, values in columns.items()}
            self.files[str(row)] = [{"predicted_reviewed": YES_NO[1 - int(self.truth[row])], **cells}]

    def review(self, count, num_reached=None):
        pool = np.array([row for row in range(len(self.truth)) if str(row) not in self.files])
        probabilities = sampling.draw_probabilities(np.minimum(self.model, 1 - self.model)[pool], count)
        drawn = sampling.draw(probabilities, self.generator)[:num_reached]
        columns = {"batchrun_probability": probabilities[drawn], "batchrun_pool": [len(pool)] * len(drawn)}
        self.label(pool[drawn], batchrun_id=drawn, **columns)

    def graded(self, answers=None):
        tables = answers.count_while_iterating([self.table]) if answers else [self.table]
        return GoldReader([], None, self.files).questions(tables)

    def estimates(self):
        answers = ModelAnswers()
        return estimate(answers, self.graded(answers))["questions"][""]


def test_weights_remove_the_bias_of_several_rounds_on_a_small_table():
    table = Table(0, num_rows=300)
    errors = []
    unweighted_errors = []
    for _ in range(400):
        table.files = {}
        table.label(table.generator.choice(300, 20, replace=False))
        table.review(90)
        table.review(90, num_reached=50)
        errors.append(evaluation.evaluate(table.graded())["decisions"]["accuracy"] - table.is_correct.mean())
        unweighted_errors.append(table.is_correct[list(map(int, table.files))].mean() - table.is_correct.mean())
    assert abs(np.mean(errors)) < 0.003
    assert np.mean(unweighted_errors) < -0.02


def test_a_threshold_from_a_review_keeps_its_promise():
    table = Table(1, num_rows=3000)
    confidences = np.maximum(table.model, 1 - table.model)
    precisions = []
    for _ in range(60):
        table.files = {}
        table.review(600)
        (fit,) = calibrate(table.graded(), precision=0.85).fits
        if fit.threshold is not None:
            odds = (confidences / (1 - confidences)) ** (1 / fit.temperature)
            precisions.append(table.is_correct[odds / (1 + odds) >= fit.threshold].mean())
    assert len(precisions) > 40
    assert np.mean(np.array(precisions) < 0.85) <= 0.05


def test_gold_rows_that_are_no_random_sample_are_refused_until_a_review_is_given():
    table = Table(2, num_rows=3000)
    balanced = [*np.flatnonzero(table.truth)[:300], *np.flatnonzero(table.truth == 0)[:100]]
    table.label(balanced)
    with pytest.raises(Refusal, match="no random sample"):
        table.estimates()
    table.review(200)
    estimates = table.estimates()
    low, high = estimates["shares"]["yes"]["interval"]
    assert estimates["is_by_review_alone"]
    assert low < table.truth.mean() < high


def test_random_gold_rows_are_seldom_taken_for_others():
    table = Table(4, num_rows=400)
    num_refused = 0
    for trial in range(200):
        table.files = {}
        if trial % 2:
            table.review(30)
        else:
            table.label(table.generator.choice(400, 30, replace=False))
        try:
            table.estimates()
        except Refusal:
            num_refused += 1
    assert num_refused <= 1


def test_a_few_gold_rows_of_one_class_are_refused():
    table = Table(5, num_rows=200)
    table.label(np.flatnonzero(table.truth)[:20])
    with pytest.raises(Refusal, match="no random sample"):
        table.estimates()


def test_a_review_of_part_of_the_table_does_not_stand_for_it():
    table = Table(3, num_rows=400)
    table.label(range(50), batchrun_id=range(50), batchrun_probability=[0.25] * 50, batchrun_pool=[200] * 50)
    assert evaluation.evaluate(table.graded())["without_reviewed"]["decisions"] is None
    with pytest.raises(Refusal, match="only part of today's table"):
        table.estimates()


def test_an_ordered_question_has_a_mean_and_a_multi_label_one_a_share_for_each_label():
    rows = []
    for row in range(400):
        stars = (1, 2, 5, 5)[row % 4]
        gold = {"stars": str(stars), "tags": ["a"] if stars == 5 else ["a", "b"]} if row < 40 else {}
        common = {"metadata": json.dumps(gold)}
        too_high = {1: [0.1, 0.8, 0.1], 2: [0.1, 0.3, 0.6], 5: [0, 0.1, 0.9]}[stars]
        rows.append(make_row(row, None, too_high, ("1", "2", "5"), question_id="stars", type="ordered", **common))
        rows.append(make_row(row, None, [0.9, 0.2], ("a", "b"), question_id="tags", type="multi_label", **common))
    answers = ModelAnswers()
    graded = GoldReader([], None).questions(answers.count_while_iterating([make_table(rows)]))
    estimates = estimate(answers, graded)["questions"]
    assert estimates["stars"]["mean"]["estimate"] == pytest.approx(3.25)
    assert estimates["stars"]["mean"]["model_only"] == pytest.approx(4.25)
    assert [share["estimate"] for share in estimates["tags"]["shares"].values()] == pytest.approx([1, 0.5])
    assert estimates["tags"]["shares"]["a"]["interval"][0] < 0.95  # Forty rows cannot show that it is always so.
