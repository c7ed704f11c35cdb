"""Fuzzes the readers of manifests (a job's input files) and of task files.

A mutated file may give requests, give error rows, or be rejected as a whole with a `Refusal`. It must never raise any
other exception, and reading a record a second time must give the same requests.
"""

import json
import random

import numpy as np
import pytest

from batchrun.core.errors import Refusal
from batchrun.jobs.command_line import job_from
from batchrun.jobs.inputs import open_manifest
from batchrun.manifests.scanning import scan
from batchrun.manifests.table import OwnColumns
from tests.support.cases import slow_after

MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "content": "b"}]
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": {"enum": [1, "x"]}}}
# These records cover many of the input formats that a manifest accepts.
RECORDS = [
    {"id": 1, "prompt": "é a", "stop": ["x"], "logit_bias": {"4": 1}, "json_schema": None, "temperature": 0.5},
    {"id": 2, "document": [{"text": "d"}], "questions": ["a", {"question": "b", "choices": {"A": "x", "B": "y"}}]},
    {"id": 3, "messages": MESSAGES, "json_schema": SCHEMA, "drop_final_message": True},
    {"custom_id": "4", "url": "/v1/chat/completions", "body": {"messages": MESSAGES[:1], "n": 2, "logprobs": True}},
    {
        "id": 5,
        "primitive": "choice",
        "state": {"a": 1},
        "instructions": "i",
        "criteria": [{"id": "a", "description": "b"}] * 2,
    },
    {"id": 6, "question": "q", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "type": "ordered"},
    {"id": 7, "conversations": [{"from": "human", "value": "a"}], "prompt_token_ids": None, "regex": "a+"},
    {"id": 8, "instruction": "a", "input": "b", "output": "c"},
    {
        "custom_id": "9",
        "params": {"system": [{"type": "text", "text": "s"}], "max_tokens": 3, "messages": MESSAGES[:1]},
    },
    {"key": "10", "request": {"contents": [{"parts": [{"text": "a"}]}], "generationConfig": {"topK": 2}}},
]
TABLE = 'title\r\nid,question,choices,n\r\n1,"a ""é""\r\nb","[\'x\' \'y\']",\r\n\r\n2,日本,"[""x"", 1]",2\r3,c\n'
TASK = """\
id: id
where: id != 2
document: '{{ question }}'
questions:
  a: {question: b, choices: [x, no], gold: n}
  c:
    prompt: "{% for x in [1] %}{{ row['id'] }}{% endfor %}"
    max_tokens: 3
    json_schema: {type: string}
"""
# The files that mutations start from, by name.
FILES = {
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "array.json": json.dumps(RECORDS[:3], indent=1),
    "object.json": json.dumps(
        {"columns": ["id", "prompt"], "data": [[1, "a"], [2, "b"]], "rows": RECORDS[:1]}, indent=1
    ),
    "frame.json": json.dumps({"id": {"0": 1, "1": 2}, "prompt": {"0": "a", "1": None}}),
    "a.csv": "\ufeff" + TABLE,
    "a.tsv": TABLE.replace(",", "\t"),
    "task.yaml": TASK,
}
SPECIAL_CHARACTERS = "{}[]\",:\n\r\t\\\0 -*&!|'"
SYNTAX = [*SPECIAL_CHARACTERS, "{{", "}}", "null", "NaN", "1e999", "\\ud800", "9" * 30, "[[", "é", "\ufeff"]
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    2**70,
    float("inf"),
    "",
    " ",
    "a",
    "[",
    [],
    [None],
    [[]],
    ["a", "b"],
    {},
    {"text": 1},
    [{}],
    {"a": {}},
]


def with_bytes_changed(content, rng):
    """Replace a few short byte ranges, each with an item of SYNTAX, a random byte, nothing, or bytes from elsewhere."""
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 0, 1, 1, 5, 40])
        elsewhere = rng.randrange(len(content) + 1)
        replacements = [rng.choice(SYNTAX).encode(), rng.randbytes(1), b"", content[elsewhere : elsewhere + 20]]
        content = content[:start] + rng.choice(replacements) + content[end:]
    return content


def with_values_changed(value, rng):
    """Replace a few values at any depth, drop a few fields, and add a few from other records."""
    if rng.random() < 0.07:
        other_record = rng.choice(RECORDS)
        return rng.choice(ODD_VALUES + list(other_record.values()))
    if type(value) is list:
        return [with_values_changed(item, rng) for item in value]
    if type(value) is not dict:
        return value

    added = {}
    if rng.random() < 0.1:
        other_record = rng.choice(RECORDS)
        name = rng.choice(list(other_record))
        added[name] = other_record[name]
    kept = {name: with_values_changed(member, rng) for name, member in value.items() if rng.random() > 0.04}
    return kept | added


def mutated_file(rng):
    """Return a file's name and bytes: one of FILES with bytes changed, or valid JSON Lines with values changed."""
    name = rng.choice([*FILES, "values.jsonl"])
    if name in FILES:
        return name, with_bytes_changed(FILES[name].encode(), rng)
    lines = [json.dumps(with_values_changed(record, rng)) + "\n" for record in RECORDS]
    return name, "".join(lines).encode()


def read_twice(**flags):
    """Index the manifest, then re-read every second record, and then read the whole manifest as a table."""
    manifest = open_manifest(job_from(flags), warn=lambda warning: None)
    index = scan(manifest)
    # The index has one entry per request, whose "position" is the number of the record that it came from.
    entries_of_odd_records = np.flatnonzero(index.entries["position"] % 2)
    # `index.requests` raises if a request differs from the one that was indexed.
    read_again = [entry for entry, _ in index.requests(entries_of_odd_records)]
    assert read_again == entries_of_odd_records.tolist()
    num_rows = sum(len(table) for table in OwnColumns(manifest).tables())
    assert num_rows == index.num_records


# `slow_after(1, ...)` marks every case after the first as slow.
@pytest.mark.parametrize(("seed", "num_files"), slow_after(1, [(0, 400), (1, 5000), (2, 5000), (3, 5000), (4, 5000)]))
def test_a_mutated_file_gives_rows_or_a_refusal(tmp_path, seed, num_files):
    rng = random.Random(seed)
    table = tmp_path / "table.csv"
    table.write_text(TABLE)
    num_refused = 0
    for _ in range(num_files):
        name, content = mutated_file(rng)
        path = tmp_path / name
        path.write_bytes(content)
        try:
            if name == "task.yaml":
                read_twice(manifest=table, task=path)
            else:
                read_twice(manifest=path)
        except Refusal:
            num_refused += 1
        except Exception as error:
            pytest.fail(f"{error!r} from {name}: {content!r}")
    # Check the fuzzer itself: its mutations must break some files, but leave many readable.
    assert num_files / 20 < num_refused < 0.7 * num_files
