"""Tests how gold values (the known right answers) are matched to a question's options, and when they are refused.

A gold value may be an option's text, its letter, its index from 0 or its number from 1. Each of these interpretations
is called a "reading", and there is a "tie" if several fit equally well. A "decision" is a row that picks among options.

A "review" is an export of the least confident rows, which a person has labelled. It is not a random sample, so it
cannot support a calibration's "promise" that the rows above its threshold reach a given precision.
"""

import json

import pytest

from batchrun.core.errors import Refusal
from batchrun.quality import decisions, evaluation
from batchrun.quality.evaluation_lines import evaluation_lines
from batchrun.quality.gold import GoldReader
from batchrun.quality.pending_gold import refuse_unreadable
from tests.quality.rows import SURE_OF_CAT, calibrate, evaluate, grade, make_row, make_table

MATERIALS = ["Wood", "Tin", "Wool", "Clay"]
TRAVEL = ["Bicycle", "Train", "Car", "Bus, tram or metro"]


def decision_rows(gold_values, choices, **columns):
    """Return a decision for each gold value."""
    uniform = [1 / len(choices)] * len(choices)
    return [make_row(number, value, uniform, choices, **columns) for number, value in enumerate(gold_values)]


def labels_read(gold_values, choices, read_as=None, **columns):
    """Return the option that each gold value is matched to, or None if it is missing. Several are joined by "+"."""
    questions = grade(decision_rows(gold_values, choices, **columns), read_as)
    refuse_unreadable(questions)
    labels_by_id = {}
    for block in questions[None].decisions:  # The rows have no question id, and are graded in blocks of several rows.
        for index in range(len(block)):
            row = block.row(index)
            labels_by_id[row["id"]] = "+".join(decisions.labels(row, block.gold[index]))
    return [labels_by_id.get(str(number)) for number in range(len(gold_values))]


@pytest.mark.parametrize(
    ("values", "choices", "columns", "read_as", "expected"),
    [
        ([1, 2, 3], MATERIALS, {}, "number", ["Wood", "Tin", "Wool"]),
        (["1", "2.0"], MATERIALS, {}, "index", ["Tin", "Wool"]),
        ([1, 2, 3], ["3", "1", "2"], {}, "text", ["1", "2", "3"]),
        (["A", "B"], ["B", "O", "A"], {}, "letter", ["B", "O"]),
        ([1, 1], ["yes", "no"], {}, "text", ["yes", "yes"]),
        ([[1, 2], "3"], MATERIALS, {"type": "multi_label"}, "number", ["Wood+Tin", "Wool"]),
    ],
)
def test_a_tie_between_readings_is_refused_until_one_is_named(values, choices, columns, read_as, expected):
    with pytest.raises(Refusal, match=f"--gold-as.*{read_as}"):
        labels_read(values, choices, **columns)
    assert labels_read(values, choices, read_as, **columns) == expected


@pytest.mark.parametrize(
    ("values", "choices", "expected"),
    [
        ([2, 3, 4], ["1", "2", "3", "4", "5"], ["2", "3", "4"]),
        ([1, 2], ["0", "1", "2"], ["1", "2"]),
        ([1, 1], ["no", "yes"], ["yes", "yes"]),
        (["A", "B"], ["A", "B", "O"], ["A", "B"]),
        ([[1], "[0]", [3]], MATERIALS, ["Tin", "Wood", "Clay"]),
        ([["B"], "['D']"], MATERIALS, ["Tin", "Clay"]),
        (['{"choices": ["Tin"]}', "Clay", [{"taxonomy": [["Wool"]]}]], MATERIALS, ["Tin", "Clay", "Wool"]),
        ([{"Wood": 0, "Tin": 1, "Wool": 0, "Clay": 0}], MATERIALS, ["Tin"]),
        ([[0, 1, 0, 0], "[1 0 0 0]"], MATERIALS, ["Tin", "Wood"]),
        ([0, 1, -1, "N/A", []], ["bad", "good"], ["bad", "good", None, None, None]),
    ],
)
def test_one_option_in_the_forms_that_tools_write(values, choices, expected):
    assert labels_read(values, choices) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Bicycle, Bus, tram or metro", "Bicycle+Bus, tram or metro"),
        ("bus, tram or metro;Car;", "Car+Bus, tram or metro"),
        ("Train\nCar", "Train+Car"),
        ("{Train,Car}", "Train+Car"),
        ('{"choices": ["Train", "Car"]}', "Train+Car"),
        ({"Train": True, "Car": False}, "Train"),
        ([0, 1, 1, 0], "Train+Car"),
        ("AC", "Bicycle+Car"),
        ("0 2", "Bicycle+Car"),
        ("None", ""),
        ("[]", ""),
    ],
)
def test_several_options_in_the_forms_that_tools_write(value, expected):
    assert labels_read([value], TRAVEL, type="multi_label") == [expected]


