"""Tests that a `Task` survives a round trip through JSON, and that its templates report whether they vary by row.

A task holds the templates that turn a table's rows into requests. Its "stored form" is the JSON copy that is kept in
the output folder, so that later commands need no task file.
"""

import json

import pytest

from batchrun.core.requests import canonical_json
from batchrun.jobs.command_line import job_from
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.resume.completion import _task_as_hashed
from batchrun.tasks.file import checked_task
from batchrun.tasks.task import Task
from batchrun.tasks.templates import ColumnReference, Template
from tests.support.command import write_jsonl
from tests.support.manifests import read

# This is a task as a user would write it, with a relative path, a hyphenated key and a question given as a bare string.
WRITTEN = {
    "document": "{{ text }}",
    "unused": [],
    "max-tokens": 3,
    "questions": {
        "topic": {
            "question": "Which?",
            "choices": ["a", "b"],
            "examples": {"from": "gold.csv", "n": 2},
            "rotations": 2,
        },
        "why": "Why?",
    },
}


@pytest.fixture
def manifest(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"id": 1, "text": "It is late.", "options": ["a", "b"]}])


def test_the_stored_form_has_only_the_keys_that_were_given(tmp_path):
    topic = WRITTEN["questions"]["topic"] | {"examples": {"from": str(tmp_path / "gold.csv"), "n": 2}}
    assert checked_task(WRITTEN, "task", tmp_path).to_dict() == {
        "document": "{{ text }}",
        "unused": [],
        "folder": str(tmp_path),
        "max_tokens": 3,
        "questions": {"topic": topic, "why": {"question": "Why?"}},
    }


def test_the_stored_form_gives_the_same_task_again(tmp_path):
    task = checked_task(WRITTEN, "task", tmp_path)
    stored = json.loads(json.dumps(task.to_dict()))
    assert Task.from_dict(stored) == task
    assert checked_task(stored, "task", tmp_path / "elsewhere") == task


def test_the_questions_flag_is_hashed_as_stored_outputs_have_it(manifest, tmp_path):
    """Existing outputs store a hash that includes these exact bytes for --questions, so they must not change."""
    questions = write_jsonl(tmp_path / "questions.jsonl", [{"question": "Why?"}])
    job = job_from({"manifest": manifest, "questions": questions, "document_field": "text"})
    expected = b'[{"id_field":null,"document_field":"text","questions":[{"question":"Why?"}]}]'
    assert canonical_json(_task_as_hashed(job)) == expected


def test_the_questions_flag_takes_no_templates(manifest, tmp_path):
    questions = write_jsonl(tmp_path / "questions.jsonl", [{"question": "What is {{ 6 * 7 }}?"}])
    (request,), _ = read(manifest, questions=questions, document_field="text")
    assert request.query.question == "What is {{ 6 * 7 }}?"


@pytest.mark.parametrize(
    ("keys", "is_constant"),
    [
        ({"question": "Why?"}, True),
        ({"question": "Which?", "choices": ["a", "b"], "gold": "id"}, True),
        ({"question": "Why {{ id }}?"}, False),
        ({"question": "Why?", "system": "Row {{ id }}"}, False),
        ({"question": "Which?", "choices_from": "options"}, False),
    ],
)
def test_a_question_tells_whether_it_is_the_same_for_every_row(manifest, tmp_path, keys, is_constant):
    task = tmp_path / "task.json"
    task.write_text(json.dumps({"document": "{{ text }}", "questions": {"q": keys}}))
    job = job_from({"manifest": manifest, "task": task})
    (question,) = open_manifest(job).parser.task.questions
    assert question.is_constant == is_constant


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("plain", ["plain"]),
        ("{{ a }}: {{ row['b c'] }}\n", [ColumnReference("a"), ": ", ColumnReference("b c"), "\n"]),
        ("{{ a | upper }}", None),
        ("{{ post.body }}", None),
        ("{{ row }}", None),
        ("{% if a %}b{% endif %}", None),
    ],
)
def test_a_template_tells_whether_it_is_only_texts_and_columns(source, parts):
    assert Template("document", source, "the task").plain_parts() == parts
