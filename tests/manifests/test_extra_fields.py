"""Tests that every field meant for the model reaches it, or else the run is refused with advice on how to fix it.

Datasets call their fields by many names, like "passage" for our "document". A "gold" column holds the right answer,
which the model must not see. A "query" is a parsed prompt with its settings, and a "task" is a YAML file that builds
queries from a table's rows. `earlier_rules` reads a manifest as release 0.3 did, so that an "earlier output" (one
created by that release or an older one) can still be resumed.
"""

import io
import json
import re
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet
import pytest

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from tests.support.command import run_command, write_jsonl
from tests.support.manifests import read, requests_of

FILES = Path(__file__).parents[1] / "fixtures" / "users-files"
TEXT = "The ferry leaves at seven."
QUESTION = {"question": "When?"}
HI = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture
def query_of(tmp_path):
    """Return a function that parses one record into its query. The record may refer to the image a.png."""
    PIL.Image.new("RGB", (2, 2)).save(tmp_path / "a.png")

    def query_of(record, **reading_options):
        (request,) = requests_of(write_jsonl(tmp_path / "m.jsonl", [record]), **reading_options)
        assert isinstance(request.query, Query), request.query
        return request.query

    return query_of


def user_turn(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("record", "canonical_record"),
    [
        (QUESTION | {"passage": TEXT}, QUESTION | {"document": TEXT}),
        ({"Article": TEXT, "questions": ["When?"]}, {"document": TEXT, "questions": ["When?"]}),
        (QUESTION | {"A": "x", "B": "y", "C": None}, QUESTION | {"choices": ["x", "y"]}),
        (QUESTION | {"option2": 8, "option1": 7}, QUESTION | {"choices": ["7", "8"]}),
        (QUESTION | {"options": ["x", "y"]}, QUESTION | {"choices": ["x", "y"]}),
        ({"questions": [QUESTION | {"options": ["x", "y"]}]}, {"questions": [QUESTION | {"choices": ["x", "y"]}]}),
        (QUESTION | {"image": "a.png", "context": TEXT}, QUESTION | {"document": [{"image": "a.png"}, {"text": TEXT}]}),
        ({"prompt": "p", "images": ["a.png"]}, user_turn({"image": "a.png"}, {"text": "p"})),
        (
            user_turn({"text": "p"}, {"type": "image"}) | {"images": ["a.png"]},
            user_turn({"text": "p"}, {"image": "a.png"}),
        ),
        (
            {"conversations": [{"from": "human", "value": "p<image>"}], "image": "a.png"},
            user_turn({"text": "p"}, {"image": "a.png"}),
        ),
        ({"messages": [HI], "tools": TOOLS}, {"messages": [HI], "chat_template_kwargs": {"tools": TOOLS}}),
        ({"prompt": "p", "max_new_tokens": "9", "topP": 0.5}, {"prompt": "p", "max_tokens": 9, "top_p": 0.5}),
        ({"prompt": "p", "system_prompt": "Be brief."}, {"prompt": "p", "system": "Be brief."}),
        ({"prompt": "p", "do_sample": False, "temperature": 0.7}, {"prompt": "p"}),
        (
            {"prompt": "p", "response_format": {"type": "json_object"}},
            {"prompt": "p", "json_schema": {"type": "object"}},
        ),
        ({"instruction": "Hi", "history": [["Hi", "Hello"]]}, {"messages": [HI, REPLY, HI]}),
    ],
)
def test_an_unambiguous_field_is_translated_to_its_canonical_form(query_of, record, canonical_record):
    assert query_of(record) == query_of(canonical_record)


