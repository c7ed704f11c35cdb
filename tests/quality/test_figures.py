import json

import numpy as np
import pyarrow as pa
import pytest

from batchrun.core.errors import Refusal
from batchrun.core.requests import content_hash
from batchrun.io.schema import SCHEMA
from batchrun.quality import calibration, evaluation, metrics
from batchrun.quality.gold import Gold


def row(number, gold, probabilities=None, choices=("cat", "dog", "big_bird"), **columns):
    known = {"id": str(number), "status": "ok", "kind": "decision" if probabilities else "generation"}
    known |= {"choices": list(choices), "probabilities": probabilities, "metadata": json.dumps({"Label": gold})}
    return dict.fromkeys(SCHEMA.names) | known | {"request_hash": "", "fingerprint": ""} | columns


def table(rows):
    return pa.Table.from_pylist(list(rows), SCHEMA)


def graded(rows, read_as=None):
    """From several tables, so that no figure may depend on which rows come together."""
    whole = table(rows)
    return Gold([], read_as).questions([whole[:1], whole[1:3], whole[3:]])


def figures(rows, read_as=None):
    return evaluation.evaluate(graded(rows, read_as))


SHARES = [[0.95, 0.03, 0.02], [0.65, 0.3, 0.05], [0.05, 0.92, 0.03], [0.2, 0.62, 0.18], [0.1, 0.15, 0.75]]


@pytest.mark.parametrize(
    ("names", "read_as"),
    [(["cat", " Dog", "big bird"], "text"), ("ABC", "letter"), ([0, "1", 2.0], "index"), ([1, 2, 3], "number")],
)
def test_decisions_against_figures_worked_out_by_hand(names, read_as):
    rows = [row(n, names[gold], shares) for n, (gold, shares) in enumerate(zip([0, 1, 1, 1, 2], SHARES, strict=True))]
    found = figures([*rows, row(7, "fish", SHARES[0]), row(8, None, SHARES[0]), row(9, "cat", status="error")])
    assert (found["gold_read_as"], found["unmatched_examples"], found["error_rows"]) == (read_as, ["fish"], 1)
    found = found["decisions"]
    assert found["accuracy"] == 0.8 and found["interval"] == pytest.approx([0.3755, 0.9638], abs=1e-4)
    assert found["macro_f1"] == pytest.approx((2 / 3 + 4 / 5 + 1) / 3)
    assert found["confusion"] == {"big_bird": {"big_bird": 1}, "cat": {"cat": 1}, "dog": {"cat": 1, "dog": 2}}
    assert found["calibration_error"] == pytest.approx((abs(1.87 - 2) + abs(1.27 - 1) + abs(0.75 - 1)) / 5)


def test_zero_and_one_for_yes_and_no_are_never_guessed():
    rows = [row(0, 1, [0.9, 0.1], ["yes", "no"]), row(1, 0, [0.2, 0.8], ["yes", "no"])]
    with pytest.raises(Refusal, match="--gold-as"):
        figures(rows)
    assert [figures(rows, way)["decisions"]["accuracy"] for way in ("text", "index")] == [1, 0]
    assert figures([row(0, True, [0.9, 0.1], ["yes", "no"])])["decisions"]["accuracy"] == 1


def test_several_labels_and_texts():
    golds = [["cat", "dog"], "cat; dog", '["big_bird"]', []]
    found = figures([row(n, gold, [0.9, 0.8, 0.3], type="multi_label") for n, gold in enumerate(golds)])["decisions"]
    assert found["accuracy"] == 0.5 and found["macro_f1"] == pytest.approx((4 / 6 + 4 / 6 + 0) / 3)
    pairs = [("The Rent!", "rent"), ("big red river", ["no", "red sea"]), ("日本語", "日本"), ("", "a")]
    found = figures([row(n, gold, text=text) for n, (text, gold) in enumerate(pairs)])["texts"]
    assert found["exact_match"] == 0.25 and found["f1"] == pytest.approx((1 + 0.4 + 0.8 + 0) / 4)


