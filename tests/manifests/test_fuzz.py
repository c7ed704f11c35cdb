"""Mutated files give requests, error rows or a refusal, and the same when their records are read again."""

import json
import random

import numpy as np
import pytest

from batchrun.core.errors import Refusal
from batchrun.jobs.command_line import job_from
from batchrun.jobs.inputs import open_manifest
from batchrun.manifests.index import scan
from batchrun.manifests.table import OwnColumns
from tests.support.cases import quick

MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "content": "b"}]
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": {"enum": [1, "x"]}}}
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
TASK = "id: id\nwhere: id != 2\ndocument: '{{ question }}'\nquestions:\n  a: {question: b, choices: [x, no], gold: n}\n"
TASK += "  c:\n    prompt: \"{% for x in [1] %}{{ row['id'] }}{% endfor %}\"\n"
TASK += "    max_tokens: 3\n    json_schema: {type: string}\n"
FILES = {
    "a.jsonl": "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in RECORDS),
    "array.json": json.dumps(RECORDS[:3], indent=1),
    "object.json": json.dumps(
        {"columns": ["id", "prompt"], "data": [[1, "a"], [2, "b"]], "rows": RECORDS[:1]}, indent=1
    ),
    "frame.json": json.dumps({"id": {"0": 1, "1": 2}, "prompt": {"0": "a", "1": None}}),
    "a.csv": "\ufeff" + TABLE,
    "a.tsv": TABLE.replace(",", "\t"),
    "task.yaml": TASK,
}
PIECES = [*"{}[]\",:\n\r\t\\\0 -*&!|'", "{{", "}}", "null", "NaN", "1e999", "\\ud800", "9" * 30, "[[", "é", "\ufeff"]
VALUES = [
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


def with_bytes_changed(content, chance):
    for _ in range(chance.choice([1, 1, 2, 5])):
        start = chance.randrange(len(content) + 1)
        end, elsewhere = start + chance.choice([0, 0, 1, 1, 5, 40]), chance.randrange(len(content) + 1)
        new = [chance.choice(PIECES).encode(), chance.randbytes(1), b"", content[elsewhere : elsewhere + 20]]
        content = content[:start] + chance.choice(new) + content[end:]
    return content


def with_values_changed(value, chance):
    if chance.random() < 0.07:
        return chance.choice([*VALUES, *chance.choice(RECORDS).values()])
    if type(value) is dict:
        more = dict([chance.choice(list(chance.choice(RECORDS).items()))]) if chance.random() < 0.1 else {}
        return {
            name: with_values_changed(each, chance) for name, each in value.items() if chance.random() > 0.04
        } | more
    return [with_values_changed(each, chance) for each in value] if type(value) is list else value


def read_twice(**flags):
    manifest = open_manifest(job_from(flags), warn=lambda warning: None)
    index = scan(manifest)
    chosen = np.flatnonzero(index.entries["position"] % 2)
    assert [at for at, _ in index.requests(chosen)] == chosen.tolist()  # It raises if one has changed.
    assert sum(map(len, OwnColumns(manifest).tables())) == index.num_records


@pytest.mark.parametrize(("seed", "count"), quick(1, [(0, 400), *((seed, 5000) for seed in range(1, 5))]))
def test_a_mutated_file_gives_rows_or_a_refusal(tmp_path, seed, count):
    chance, refused, table = random.Random(seed), 0, tmp_path / "table.csv"
    table.write_text(TABLE)
    for _ in range(count):
        name = chance.choice([*FILES, "values.jsonl"])
        if name in FILES:
            content = with_bytes_changed(FILES[name].encode(), chance)
        else:
            content = "".join(json.dumps(with_values_changed(each, chance)) + "\n" for each in RECORDS).encode()
        (path := tmp_path / name).write_bytes(content)
        try:
            read_twice(**({"manifest": table, "task": path} if name == "task.yaml" else {"manifest": path}))
        except Refusal:
            refused += 1
        except Exception as error:
            pytest.fail(f"{error!r} from {name}: {content!r}")
    assert count / 20 < refused < 0.7 * count
