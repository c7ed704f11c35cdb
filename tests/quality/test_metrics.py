"""Tests the evaluation metrics against values that were worked out by hand.

A "decision" is a row that picks among options, here cat, dog and big_bird. Its "gold" value is the known right answer.
"""

import numpy as np
import pytest

from batchrun.quality import metrics
from tests.quality.rows import SURE_OF_CAT, evaluate, make_row

# Each row has the index of its gold option, and the model's probabilities. Only the second is predicted wrongly.
FIVE_DECISIONS = [
    (0, [0.95, 0.03, 0.02]),
    (1, [0.65, 0.3, 0.05]),
    (1, [0.05, 0.92, 0.03]),
    (1, [0.2, 0.62, 0.18]),
    (2, [0.1, 0.15, 0.75]),
]
# A "reading" is one way to interpret gold values. These are the gold values of the three options under each reading.
SPELLINGS = {"text": ["cat", " Dog", "big bird"], "letter": "ABC", "index": [0, "1", 2.0], "number": [1, 2, 3]}


@pytest.fixture(scope="module", params=list(SPELLINGS))
def reading(request):
    return request.param


@pytest.fixture(scope="module")
def result(reading):
    """Evaluate the five decisions and three rows that cannot be graded: unknown gold, no gold, and an error."""
    rows = []
    for number, (gold_option, probabilities) in enumerate(FIVE_DECISIONS):
        rows.append(make_row(number, SPELLINGS[reading][gold_option], probabilities))
    rows.append(make_row(7, "fish", SURE_OF_CAT))
    rows.append(make_row(8, None, SURE_OF_CAT))
    rows.append(make_row(9, "cat", status="error"))
    return evaluate(rows)


def test_the_reading_is_detected(result, reading):
    assert result["gold_read_as"] == reading


def test_rows_that_cannot_be_judged_are_reported(result):
    assert result["unmatched_examples"] == ["fish"]
    assert result["error_rows"] == 1


def test_accuracy_and_its_interval(result):
    assert result["decisions"]["accuracy"] == 0.8
    # This is Wilson's 95% interval for 4 out of 5.
    assert result["decisions"]["interval"] == pytest.approx([0.3755, 0.9638], abs=1e-4)


def test_macro_f1(result):
    assert result["decisions"]["macro_f1"] == pytest.approx((2 / 3 + 4 / 5 + 1) / 3)  # Cat, dog and big_bird.


def test_the_confusion_matrix(result):
    # The outer keys are gold options, and the inner keys are predictions.
    expected = {"big_bird": {"big_bird": 1}, "cat": {"cat": 1}, "dog": {"cat": 1, "dog": 2}}
    assert result["decisions"]["confusion"] == expected


def test_calibration_error(result):
    # The confidences fall into three bins: 0.95 and 0.92, 0.65 and 0.62, and 0.75. A bin's gap is the sum of its
    # confidences minus its number of correct rows.
    gaps = abs(1.87 - 2) + abs(1.27 - 1) + abs(0.75 - 1)
    assert result["decisions"]["calibration_error"] == pytest.approx(gaps / 5)


def test_metrics_of_multi_label_decisions():
    golds = [["cat", "dog"], "cat; dog", '["big_bird"]', []]
    # Every row predicts both cat and dog. So each of those has an F1 of 4/6, and big_bird has 0.
    rows = [make_row(number, gold, [0.9, 0.8, 0.3], type="multi_label") for number, gold in enumerate(golds)]
    decisions = evaluate(rows)["decisions"]
    assert decisions["accuracy"] == 0.5
    assert decisions["macro_f1"] == pytest.approx((4 / 6 + 4 / 6 + 0) / 3)


def test_metrics_of_texts():
    rows = [
        make_row(0, "rent", text="The Rent!"),
        make_row(1, ["no", "red sea"], text="big red river"),
        make_row(2, "日本", text="日本語"),
        make_row(3, "a", text=""),
    ]
    texts = evaluate(rows)["texts"]
    assert texts["exact_match"] == 0.25
    # F1 counts shared words against the best gold answer. In Japanese, each character counts as a word.
    assert texts["f1"] == pytest.approx((1 + 0.4 + 0.8 + 0) / 4)


def test_a_comparison_uses_the_exact_test():
    # Two runs disagree on ten rows: the first is the correct one in nine of them, and the second in one.
    first_is_correct = np.arange(20) != 9
    second_is_correct = np.arange(20) >= 9
    comparison = metrics.paired_difference(first_is_correct, second_is_correct)
    assert comparison["difference"] == 0.4
    # McNemar's exact test: 2 * (1 + 10) of the 2**10 ways to split ten rows are at least as uneven as 9 to 1.
    assert comparison["p_value"] == pytest.approx(22 / 1024)
    low, high = comparison["interval"]
    assert 0 < low < 0.4 < high
