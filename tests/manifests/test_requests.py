"""Tests how the records of a manifest (a job's input file) are parsed into requests.

A record is one line of the file. It gives one request, or one for each of its questions. A request is a "decision" if
it has choices, and otherwise a "generation". Its `query` is what the model is asked, or an error if the record is
invalid. Its hash covers the query, and decides whether a stored answer is still up to date.
"""

import json

import pytest

from batchrun.core.errors import JobError, Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import Settings
from tests.support.command import write_jsonl
from tests.support.manifests import index_of, requests_of

GENERATION = {"document": "d", "question": "q"}
DECISION = GENERATION | {"choices": ["a", "b"]}
# Each of these settings is valid only together with the settings that it maps to.
PREREQUISITES = {"escalate_below": {"effort": "auto"}, "tap_norm": {"tap_layers": (0,)}}


@pytest.fixture
def read(tmp_path):
    """Return a function that parses records into requests. Its keyword arguments act as command-line flags."""

    def read(*records, **defaults):
        return requests_of(write_jsonl(tmp_path / "m.jsonl", records), defaults)

    return read


def test_every_shape_of_record_gives_its_query(read, tmp_path):
    (tmp_path / "d.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")  # It starts with a UTF-8 byte-order mark.
    messages = [{"role": "user", "content": "Hi"}]
    requests = read(
        {"id": 7, "prompt": "p", "max_tokens": 16, "stop": "x"},
        {"id": "m", "messages": messages},
        {"id": "t", "prompt_token_ids": [1, 2]},
        {"id": "c", "question": "q", "choices": ["a", "b"]},
        {"id": "f", "document": [{"text": "x"}, {"text": "y"}], "question": "q"},
        {"id": "d", "document_path": "d.txt", "questions": ["bare", {"id": "z", "question": "q", "choices": [1, 2]}]},
    )
    default = Settings()
    assert [(request.id, request.question_id, request.kind, request.query) for request in requests] == [
        ("7", None, "generation", Query(Settings(max_tokens=16, stop=("x",)), prompt="p")),
        ("m", None, "generation", Query(default, messages=messages)),
        ("t", None, "generation", Query(default, prompt_token_ids=[1, 2])),
        ("c", None, "decision", Query(default, question="q", choices=["a", "b"])),
        ("f", None, "generation", Query(default, document="xy", question="q")),
        ("d", "1", "generation", Query(default, document="one\ntwo", question="bare")),
        ("d", "z", "decision", Query(default, document="one\ntwo", question="q", choices=["1", "2"])),
    ]


def test_a_question_overrides_its_record_which_overrides_the_flag(read):
    questions = [{"id": 1, "question": "q", "max_tokens": 3, "seed": None}, {"id": 2, "question": "q"}]
    requests = read({"id": 1, "document": "d", "max_tokens": 2, "questions": questions}, max_tokens=1, seed=9)
    assert [request.query.settings for request in requests] == [
        Settings(max_tokens=3, seed=9),
        Settings(max_tokens=2, seed=9),
    ]


def test_missing_ids_are_positions(tmp_path):
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"prompt": "a"}, "", {"prompt": "b"}])
    warnings = []
    requests = requests_of(manifest, warn=warnings.append)
    assert [request.id for request in requests] == ["1", "2"]
    assert not warnings


def test_other_fields_pass_through_and_names_match_in_any_case(read):
    record = {
        "ID": "a",
        "Document": "d",
        "URL": "u",
        "tokens": 3,
        "Questions": [{"Id": 1, "QUESTION": "q", "gold": [1]}],
    }
    (request,) = read(record)
    assert request.id == "a"
    assert request.query == Query(Settings(), document="d", question="q")
    assert json.loads(request.metadata) == {"URL": "u", "tokens": 3, "gold": [1]}


@pytest.fixture
def hash_of(read):
    def hash_of(record, **defaults):
        (request,) = read({"id": 1} | record, **defaults)
        return request.request_hash

    return hash_of


def test_the_hash_ignores_the_id_and_the_metadata(hash_of):
    assert hash_of(GENERATION | {"id": 2, "label": 1}) == hash_of(GENERATION)


def test_the_hash_changes_with_the_models_input_and_settings(hash_of):
    edits = [
        {"document": "e"},
        {"question": "r"},
        {"seed": 1},
        {"system": ""},
        {"choices": ["a", "b"]},
        {"choices": ["b", "a"]},
    ]
    hashes = [hash_of(GENERATION), hash_of(GENERATION, max_tokens=5)]
    hashes += [hash_of(GENERATION | edit) for edit in edits]
    assert len(set(hashes)) == len(hashes)