@pytest.mark.parametrize(
    ("record", "metadata"),
    [
        ({"question": f"{TEXT} When?"}, {"passage": TEXT}),
        (QUESTION, {"article": "A-17", "paragraph": 3, "explanation": TEXT}),
        ({"question": "When?\nA. x\nB. y"}, {"A": "x", "B": "y", "options": ["x", "y"]}),
        ({"question": "What is 3 + 4?"}, {"a": 3, "b": 4}),
        ({"prompt": "p"}, {"image": "ubuntu:22.04", "tools": ["hammer"], "response_format": "essay"}),
        ({"prompt": "p"}, {"speed": 3, "temp": 21, "temperature_c": 1, "prompt_tokens": 5, "score": 1}),
        ({"prompt": r"Put \frac{x}{y} in \boxed{answer}, or say {answer}"}, {"x": 1, "y": 2, "answer": 3}),
        ({"prompt": 'Fix print(f"{name}")'}, {"name": "greeting"}),
    ],
)
def test_metadata_that_resembles_a_prompt_field_does_not_change_the_query(query_of, record, metadata):
    assert query_of(record | metadata) == query_of(record)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (QUESTION | {"passage": TEXT, "story": "It was late."}, "would not see 'passage' or 'story'"),
        (QUESTION | {"text": TEXT}, "give --document-field text"),
        (QUESTION | {"context": [["Title", [TEXT]]]}, "would not see 'context'"),
        (QUESTION | {"sol1": "x", "sol2": "y"}, 'choices_from: "[sol1, sol2]"'),
        ({"prompt": "p", "A": "x", "B": "y"}, "would not see the options"),
        ({"messages": [HI, REPLY, HI], "images": ["a.png"]}, "not clear where they go"),
        ({"question": "Translate {word}", "word": "Haus"}, "{word} would reach the model as it stands"),
        ({"prompt": "p", "max_token": 3}, "call it 'max_tokens'"),
        ({"prompt": "p", "temprature": 0.5}, "call it 'temperature'"),
        (QUESTION | {"choises": ["x", "y"]}, "call it 'choices'"),
        ({"prompt": "p", "max_tokens": 3, "max_new_tokens": 4}, "disagree"),
        ({"prompt": "p", "sampling_params": {"temperature": 1}}, "would have no effect"),
        ({"questions": [QUESTION | {"choices": ["x", "y"], "reason": 64}]}, "'reason' would have no effect here"),
        ({"messages": [HI, REPLY]}, "--drop-final-message to answer in its place"),
    ],
)
def test_an_ambiguous_field_is_refused_except_under_the_earlier_rules(query_of, record, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        query_of(record)
    query_of(record, earlier_rules=True)  # This must not raise.


def test_an_earlier_output_is_read_without_the_passage(query_of):
    assert query_of(QUESTION | {"passage": TEXT}, earlier_rules=True).document is None


def test_a_reply_can_follow_the_assistant_if_the_record_says_so(query_of):
    assert query_of({"messages": [HI, REPLY], "continue_final_message": False}).messages == [HI, REPLY]


def test_option_columns_of_a_csv_file_become_the_choices():
    (request,), warnings = read(FILES / "option-columns.csv")
    assert request.query.choices == ["Neon", "Iron", "Argon", "Sulfur"]
    assert warnings == []


def test_the_bytes_of_an_image_reach_the_model_and_not_the_metadata(tmp_path):
    picture = io.BytesIO()
    PIL.Image.new("RGB", (2, 2)).save(picture, "PNG")
    table = pa.Table.from_pylist([QUESTION | {"image": {"bytes": picture.getvalue(), "path": None}}])
    pyarrow.parquet.write_table(table, tmp_path / "m.parquet")
    (request,), _ = read(tmp_path / "m.parquet")
    assert len(request.query.images) == 1
    assert request.metadata == "{}"


def test_a_column_in_single_braces_is_refused_with_advice_to_use_a_template(tmp_path):
    questions = write_jsonl(tmp_path / "q.jsonl", [{"id": 1, "question": "Does {left} imply it?"}])
    with pytest.raises(Refusal, match=re.escape("write {{ left }} for the column's value")):
        read(FILES / "pair-columns.csv", questions=questions, document_field="right")


def test_two_document_fields_are_refused_with_advice_to_use_a_template(tmp_path):
    questions = write_jsonl(tmp_path / "q.jsonl", [{"id": 1, "question": "Does {left} imply it?"}])
    flags = ["--questions", questions, "--document-field", "left", "--document-field", "right"]
    log = run_command("check", "--manifest", FILES / "pair-columns.csv", *flags, status=2).stderr
    assert 'document: "{{ left }} {{ right }}"' in log


ROW = {"text": "A text.", "label": "x", "post": {"body": "b", "tag": "x"}, "a": 1, "b": 2}
EXAM = QUESTION | {"passage": TEXT, "A": "x", "B": "y"}


@pytest.fixture
def query_of_task(tmp_path):
    """Return a function that applies a task, given as YAML text, to one row and returns the first query."""

    def query_of_task(task, row=ROW):
        (tmp_path / "task.yaml").write_text(task)
        requests, _ = read(write_jsonl(tmp_path / "m.jsonl", [row]), task=tmp_path / "task.yaml")
        return requests[0].query

    return query_of_task


@pytest.mark.parametrize(
    ("template", "gold"),
    [
        ("{{ text }} {{ LABEL|upper }}", "label"),
        ("{{ row|tojson }}", "label|trim"),
        ("{{ post }}", "post.tag"),
        ("{{ row.get('label')|replace('_', ' ') }}", "label"),
        ("{{ row['label'] }}", "label == 'x'"),
        ("{% if label == 'x' %}Surely.{% endif %}", "label"),
        ("{{ label }}", "label.split('#')[-1].strip()"),
    ],
)
def test_a_template_that_shows_the_gold_value_is_refused(query_of_task, template, gold):
    for task in ({"document": template, "question": "q"}, {"prompt": template}):
        with pytest.raises(Refusal, match="shows the model the gold column"):
            query_of_task(json.dumps(task | {"gold": gold}))


@pytest.mark.parametrize(
    "task",
    [
        {"prompt": "{{ post.body }}", "gold": "post.tag"},
        {"prompt": "{{ a }} + {{ b }}?", "gold": "a + b"},
        {"prompt": "{{ text|replace(label, '_') }}", "gold": "label"},
        {"prompt": "{{ text }}", "choices_from": "[label, a]", "gold": "label"},
        {"questions": {"a": {"prompt": "{{ text }}", "gold": "label"}, "b": {"prompt": "Why {{ label }}?"}}},
        {"prompt": "{{ a }} or {{ b }}?", "choices_from": "[a, b]", "gold": "b"},
        {"prompt": "Reply as {{ '{label}' }}"},
    ],
)
def test_other_uses_of_the_gold_column_are_allowed(query_of_task, task):
    assert isinstance(query_of_task(json.dumps(task)), Query)


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("prompt: Translate {text}", ROW, "write {{ text }} for the column's value"),
        ("question: Is it kind?", ROW, 'add `document: "{{ text }}"`'),
        ("question: '{{ question }}'", EXAM, "`unused: [passage]`"),
        ("question: '{{ question }}'\ndocument: '{{ passage }}'", EXAM, 'add `choices_from: "[A, B]"`'),
        ("messages: messages", {"messages": [HI], "tools": TOOLS}, "add `tools: tools`"),
        ("question: '{{ question }}'", QUESTION | {"images": ["a.png"]}, "add `images: images`"),
        ("question: q\ndocument_path: text\nimages: label", ROW, "would not see 'images'"),
        ("prompt: Is issue #12 fixed?", ROW, "the text ends at '#'"),
        ("questions:\n  prompt: Say it.\n  max_tokens: 5", ROW, "'max_tokens: 5' would be asked as a question"),
    ],
)
def test_a_task_that_drops_something_is_refused(query_of_task, task, row, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        query_of_task(task, row)


@pytest.mark.parametrize(("row", "gold"), [({"answer": "x"}, None), ({"answer": "x", "label": "y"}, "y")])
def test_a_column_in_the_prompt_is_not_assumed_to_be_gold_even_if_named_answer(tmp_path, row, gold):
    (tmp_path / "task.yaml").write_text("prompt: Is {{ answer }} right?")
    (request,), _ = read(write_jsonl(tmp_path / "m.jsonl", [row]), task=tmp_path / "task.yaml")
    assert json.loads(request.metadata)["_gold"] == gold


def test_a_task_may_leave_columns_out_on_purpose(query_of_task):
    query = query_of_task("question: '{{ question }}'\nunused: [passage, A, B]", EXAM)
    assert query.question == "When?"
    assert query.document is None
    assert query.choices is None


def test_choices_in_yaml_are_read_as_text(query_of_task):
    query = query_of_task("{document: '{{ text }}', question: Tone?, choices: [no, on, 1.10, null]}  # A comment?")
    assert query.question == "Tone?"
    assert query.choices == ["no", "on", "1.10", "null"]


def test_settings_in_yaml_are_converted_to_the_intended_types(query_of_task):
    task = (
        "prompt: p  # Why?\n"
        "chat_template_kwargs: {enable_thinking: no}\n"
        "json_schema: {type: [string, null]}\n"
        "max_tokens: '12'\n"
        "temperature: '0.5'"
    )
    settings = query_of_task(task).settings
    assert settings.max_tokens == 12
    assert settings.temperature == 0.5
    assert settings.chat_template_kwargs == {"enable_thinking": False}
    assert json.loads(settings.json_schema) == {"type": ["string", "null"]}


@pytest.mark.parametrize("name", ["image_url", "img", "Picture", "photo_path", "file_name"])
def test_an_image_is_found_under_its_other_names(query_of, name):
    assert len(query_of(QUESTION | {name: "a.png"}).images) == 1


def test_a_file_name_is_the_image_of_a_record_with_several_questions(query_of):
    record = {"file_name": "a.png", "questions": [{"id": "q", "question": "What is shown?"}]}
    assert len(query_of(record).images) == 1


def test_file_name_is_not_read_as_an_image_if_the_record_has_a_document(query_of):
    assert query_of(QUESTION | {"document": TEXT, "file_name": "a.png"}).images == ()


def test_the_functions_field_is_converted_to_tools(query_of):
    function = {"name": "weather", "parameters": {"type": "object"}}
    query = query_of({"messages": [HI], "functions": [function]})
    assert query.settings.chat_template_kwargs == {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(("prompt", "article"), [("Summarise the article.", TEXT), ("Summarise.", TEXT * 10)])
def test_a_prompt_without_its_passage_is_refused(query_of, prompt, article):
    with pytest.raises(Refusal, match="would not see 'article'"):
        query_of({"prompt": prompt, "article": article})
    whole_prompt = f"{prompt}\n{article[:50]}"
    assert query_of({"prompt": whole_prompt, "article": article}).prompt == whole_prompt


@pytest.mark.parametrize(
    "record",
    [
        QUESTION | {"document_path": "https://ann:hunter2@example.com/a.txt"},
        QUESTION | {"document": [{"image": "https://example.com/a.png?signature=hunter2"}]},
    ],
)
def test_an_error_row_keeps_no_secret_of_a_url(tmp_path, record):
    (request,) = requests_of(write_jsonl(tmp_path / "m.jsonl", [record]))
    assert "example.com" in request.query.problem
    assert "hunter2" not in request.query.problem
