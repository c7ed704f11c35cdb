"""Tests the extraction of short answers, their equality, the majority vote and pass@k, by hand."""

from itertools import combinations

import pytest

from batchrun.core.extraction import checked_rule
from batchrun.quality import evaluation
from batchrun.quality.answers import are_equal, extract, majority
from batchrun.quality.gold import GoldReader
from tests.quality.rows import evaluate, make_row, make_table


@pytest.mark.parametrize(
    ("text", "rule", "answer"),
    [
        ("The answer is 18.", "number", "18"),
        ("She pays $1,200.50 in all!", "number", "1200.50"),
        ("It fell to -7 degrees", "number", "-7"),
        ("It fell to \u22127 degrees", "number", "-7"),
        ("That is 20-2", "number", "2"),
        ("The sizes are 1,2,3", "number", "3"),
        ("So \\boxed{18}, as step 2 shows", "number", "18"),
        ("3 + 4 = 7\n#### 7", "number", "7"),
        ("It is $-\\frac{1}{2}$.", "number", "-1/2"),
        ("It is 10{,}000, or .5 of it", "number", ".5"),
        ("About 3e8 m/s", "number", "3e8"),
        ('{"answer": 4, "why": "2 and 2"}', "number", "4"),
        ("\\boxed{}\nIt is 2.", "number", "2"),
        ("I do not know.", "number", None),
        ("First \\boxed{1}, then \\boxed{\\frac{a}{b}}.", "boxed", "\\frac{a}{b}"),
        ("It is \\boxed{\\frac{1}{", "boxed", None),
        ("The answer is (A). No, the answer is (C).", r"answer is \((\w)\)", "C"),
        ("No idea", r"answer is \((\w)\)", None),
    ],
)
def test_the_answer_is_taken_out_of_a_text(text, rule, answer):
    assert extract(text, rule) == answer


@pytest.mark.parametrize(
    ("answer", "gold", "is_equal"),
    [
        ("18.00", "18", True),
        ("0.5", "\\frac{1}{2}", True),
        ("0.333333", "1/3", True),
        ("0.33", "1/3", False),
        ("0.0000001", "0.0000002", False),
        ("-18", "18", False),
        ("1+x", "x+1", True),
        ("x-1", "x+1", False),
        ("2\\sqrt{2}", "\\sqrt{8}", True),
        ("(1,2)", "(2,1)", False),
        ("\\text{Paris}", "Paris", True),
        ("east", "seat", False),
        ("__import__('os').abort()", "1+1", False),
    ],
)
def test_answers_are_equal_if_they_are_so_in_mathematics(answer, gold, is_equal):
    assert are_equal(answer, gold) == is_equal


def test_equal_answers_vote_together_and_the_earliest_wins_a_tie():
    assert majority(["3", "1/2", None, "0.50", None]) == ("1/2", 0.4)
    assert majority([None, "7", "8"]).answer == "7"
    assert majority([None, None]).answer is None


@pytest.mark.parametrize("rule", ["numbers", "(a)(b)", "(unclosed"])
def test_a_rule_that_is_neither_known_nor_a_pattern_with_one_group_is_refused(rule):
    with pytest.raises(ValueError, match="give number, boxed"):
        checked_rule(rule)


def test_numeric_gold_values_are_matched_by_the_last_number_by_default():
    texts = ["The answer is 18.", "\\boxed{18}", "18 less 1 is 17", "no idea"]
    golds = [18, "18", 18, "9 + 9 = <<9+9=18>>18\n#### 18"]
    rows = [make_row(row, gold, text=text) for row, (gold, text) in enumerate(zip(golds, texts, strict=True))]
    metrics = evaluate(rows)["texts"]
    assert (metrics["exact_match"], metrics["extract"], metrics["without_answer"]) == (0.5, "number", 1)
    assert "extract" not in evaluate([*rows, make_row(4, "Paris", text="Paris")])["texts"]


def test_a_pattern_finds_the_answer_in_the_gold_reply_too():
    reader = GoldReader([], None)
    reader.rule_of = lambda question_id: r"is (\w+)\."
    rows = [make_row(0, "So it is Oslo.", text="It is oslo."), make_row(1, "Rome", text="It is Rome. Or it is Bern.")]
    assert evaluation.evaluate(reader.questions([make_table(rows)]))["texts"]["exact_match"] == 0.5


def test_pass_at_k_is_the_share_of_the_subsets_that_hold_a_right_sample():
    replies = [["1", "2", "2", "7", "3"], ["7", "7", "1", "It is 7.0", "2"], ["1"] * 5]
    rows = []
    for row, texts in enumerate(replies):
        rows.append(make_row(row, 7, text=texts[0], samples=[{"text": text} for text in texts]))
    metrics = evaluate(rows)["texts"]
    assert metrics["exact_match"] == pytest.approx(1 / 3)
    assert list(metrics["pass_at"]) == ["1", "2", "4", "5"]
    for k, share in metrics["pass_at"].items():
        subsets = [subset for texts in replies for subset in combinations(texts, int(k))]
        assert share == pytest.approx(sum("7" in "".join(subset) for subset in subsets) / len(subsets))