def test_the_hash_of_a_decision_ignores_max_tokens(hash_of):
    decision = GENERATION | {"choices": ["b", "a"]}
    assert hash_of(decision, max_tokens=5) == hash_of(decision)


@pytest.mark.parametrize("name", Settings.__struct_fields__)
def test_a_default_hashes_alike_whether_or_not_it_is_spelt_out(read, name):
    # Copy the default through JSON, so that the code cannot recognise it by object identity.
    default = json.loads(json.dumps(OPTIONS[name].default))
    flags = PREREQUISITES.get(name, {})
    for record in (GENERATION, DECISION):
        (left_out,) = read(record, **flags)
        (as_flag,) = read(record, **flags, **{name: default})
        (as_field,) = read(record | {name: default}, **flags)
        assert isinstance(left_out.query, Query)
        assert as_flag.request_hash == left_out.request_hash
        assert as_field.request_hash == left_out.request_hash


@pytest.mark.parametrize(
    ("record", "code", "field"),
    [
        ({}, "missing_field", "prompt"),
        ({"document": "d"}, "missing_field", "question"),
        ({"prompt": 5}, "bad_field", "prompt"),
        ({"prompt": ""}, "bad_field", "prompt"),
        ({"prompt": "p", "choices": ["a", "b"]}, "bad_field", "prompt"),
        ({"prompt": "p", "Prompt": "q"}, "bad_field", "Prompt"),
        ({"prompt": "p", "max_tokens": 0}, "bad_field", "max_tokens"),
        ({"prompt": "p", "max_tokens": True}, "bad_field", "max_tokens"),
        ({"prompt": "p", "temperature": float("inf")}, "bad_field", "temperature"),
        ({"prompt": "p", "top_p": 1.5}, "bad_field", "top_p"),
        ({"prompt": "p", "stop": [""]}, "bad_field", "stop"),
        ({"prompt": "p", "min_p": 1.1}, "bad_field", "min_p"),
        ({"prompt": "p", "regex": "a{2,1}"}, "bad_field", "regex"),
        ({"question": "q", "choices": ["a"]}, "bad_field", "choices"),
        ({"question": "q", "choices": ["a"] * 27, "scoring": "letter"}, "bad_field", "choices"),
        ({"messages": [{"content": "x"}]}, "bad_field", "messages"),
        ({"prompt_token_ids": [-1]}, "bad_field", "prompt_token_ids"),
        ({"prompt_token_ids": [1], "system": "s"}, "bad_field", "system"),
        ({"document_path": "absent.txt", "question": "q"}, "unreadable_document", "document_path"),
        ({"document": "d", "questions": []}, "bad_questions", "questions"),
        ({"id": 1.5, "prompt": "p"}, "bad_id", "id"),
    ],
)
def test_a_bad_record_names_file_line_field_and_remedy(read, record, code, field):
    _, bad, after = read({"id": "before", "prompt": "p"}, {"id": "bad"} | record, {"id": "after", "prompt": "p"})
    assert bad.query.code == code
    assert bad.query.describe(bad.origin).startswith(f"m.jsonl, line 2, field '{field}': ")
    assert "; " in bad.query.problem  # The message has the form "problem; remedy".
    assert after.query.prompt == "p"


def test_a_bad_question_does_not_affect_the_others(read):
    good, bad, last = read({"id": 1, "document": "d", "questions": ["a", {"question": 5}, "c"]})
    assert good.query.question == "a"
    assert bad.origin == "m.jsonl, line 1, question 2"
    assert bad.query.code == "bad_field"
    assert last.query.question == "c"


def test_a_repeated_id_is_refused_and_both_lines_are_named(read):
    with pytest.raises(Refusal, match=r"'7' is in both m.jsonl, line 1 and m.jsonl, line 3"):
        read({"id": 7, "prompt": "a"}, {"id": 8, "prompt": "a"}, {"id": "7", "prompt": "b"})


def test_a_record_that_changes_after_the_scan_is_not_answered(tmp_path):
    path = tmp_path / "m.jsonl"
    path.write_text('{"id": 1, "prompt": "a"}\n')
    index = index_of(path)
    path.write_text('{"id": 1, "prompt": "b"}\n')
    with pytest.raises(JobError, match="changed during the run"):
        list(index.requests([0]))
