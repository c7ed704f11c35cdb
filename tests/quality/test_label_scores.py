"""Tests the scores of classes against scikit-learn, and those of JSON fields and of the options' order by hand."""

import json

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, cohen_kappa_score, precision_recall_fscore_support

from batchrun.quality import evaluation
from batchrun.quality.gold import GoldReader
from batchrun.quality.without_gold import UngradedMetrics
from tests.quality.rows import ANIMALS, evaluate, make_row, make_table


def by_class(metrics, labels):
    return [[metrics["classes"][label][name] for label in labels] for name in ("precision", "recall", "f1")]


@pytest.mark.parametrize("is_reviewed", [False, True])
def test_class_scores_and_kappa_equal_scikit_learns(is_reviewed):
    generator = np.random.default_rng(0)
    gold = generator.choice(3, 200, p=[0.6, 0.3, 0.1])
    probabilities = generator.dirichlet([1, 1, 1], 200) + 0.4 * np.eye(3)[gold]
    chances = generator.uniform(0.1, 0.9, 200)
    files = {}
    for row in range(200):
        draw = {"batchrun_id": row, "batchrun_probability": chances[row], "batchrun_pool": 300} if is_reviewed else {}
        files[str(row)] = [{"predicted_reviewed": ANIMALS[gold[row]], **draw}]
    rows = [make_row(row, None, (probabilities[row % 200] / 1.4).tolist()) for row in range(300)]
    metrics = evaluation.evaluate(GoldReader([], None, files).questions([make_table(rows)]))["decisions"]

    weights = 1 / chances if is_reviewed else None
    predicted = probabilities.argmax(1)
    *expected, _ = precision_recall_fscore_support(gold, predicted, sample_weight=weights)
    assert np.array(by_class(metrics, ANIMALS)) == pytest.approx(np.array(expected))
    assert [metrics["classes"][label]["gold_rows"] for label in ANIMALS] == np.bincount(gold).tolist()
    assert metrics["macro_f1"] == pytest.approx(expected[2].mean())
    assert metrics["accuracy"] == pytest.approx(accuracy_score(gold, predicted, sample_weight=weights))
    assert metrics["kappa"] == pytest.approx(cohen_kappa_score(gold, predicted, sample_weight=weights))


def test_each_label_of_a_multi_label_question_has_scikit_learns_scores():
    generator = np.random.default_rng(1)
    gold = generator.random((60, 3)) < 0.4
    probabilities = generator.random((60, 3))
    rows = [
        make_row(row, list(np.array(ANIMALS)[gold[row]]), probabilities[row].tolist(), type="multi_label")
        for row in range(60)
    ]
    *expected, _ = precision_recall_fscore_support(gold, probabilities > 0.5)
    assert np.array(by_class(evaluate(rows)["decisions"], ANIMALS)) == pytest.approx(np.array(expected))


def test_a_score_without_a_meaning_is_null():
    metrics = evaluate([make_row(0, "cat", [1, 0, 0]), make_row(1, "dog", [1, 0, 0])])["decisions"]
    assert metrics["classes"]["dog"] == {"precision": None, "recall": 0, "f1": 0, "gold_rows": 1}
    assert evaluate([make_row(0, "cat", [1, 0, 0])])["decisions"]["kappa"] is None


def test_each_json_field_has_its_own_accuracy_and_lists_are_sets():
    gold = {"name": "Ada", "tags": ["x", "y"], "home": {"city": "Oslo"}, "age": None}
    replies = [
        {"name": "ada", "tags": ["y", "x", "x"], "home": {"city": "Oslo"}, "why": "a field that gold lacks"},
        {"name": "Bo", "tags": ["x"], "home": {"city": "Oslo"}, "age": None},
        {"name": "Ada", "tags": ["x", "y", "z"], "age": 3},
    ]
    rows = [make_row(row, gold, text=json.dumps(reply)) for row, reply in enumerate(replies)]
    rows.append(make_row(3, gold, text='{"name": "Ada", "ta'))
    fields = evaluate(rows)["texts"]["fields"]
    accuracies = {name: field["accuracy"] for name, field in fields.items()}
    assert accuracies == {"name": 0.5, "tags": 0.25, "home.city": 0.5, "age": 0.5}


def test_an_answer_that_follows_the_order_is_counted():
    # Each list has the probabilities in the request's order. The second rotation shows the second option first.
    stays = [[0.2, 0.8], [0.3, 0.7]]
    takes_first = [[0.9, 0.1], [0.2, 0.8]]
    takes_last = [[0.1, 0.9], [0.8, 0.2]]
    rotations = [stays, takes_first, takes_first, takes_last]
    rows = [make_row(row, None, [0.5, 0.5], "ab", rotation_probabilities=own) for row, own in enumerate(rotations)]
    ungraded = UngradedMetrics()
    list(ungraded.count_while_iterating([make_table(rows)]))
    order = ungraded.metrics()["order"][""]
    assert (order["same_option"], order["same_position"], order["first_position"]) == (0.25, 0.75, 5 / 8)


def test_a_judge_of_pairs_is_shown_to_prefer_the_first():
    pairs = [(f"left {row}", f"right {row}") for row in range(4)]
    rows = [
        make_row(row, pair[row % 2], [0.4, 0.6] if row == 3 else [0.6, 0.4], pair) for row, pair in enumerate(pairs)
    ]
    assert evaluate(rows)["decisions"]["first_option"] == {"chosen": 0.75, "gold": 0.5}


def test_the_perplexity_of_a_corpus_weighs_each_token_the_same():
    texts = [{"loglikelihood": -2.0, "scored_tokens": 1}, {"loglikelihood": -6.0, "scored_tokens": 7}]
    rows = [make_row(row, "x", kind="perplexity", scored_bytes=8, **text) for row, text in enumerate(texts)]
    ungraded = UngradedMetrics()
    graded = GoldReader([], None).questions(ungraded.count_while_iterating([make_table(rows)]))
    metrics = ungraded.metrics()["likelihoods"][""]
    assert metrics["perplexity"] == pytest.approx(np.e)
    assert metrics["bits_per_byte"] == pytest.approx(0.5 / np.log(2))
    assert not graded[None].blocks