@pytest.mark.parametrize(
    ("values", "choices", "columns"),
    [
        (["Tin", "Tinn"], MATERIALS, {}),
        (["Tin", ["Tin", "Clay"]], MATERIALS, {}),
        ([-1, 0, 1], ["bad", "fair", "good"], {}),
        ([0, 0, 1, 4], MATERIALS, {}),
        (["Salt", "Salt, Pepper"], ["Salt", "Pepper", "Salt, Pepper"], {"type": "multi_label"}),
    ],
)
def test_values_that_cannot_be_read_are_refused(values, choices, columns):
    with pytest.raises(Refusal, match=r"name no option.*--skip-unmatched"):
        labels_read(values, choices, **columns)


def test_zero_and_one_for_yes_and_no_are_never_guessed():
    rows = [make_row(0, 1, [0.9, 0.1], ["yes", "no"]), make_row(1, 0, [0.2, 0.8], ["yes", "no"])]
    with pytest.raises(Refusal, match="--gold-as"):
        evaluate(rows)
    assert evaluate(rows, read_as="text")["decisions"]["accuracy"] == 1
    assert evaluate(rows, read_as="index")["decisions"]["accuracy"] == 0


def test_true_means_yes():
    rows = [make_row(0, True, [0.9, 0.1], ["yes", "no"])]
    assert evaluate(rows)["decisions"]["accuracy"] == 1


def test_a_row_that_is_excluded_from_the_metrics_still_breaks_a_tie():
    # "_seen" excludes the row from the metrics. But with four options, its label 4 shows that the labels count from 1.
    few_shot_example = make_row(9, None, [0.25] * 4, MATERIALS, metadata=json.dumps({"label": 4, "_seen": True}))
    result = evaluate([*decision_rows([1, 2], MATERIALS), few_shot_example])
    assert result["gold_read_as"] == "number"
    assert result["decisions"]["rows"] == 2


def test_another_question_with_the_same_gold_column_breaks_a_tie():
    rows = decision_rows([1, 4], MATERIALS, question_id="a") + decision_rows([2], MATERIALS, question_id="b")
    assert grade(rows)["b"].read_as == "number"


def test_other_questions_that_disagree_do_not_break_a_tie():
    # Question a must count from 1 and question c from 0, so question b stays ambiguous.
    rows = decision_rows([1, 4], MATERIALS, question_id="a")
    rows += decision_rows([2], MATERIALS, question_id="b")
    rows += decision_rows([0], MATERIALS, question_id="c")
    with pytest.raises(Refusal, match="question 'b'"):
        grade(rows)


def test_an_explicit_reading_is_ignored_for_a_question_that_it_does_not_fit():
    rows = decision_rows([1, 2], MATERIALS, question_id="a") + decision_rows(["Tin"], MATERIALS, question_id="b")
    questions = grade(rows, read_as="number")
    assert [question.read_as for question in questions.values()] == ["number", "text"]


