"""The metrics of an evaluation, against values that were worked out by hand."""

import numpy as np
import pytest

from batchrun.quality import metrics
from tests.quality.rows import SURE_OF_CAT, evaluate, make_row

# The gold option and the probabilities of five rows. Only the second is predicted wrongly.
FIVE_DECISIONS = [
    (0, [0.95, 0.03, 0.02]),
    (1, [0.65, 0.3, 0.05]),
    (1, [0.05, 0.92, 0.03]),
    (1, [0.2, 0.62, 0.18]),
    (2, [0.1, 0.15, 0.75]),
]
# How each reading spells the three options.
SPELLINGS = {"text": ["cat", " Dog", "big bird"], "letter": "ABC", "index": [0, "1", 2.0], "number": [1, 2, 3]}


@pytest.fixture(scope="module", params=list(SPELLINGS))
def reading(request):
    return request.param


@pytest.fixture(scope="module")
def result(reading):
    """The evaluation of the five decisions, beside three rows that cannot be judged."""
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
    assert result["decisions"]["interval"] == pytest.approx([0.3755, 0.9638], abs=1e-4)


def test_macro_f1(result):
    assert result["decisions"]["macro_f1"] == pytest.approx((2 / 3 + 4 / 5 + 1) / 3)


def test_the_confusion_matrix(result):
    expected = {"big_bird": {"big_bird": 1}, "cat": {"cat": 1}, "dog": {"cat": 1, "dog": 2}}
    assert result["decisions"]["confusion"] == expected


def test_calibration_error(result):
    # In each of three bins: the sum of the confidences, less the number of correct rows.
    gaps = abs(1.87 - 2) + abs(1.27 - 1) + abs(0.75 - 1)
    assert result["decisions"]["calibration_error"] == pytest.approx(gaps / 5)


def test_metrics_of_multi_label_decisions():
    golds = [["cat", "dog"], "cat; dog", '["big_bird"]', []]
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
    assert texts["f1"] == pytest.approx((1 + 0.4 + 0.8 + 0) / 4)


def test_a_comparison_uses_the_exact_test():
    # Only the first output is correct in nine rows, and only the second in one.
    first_is_correct = np.arange(20) != 9
    second_is_correct = np.arange(20) >= 9
    comparison = metrics.paired_difference(first_is_correct, second_is_correct)
    assert comparison["difference"] == 0.4
    assert comparison["p_value"] == pytest.approx(22 / 1024)
    low, high = comparison["interval"]
    assert 0 < low < 0.4 < high
