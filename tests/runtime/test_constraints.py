"""Tests generation that is constrained by a JSON schema or a regex, on tiny models with random weights.

batchrun enforces constraints with llguidance, so the outputs are checked independently, with jsonschema and re.
"""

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

EOS = 2  # The id of the tiny model's EOS token.
JSON_STRING = r'"(\\.|[^"\\])*"'  # Quotes around any number of escapes and other characters.

# The properties are not in alphabetical order, to show that the output follows the schema's order.
Z_THEN_A = {
    "type": "object",
    "properties": {"z": {"type": "string", "maxLength": 6}, "a": {"type": "boolean"}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
SCHEMAS = [
    Z_THEN_A,
    {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 120}, "minItems": 1, "maxItems": 4},
    {"enum": ["naïve", 'q"uote', None, 1.5]},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"anyOf": [{"const": None}, {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}]},
    {"$defs": {"n": {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 2}}, "$ref": "#/$defs/n"},
    {"type": "string", "format": "date"},
]
PATTERNS = [r"[0-9]{4}-[0-9]{2}", r"(yes|no)( [a-z]{1,3}){0,2}", r" über\.?", r"[A-C]+"]


def assert_is_valid_compact_json(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    outside_strings = re.sub(JSON_STRING, "", text)
    assert not re.search(r"\s", outside_strings)
    if schema is Z_THEN_A:  # Properties come in the schema's order.
        assert text.startswith('{"z":')


# "bytes" is a byte-level tokenizer like GPT-2's, and "pieces" is like Llama 2's.
@pytest.mark.parametrize("tokenizer", ["bytes", "pieces"])
def test_every_finished_output_validates(tokenizer, tmp_path):
    engine = batchrun.Engine(save_model(tmp_path, tokenizer=tokenizer), precision="fp32")
    constraints = [{"json_schema": schema} for schema in SCHEMAS] + [{"regex": pattern} for pattern in PATTERNS]
    greedy = {}
    sampled = [{"temperature": 1.5, "seed": seed, "no_repeat_ngram": seed % 3} for seed in range(12)]
    requests = []
    for constraint in constraints:
        for decoding in [greedy, *sampled]:
            requests.append({"prompt": "the", "max_tokens": 40} | constraint | decoding)

    num_finished = 0
    for request, row in zip(requests, engine.run(requests), strict=True):
        if row["status"] != "ok":
            assert "cut at max_tokens (40)" in row["error"]
            continue
        num_finished += 1
        if "regex" in request:
            assert re.fullmatch(request["regex"], row["text"])
        else:
            assert_is_valid_compact_json(row["text"], request["json_schema"])
    assert num_finished > 0.75 * len(requests)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return batchrun.Engine(tiny_model)


def test_bad_constraints_are_error_rows_beside_good_ones(engine):
    bad_constraints = [
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"type": "string", "pattern": "(a"}},
        {"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}},
        {"json_schema": "{"},
        {"regex": "(a"},
        {"regex": "a", "json_schema": {}},
        {"regex": "a", "stop": "a"},
    ]
    requests = [{"prompt": "the"} | constraint for constraint in [*bad_constraints, {"regex": "a"}]]
    *bad_rows, good_row = engine.run(requests)
    assert [row["error_code"] for row in bad_rows] == ["bad_field"] * len(bad_constraints)
    assert good_row["text"] == "a"


def test_an_output_that_is_cut_short_is_an_error_row(engine):
    (row,) = engine.run([{"prompt": "the", "json_schema": Z_THEN_A, "max_tokens": 3}])
    assert row["error_code"] == "constraint_failed"


def test_an_output_that_is_complete_exactly_at_max_tokens_finishes_with_stop(engine):
    (row,) = engine.run([{"prompt": "the", "regex": "a", "max_tokens": 1}])
    assert row["finish_reason"] == "stop"
    assert row["text"] == "a"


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
def test_a_finished_output_is_validated_against_its_schema(tiny_model, schema, text, is_valid):
    """Feed in `text` as if the model had generated it, and check the validation that runs when it ends."""
    renderer = renderer_of(tiny_model)
    settings = Settings(json_schema=json.dumps(schema))
    constraint = Constraints(renderer).new(settings)
    prompt = Prompt(text=None, token_ids=[1], max_tokens=99)
    generation = Generation(renderer, settings, prompt, key="0", constraint=constraint)
    for token in [*renderer.tokenizer.encode(text).ids, EOS]:
        generation.append(token)

    assert generation.finish_reason == "eos"
    if is_valid:
        assert generation.error is None
    else:
        assert "answer breaks it" in generation.error.problem


def test_check_finds_schemas_that_cannot_be_followed_and_huge_prompts(job):
    wide_schema = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(5000)}}
    job.write(
        [
            {"id": "circular", "prompt": "a", "json_schema": {"$ref": "#"}},
            {"id": "wide", "prompt": "a", "json_schema": wide_schema},
            {"id": "huge", "prompt": "rent " * 10_000_000},
            {"id": "good", "prompt": "a", "regex": "a+"},
        ]
    )
    report = json.loads(run_command("check", *job.arguments("--json"), status=3).stdout)
    errors = {problem["id"]: problem["error"] for problem in report["problems"]}
    assert errors.keys() == {"circular", "wide", "huge"}
    assert "no text can satisfy it" in errors["circular"]
    assert "too large to be followed" in errors["wide"]
    assert "characters exceed the maximum length" in errors["huge"]
