"""How gold values are read, and when they are refused."""

import json

import pytest

from batchrun.core.errors import Refusal
from batchrun.quality import beliefs, calibration, evaluation
from batchrun.quality.gold import Gold
from batchrun.quality.unread import refuse_unreadable
from tests.quality.test_figures import figures, graded, row, table

FOUR = ["Wood", "Tin", "Wool", "Clay"]
TRAVEL = ["Bicycle", "Train", "Car", "Bus, tram or metro"]


def decisions(values, choices, **columns):
    shares = [1 / len(choices)] * len(choices)
    return [row(number, value, shares, choices, **columns) for number, value in enumerate(values)]


def labels_read(values, choices, read_as=None, **columns):
    questions = graded(decisions(values, choices, **columns), read_as)
    refuse_unreadable(questions)
    by_id = {}
    for block in questions[None].decisions:
        for at in range(len(block)):
            by_id[block.row(at)["id"]] = "+".join(beliefs.labels(block.row(at), block.gold[at]))
    return [by_id.get(str(number)) for number in range(len(values))]


@pytest.mark.parametrize(
    ("values", "choices", "columns", "read_as", "expected"),
    [
        ([1, 2, 3], FOUR, {}, "number", ["Wood", "Tin", "Wool"]),
        (["1", "2.0"], FOUR, {}, "index", ["Tin", "Wool"]),
        ([1, 2, 3], ["3", "1", "2"], {}, "text", ["1", "2", "3"]),
        (["A", "B"], ["B", "O", "A"], {}, "letter", ["B", "O"]),
        ([1, 1], ["yes", "no"], {}, "text", ["yes", "yes"]),
        ([[1, 2], "3"], FOUR, {"type": "multi_label"}, "number", ["Wood+Tin", "Wool"]),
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
        ([[1], "[0]", [3]], FOUR, ["Tin", "Wood", "Clay"]),
        ([["B"], "['D']"], FOUR, ["Tin", "Clay"]),
        (['{"choices": ["Tin"]}', "Clay", [{"taxonomy": [["Wool"]]}]], FOUR, ["Tin", "Clay", "Wool"]),
        ([{"Wood": 0, "Tin": 1, "Wool": 0, "Clay": 0}], FOUR, ["Tin"]),
        ([[0, 1, 0, 0], "[1 0 0 0]"], FOUR, ["Tin", "Wood"]),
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
        (["Tin", "Tinn"], FOUR, {}),
        (["Tin", ["Tin", "Clay"]], FOUR, {}),
        ([-1, 0, 1], ["bad", "fair", "good"], {}),
        ([0, 0, 1, 4], FOUR, {}),
        (["Salt", "Salt, Pepper"], ["Salt", "Pepper", "Salt, Pepper"], {"type": "multi_label"}),
    ],
)
def test_values_that_cannot_be_read_are_refused(values, choices, columns):
    with pytest.raises(Refusal, match=r"name no option.*--skip-unmatched"):
        labels_read(values, choices, **columns)


def test_unjudged_rows_and_other_questions_of_the_same_column_settle_a_tie():
    seen = row(9, None, [0.25] * 4, FOUR, metadata=json.dumps({"label": 4, "_seen": True}))
    found = figures([*decisions([1, 2], FOUR), seen])
    assert (found["gold_read_as"], found["decisions"]["rows"]) == ("number", 2)
    rows = decisions([1, 4], FOUR, question_id="a") + decisions([2], FOUR, question_id="b")
    assert graded(rows)["b"].read_as == "number"
    with pytest.raises(Refusal, match="question 'b'"):
        graded(rows + decisions([0], FOUR, question_id="c"))


def test_a_named_reading_leaves_alone_the_questions_that_it_cannot_read():
    rows = decisions([1, 2], FOUR, question_id="a") + decisions(["Tin"], FOUR, question_id="b")
    assert [question.read_as for question in graded(rows, "number").values()] == ["number", "text"]


def test_one_label_column_is_not_the_gold_of_a_tables_other_questions():
    rows = decisions(["Tin", "b"], ["Tin", "b"], question_id="a") + decisions(["Tin", "b"], TRAVEL, question_id="b")
    assert list(graded(rows)) == ["a"]