def test_a_label_column_is_not_gold_for_a_question_whose_options_it_does_not_name():
    rows = decision_rows(["Tin", "b"], choices=["Tin", "b"], question_id="a")
    rows += decision_rows(["Tin", "b"], choices=TRAVEL, question_id="b")
    assert list(grade(rows)) == ["a"]


def test_a_questions_gold_column_is_chosen_once():
    # The column named after the question wins. The second row leaves it empty, and must not fall back on "label".
    rows = [
        make_row(0, None, SURE_OF_CAT, question_id="pet", metadata=json.dumps({"pet": "cat", "label": "dog"})),
        make_row(1, None, SURE_OF_CAT, question_id="pet", metadata=json.dumps({"pet": "", "label": "dog"})),
    ]
    metrics = evaluate(rows)["decisions"]
    assert metrics["rows"] == 1
    assert metrics["accuracy"] == 1


@pytest.mark.parametrize(
    ("metadata", "has_value"), [({"_gold": None, "label": 1}, False), ({"_gold": "cat"}, True), ({"label": 1}, True)]
)
def test_an_empty_gold_value_from_the_task_overrides_other_columns(metadata, has_value):
    # "_gold" holds the value that the task file names as gold. Only rows with no gold value are offered for review.
    row = make_row(1, None, metadata=json.dumps(metadata))
    assert GoldReader([], None).has_value(row) == has_value


def graded_with_file(num_sampled, num_in_file, num_unlabelled=1, id_column="batchrun_id"):
    """Grade three groups of rows.

    `num_sampled` rows have their gold value in the job's input, and the model gets them wrong. `num_in_file` rows have
    it in a separate gold file, and the model gets them right. `num_unlabelled` rows have none. The gold file counts as
    a review if its `id_column` is "batchrun_id".
    """
    gold_values = ["dog"] * num_sampled + [None] * (num_in_file + num_unlabelled)
    rows = [make_row(number, value, [0.9, 0.05, 0.05]) for number, value in enumerate(gold_values)]
    ids_in_file = map(str, range(num_sampled, num_sampled + num_in_file))
    rows_in_file = {request_id: [{id_column: request_id, "predicted_reviewed": "cat"}] for request_id in ids_in_file}
    return GoldReader([], None, rows_in_file).questions([make_table(rows)])


def test_rows_from_a_review_alone_cannot_be_calibrated():
    with pytest.raises(Refusal, match=r"200 from a review do not count.*random sample"):
        calibrate(graded_with_file(num_sampled=0, num_in_file=200), precision=0.8)


def test_rows_from_a_review_never_support_the_promise():
    calibration = calibrate(graded_with_file(num_sampled=20, num_in_file=400), precision=0.8)
    assert calibration.reviewed_rows == 400
    assert calibration.fits[0].held_out["rows"] == 10  # This is half of the 20 sampled rows.
    assert calibration.fits[0].threshold is None


def test_an_ordinary_gold_file_supports_the_promise():
    questions = graded_with_file(num_sampled=0, num_in_file=200, id_column="id")
    assert calibrate(questions, precision=0.8).fits[0].threshold is not None


def test_a_review_of_every_row_supports_the_promise():
    questions = graded_with_file(num_sampled=0, num_in_file=200, num_unlabelled=0)
    assert calibrate(questions, precision=0.8).fits[0].threshold is not None


def test_rows_from_a_review_are_reported_separately():
    result = evaluation.evaluate(graded_with_file(num_sampled=3, num_in_file=5))
    printed = "\n".join(evaluation_lines(result))
    assert "3 decisions: accuracy 0.0%" in printed
    assert "5 decisions from a review: 100.0%" in printed


def test_a_comparison_leaves_out_the_rows_from_a_review():
    questions = graded_with_file(num_sampled=3, num_in_file=5)
    assert evaluation.compare(questions, questions)["rows"] == 3
