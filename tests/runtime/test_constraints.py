"""Constrained outputs of random models, checked by validators that share nothing with llguidance."""

import json
import re

import jsonschema
import pytest

import batchrun
from tests.support.models import save_model

SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {"type": "object", "properties": {"z": SHORT, "a": {"type": "boolean"}}, "required": ["z", "a"]}
    | {"additionalProperties": False},
    {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 120}, "minItems": 1, "maxItems": 4},
    {"enum": ["naïve", 'q"uote', None, 1.5]},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"anyOf": [{"const": None}, {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}]},
    {"$defs": {"n": {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 2}}, "$ref": "#/$defs/n"},
    {"type": "string", "format": "date"},
]
PATTERNS = [r"[0-9]{4}-[0-9]{2}", r"(yes|no)( [a-z]{1,3}){0,2}", r" über\.?", r"[A-C]+"]


@pytest.mark.parametrize("tokenizer", ["bytes", "pieces"])
def test_every_finished_output_validates(tokenizer, tmp_path):
    engine = batchrun.Engine(save_model(tmp_path, tokenizer=tokenizer), precision="fp32")
    rules = [{"json_schema": each} for each in SCHEMAS] + [{"regex": each} for each in PATTERNS]
    decodings = [{}, *({"temperature": 1.5, "seed": seed, "no_repeat_ngram": seed % 3} for seed in range(12))]
    requests = [{"prompt": "the", "max_tokens": 40} | rule | decoding for rule in rules for decoding in decodings]
    finished = 0
    for request, row in zip(requests, engine.run(requests), strict=True):
        assert row["status"] == "ok", row["error"]
        if row["finish_reason"] == "length":
            assert row["generated_tokens"] == 40
            continue
        finished += 1
        if "regex" in request:
            assert re.fullmatch(request["regex"], row["text"])
        else:
            jsonschema.validate(
                json.loads(row["text"]), request["json_schema"], format_checker=jsonschema.FormatChecker()
            )
            assert not re.search(r"\s", re.sub(r'"(\\.|[^"\\])*"', "", row["text"]))
            assert request["json_schema"] is not SCHEMAS[0] or row["text"].startswith('{"z":')
    assert finished > 0.75 * len(requests)


def test_bad_constraints_are_error_rows_and_a_cut_output_is_marked(tiny_model):
    rules = [
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}},
        {"json_schema": "{"},
        {"regex": "(a"},
        {"regex": "a", "json_schema": {}},
        {"regex": "a", "stop": "a"},
        {"json_schema": SCHEMAS[0], "max_tokens": 3},
        {"regex": "a", "max_tokens": 1},
    ]
    *bad, cut, whole = batchrun.Engine(tiny_model).run([{"prompt": "the"} | rule for rule in rules])
    assert [row["error_code"] for row in bad] == ["bad_field"] * 7
    assert (cut["finish_reason"], whole["finish_reason"], whole["text"]) == ("length", "stop", "a")