@pytest.mark.parametrize(
    ("text", "gold", "is_right"),
    [
        ('{"age":31.0,\n"name":"Ada"}', {"name": "Ada", "age": 31}, True),
        ('{"age": 31, "name": "Ada"}', '{"name": "Ada", "age": 31}', True),
        ('```json\n{"name": "Ada"}\n```', "{'name': 'Ada', 'age': None}", True),
        ('Here it is: {"name": "Ada"}.', {"name": "Ada"}, True),
        ('{"lang": "en", "text": "Hi"}', {"text": "Hi", "lang": "en"}, True),
        ('{"text": "Hi"}', {"text": "Hi", "lang": "en"}, False),
        ('{"age": 31}', {"age": "31"}, True),
        ('{"zip": 7}', {"zip": "007"}, False),
        ('{"ok": 1}', {"ok": True}, False),
        ('{"from": "b", "to": "a"}', {"from": "a", "to": "b"}, False),
        ('{"mail": "ab@c.org"}', {"mail": "a.b@c.org"}, False),
        ('{"name": "Ada", "age": 3}', {"name": "Ada"}, False),
        ('{"name": "Ada"', {"name": "Ada"}, False),
        ('["x", "y"]', ["x", "y"], True),
        ('["x"]', ["x", "y"], False),
        ('[{"b": 2, "a": 1}]', [{"a": 1, "b": 2}], True),
        ("[]", [], True),
        ('{"answer": "Paris"}', {"text": ["Paris"], "answer_start": [3]}, True),
        ("Yes.", True, True),
        ("Unanswerable.", '{"text": [], "answer_start": []}', True),
        ("There is no answer in the text.", [], True),
        ("NOT_FOUND", [], True),
        ("1840", [], False),
        ("No", [], False),
        ("unanswerable", ["1840"], False),
        ("$x^{2} + 1$", "x^2+1", True),
        ("So it is \\boxed{\\dfrac{1}{2}}.", "1/2", True),
        ("\\left( 3, \\pi \\right)", "(3,\\pi)", True),
        ("width=3 and height=4", "width = 3 and height = 4", True),
        ("a+b", "+b", False),
        ("-xyz", "xyz", False),
        ("f'(x)", "f(x)", False),
        ("2\u00b3", "23", False),
        ("3-4", "34", False),
        ("(1,200)", "(1200)", False),
        ("A, B", "B", False),
        ("] )", ") ]", False),
        ("?", "!", False),
        ("B", "(B)", True),
        ("**5**", "5", True),
        ("No!", "no", True),
        ("it's", "its", True),
        ("U.S.", "US", True),
        ("F-16", "F16", True),
        ("-$1,000.50", -1000.5, True),
        ("The Disney+", "Disney+", True),
    ],
)
def test_a_text_is_judged_by_what_it_means(text, gold, is_right):
    assert figures([row(1, gold, text=text)])["texts"]["exact_match"] == is_right


def test_an_objects_f1_is_over_its_values():
    found = figures([row(1, {"a": 1, "b": [2, 3]}, text='{"b": [2, 4], "c": 1, "a": 1}')])["texts"]
    assert found["f1"] == pytest.approx(2 * 2 / (3 + 4))


def test_a_row_with_an_empty_task_gold_can_be_reviewed_whatever_its_other_columns():
    cells = [{"_gold": None, "label": 1}, {"_gold": "cat"}, {"label": 1}]
    rows = [row(1, None, metadata=json.dumps(metadata)) for metadata in cells]
    assert list(map(Gold([], None).has_value, rows)) == [False, True, True]


def with_review(num_sampled, num_reviewed, num_unlabelled=1, id_column="batchrun_id"):
    """The model is wrong on the sample, and right on the rows of the file."""
    values = ["dog"] * num_sampled + [None] * (num_reviewed + num_unlabelled)
    rows = [row(number, value, [0.9, 0.05, 0.05]) for number, value in enumerate(values)]
    reviewed = map(str, range(num_sampled, num_sampled + num_reviewed))
    files = {request_id: [{id_column: request_id, "predicted_reviewed": "cat"}] for request_id in reviewed}
    return Gold([], None, files).questions([table(rows)])


def test_rows_from_a_review_never_support_the_promise():
    with pytest.raises(Refusal, match=r"200 from a review do not count.*random sample"):
        calibration.calibrate(with_review(0, 200), 0.8, 0.5, 0.95)
    mixed = calibration.calibrate(with_review(20, 400), 0.8, 0.5, 0.95)
    assert (mixed.reviewed_rows, mixed.fits[0].held_out["rows"], mixed.fits[0].threshold) == (400, 10, None)
    for questions in (with_review(0, 200, id_column="id"), with_review(0, 200, num_unlabelled=0)):
        assert calibration.calibrate(questions, 0.8, 0.5, 0.95).fits[0].threshold is not None


def test_rows_from_a_review_are_judged_apart():
    questions = with_review(3, 5)
    printed = "\n".join(evaluation.evaluation_lines(evaluation.evaluate(questions)))
    assert "3 decisions: accuracy 0.0%" in printed
    assert "5 decisions from a review: 100.0%" in printed
    assert evaluation.compare(questions, questions)["rows"] == 3