def test_a_comparison_uses_the_exact_test():
    found = metrics.paired_difference(np.arange(20) != 9, np.arange(20) >= 9)
    assert (found["difference"], found["p_value"]) == (0.4, pytest.approx(22 / 1024))
    assert 0 < found["interval"][0] < 0.4 < found["interval"][1]


def too_sure(count, temperature, **columns):
    chance = np.random.default_rng(0)
    logits = 2 * chance.normal(size=(count, 3))
    truth, shown = (np.exp(each) / np.exp(each).sum(1, keepdims=True) for each in (logits, temperature * logits))
    return [row(n, int(chance.choice(3, p=truth[n])), shown[n].tolist(), **columns) for n in range(count)]


def test_calibration_recovers_each_questions_temperature_and_reaches_the_precision():
    rows = too_sure(4000, 3, question_id="a") + too_sure(2000, 0.5, question_id="b")
    rows += too_sure(15, 1, question_id="c") + too_sure(15, 1, question_id="d")
    first, second, pooled = calibration.calibrate(graded(rows), 0.9, 0.5, 0.95).fits
    assert (first.temperature, second.temperature) == pytest.approx((3, 0.5), rel=0.1)
    assert pooled.question_ids == ["c", "d"] and first.fitted_rows == first.held_out["rows"] == 2000
    assert first.held_out["error_after"] < 0.04 < 0.1 < first.held_out["error_before"]
    assert first.held_out["precision"] == pytest.approx(0.9, abs=0.03)
    kept = [
        x
        for x in calibration.Corrections(fits={"a": first}).applied(table(rows[:4000])).to_pylist()
        if not x["needs_review"]
    ]
    assert figures(kept)["decisions"]["accuracy"] == pytest.approx(0.9, abs=0.02)


def test_a_precision_out_of_reach_marks_every_row():
    rows = [row(n, n % 3, [0.9, 0.05, 0.05]) for n in range(60)]
    (fit,) = calibration.calibrate(graded(rows), 0.9, 0.5, 0.95).fits
    assert (
        fit.threshold is None
        and calibration.Corrections(fits={None: fit}).applied(table(rows))["needs_review"].to_pylist() == [True] * 60
    )
    with pytest.raises(Refusal, match="at least 20"):
        calibration.calibrate(graded(rows[:19]), 0.9, 0.5, 0.95)


@pytest.mark.parametrize(
    ("text", "gold", "is_right"),
    [
        *(("-5", "5", False), ("2.5", "25", False), ("C#", "C", False), ("18", 18.0, True), ("29", "$29.00", True)),
        *(("18", "3 * 6 #### 18", True), ("\u22125", "-5", True), ("cafe\u0301", "Café", True), ("1,000", 1000, True)),
        *(("Paris.", {"text": ["Paris"], "answer_start": [3]}, True), ("Lutetia", "['Paris', 'lutetia']", True)),
    ],
)
def test_exact_match_minds_a_numbers_value_and_not_its_spelling(text, gold, is_right):
    assert figures([row(1, gold, text=text)])["texts"]["exact_match"] == is_right


def test_a_questions_gold_column_is_chosen_once():
    cells = [{"pet": "cat", "label": "dog"}, {"pet": "", "label": "dog"}]
    rows = [row(n, None, SHARES[0], question_id="pet", metadata=json.dumps(each)) for n, each in enumerate(cells)]
    assert [figures(rows)["decisions"][name] for name in ("rows", "accuracy")] == [1, 1]


def test_a_temperature_that_is_worse_on_held_out_rows_is_not_stored():
    ids = sorted(map(str, range(40)), key=content_hash)  # The first half is held out.
    golds = ["cat"] * 19 + ["dog"] + ["cat", "dog", "big_bird", "dog"] * 5
    fitted = calibration.calibrate(graded(map(row, ids, golds, [SHARES[0]] * 40)), 0.9, 0.5, 0.95)
    assert fitted.fits[0].temperature == 1 and "is not stored" in "".join(calibration.calibration_lines(fitted))
