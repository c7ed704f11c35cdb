"""Tests the task file that `batchrun init` guesses for a table: it must read every row and not leak the answers.

A task file holds the templates that turn rows into requests. A row's "gold" value is its known right answer, which must
not appear in the prompt.
"""

import json

import pytest

from batchrun.jobs.command_line import job_from
from batchrun.jobs.init import guessed_task
from tests.support.manifests import read

TEXTS = ["It came late, and wet.", '"Great" value for the money', "Would buy again, I think", "Not as shown here"]


@pytest.fixture
def requests_for(tmp_path):
    def requests_for(name, lines):
        """Write the lines to a file, guess a task for it, and return the requests that the task produces."""
        table = tmp_path / name
        table.write_text("".join(f"{line}\n" for line in lines))
        (tmp_path / "task.yaml").write_text(guessed_task(job_from({"manifest": table})))
        requests, _ = read(table, task=tmp_path / "task.yaml")
        return requests

    return requests_for


def golds(requests):
    return [json.loads(request.metadata).get("_gold") for request in requests]


@pytest.mark.parametrize(
    "texts", [TEXTS, TEXTS[::2], ["apple", "pear"], ["[deleted]", *TEXTS], ["Why is it late?", "Where is it now?"]]
)
def test_a_text_file_has_one_text_on_each_line(requests_for, texts):
    assert [request.query.document for request in requests_for("texts.txt", texts)] == texts


@pytest.mark.parametrize("name", ["table.tsv", "table.txt"])
@pytest.mark.parametrize(
    "labels", [["bad", "good", "good", "bad"], ["0", "1", "1", "0"], ["odd", "fine", "fine", "fine"]]
)
@pytest.mark.parametrize("header", [[], ["stars\tremark"]])
def test_the_first_line_is_kept_unless_it_is_a_header(requests_for, name, labels, header):
    lines = [f"{label}\t{text}" for label, text in zip(labels, TEXTS, strict=True)]
    requests = requests_for(name, header + lines)
    assert [request.query.document for request in requests] == TEXTS
    assert golds(requests) == labels
    assert requests[0].query.choices == sorted(set(labels))


@pytest.mark.parametrize("column", ["team", "category", "correct_answer", "label_text"])
def test_a_label_of_several_words_is_the_gold_and_not_in_the_document(requests_for, column):
    labels = ["late or lost parcel", "praise for the product", "praise for the product", "late or lost parcel"]
    rows = [json.dumps({"text": text, column: label}) for text, label in zip(TEXTS, labels, strict=True)]
    requests = requests_for("table.jsonl", rows)
    assert [request.query.document for request in requests] == TEXTS
    assert golds(requests) == labels


def test_a_worked_solution_is_not_shown(requests_for):
    row = {"question": "How many?", "passage": "Two cats", "solution": "One and one make two.", "rationale": TEXTS[0]}
    (request,) = requests_for("table.jsonl", [json.dumps(row)])
    assert request.query.document == "Two cats"
    assert golds([request]) == [row["solution"]]


def test_the_classes_come_from_the_whole_of_a_sorted_table(requests_for):
    rows = [f"text number {number},class {number // 40}" for number in range(1200)]
    requests = requests_for("table.csv", ["text,label", *rows])
    assert len(requests[0].query.choices) == 30  # The 1,200 rows have 40 rows in each class.


def test_a_table_of_chats_is_asked_without_the_replies(requests_for):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    request, _ = requests_for("table.jsonl", [json.dumps({"messages": chat})] * 2)
    assert request.query.messages == chat[:1]
    assert golds([request]) == ["Hello"]


def test_the_questions_of_a_form_are_its_header(requests_for):
    """A survey export has whole sentences as column names, and its first line must not be mistaken for data."""
    rows = [f"3/4/2025 9:0{number}:00,It came on day {number} at last." for number in range(3)]
    assert len(requests_for("form.csv", ["Timestamp,Tell us how the delivery went.", *rows])) == 3


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("__index_level_0__", ["1", "2", "2", "3"]),
        ("Note", ["call him back", "call him back", "ask for more", "a b c"]),
    ],
)
def test_an_index_or_notes_are_not_taken_for_gold(requests_for, name, cells):
    lines = [f"{text}\t{cell}" for text, cell in zip(TEXTS, cells, strict=True)]
    assert golds(requests_for("table.tsv", [f"text\t{name}", *lines])) == [None] * 4
