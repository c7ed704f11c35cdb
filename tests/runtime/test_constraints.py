"""Constrained outputs of random models, checked by validators that share nothing with llguidance."""

import json
import re

import jsonschema
import pytest

import batchrun
from batchrun.core.settings.table import Settings
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.constraints import Constraints
from batchrun.runtime.sampling.generation import Generation
from tests.support.command import run_command
from tests.support.engines import renderer_of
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
        if row["status"] != "ok":
            assert "cut at max_tokens (40)" in row["error"]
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


def test_bad_constraints_are_error_rows_and_so_is_a_cut_output(tiny_model):
    rules = [
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"type": "string", "pattern": "(a"}},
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
    assert (cut["error_code"], whole["finish_reason"], whole["text"]) == ("constraint_failed", "stop", "a")


@pytest.mark.parametrize(
    ("schema", "text", "is_valid"),
    [
        ({"type": "string", "format": "date"}, '"2023-02-29"', False),
        ({"type": "string", "format": "date"}, '"2024-02-29"', True),
        ({"properties": {"a": {"format": "date-time"}}}, '{"a":"2023-02-29T10:00:00Z"}', False),
        ({"type": "integer", "maximum": 2**53 + 3}, str(2**53 + 4), False),
        ({"type": "number", "multipleOf": 0.01}, "0.07", True),
        ({"type": "string", "pattern": r"^\p{L}+$"}, '"é"', True),
    ],
)
def test_a_finished_output_is_held_to_its_schema(tiny_model, schema, text, is_valid):
    renderer, settings = renderer_of(tiny_model), Settings(json_schema=json.dumps(schema))
    generation = Generation(renderer, settings, Prompt(None, [1], 99), "0", Constraints(renderer).new(settings))
    for token in [*renderer.tokenizer.encode(text).ids, 2]:
        generation.append(token)
    assert generation.finish_reason == "eos" and (generation.error is None) == is_valid
    assert is_valid or "answer breaks it" in generation.error.problem


def test_check_finds_schemas_that_cannot_be_followed_and_huge_prompts(job):
    wide = {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(5000)}}
    fields = [{"json_schema": {"$ref": "#"}}, {"json_schema": wide}, {"prompt": "rent " * 10_000_000}, {"regex": "a+"}]
    job.write([{"id": at, "prompt": "a"} | each for at, each in enumerate(fields)])
    report = json.loads(run_command("check", *job.arguments("--json"), status=3).stdout)
    said = {each["id"]: each["error"] for each in report["problems"]}
    assert "no text can satisfy it" in said.pop("0") and "too large to be followed" in said.pop("1")
    assert "characters exceed the maximum length" in said.pop("2") and not said
