"""Tests which JSON a `json_schema` constraint lets a model write, and the validation of the finished output.

A schema is compiled into a grammar, which limits the model's next tokens. What a grammar cannot express is checked once
the output is finished.
"""

import csv
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from batchrun.core.errors import RowError
from batchrun.core.settings.table import Settings
from batchrun.runtime.sampling.constraints import Constraints
from tests.support.command import run_command
from tests.support.engines import renderer_of

CASES = pathlib.Path(__file__).parents[1] / "fixtures" / "field-cases"
DECIMAL_SCHEMA = json.loads((CASES / "decimal-schema.jsonl").read_text())["json_schema"]
OBJECT_A = {"type": "object", "properties": {"a": {"type": "integer"}}}
OBJECT_B = {"type": "object", "properties": {"b": {"type": "integer"}}}
BASE_REF = {"$ref": "#/$defs/base"}


@pytest.fixture(scope="module")
def constraint_of(tiny_model):
    """Return a function that compiles a schema for the tiny model's tokenizer."""
    constraints = Constraints(renderer_of(tiny_model))

    def compile_schema(schema):
        return constraints.new(Settings(json_schema=json.dumps(schema)))

    return compile_schema


def compact_json(value):
    return json.dumps(value, separators=(",", ":"))


def matches(constraint, text):
    """Return whether the grammar lets a model write exactly this text."""
    matcher = constraint._at_start.deep_copy()
    tokens = constraint.tokenizer.tokenize_str(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def validated(constraint, text):
    """Validate `text` as a finished output, and return the final answer's text or a RowError."""
    return constraint.answer(constraint.tokenizer.tokenize_str(text))


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (OBJECT_A, [{"a": 1}, {}], [{"a": 1, "x": 1}]),
        ({"type": "object"}, [{"x": 1}], []),
        (OBJECT_A | {"additionalProperties": True}, [{"a": 1, "x": 1}], []),
        (OBJECT_A | {"additionalProperties": OBJECT_B}, [{"x": {"b": 1}}], [{"x": {"y": 1}}]),
        (OBJECT_A | {"required": ["r"]}, [{"a": 1, "r": 1}], [{"r": 1, "x": 1}]),
        (OBJECT_A | {"minProperties": 2}, [{"a": 1, "x": 1}], []),
        (OBJECT_A | {"patternProperties": {"^p": {}}}, [{"a": 1, "p1": 1}], [{"x": 1}]),
        (OBJECT_A | {"dependentRequired": {"a": ["c"]}}, [{"a": 1, "c": 1}], [{"x": 1}]),
        ({"type": "array", "items": OBJECT_A}, [[{"a": 1}]], [[{"x": 1}]]),
        ({"anyOf": [OBJECT_A, OBJECT_B, {"type": "null"}]}, [{"a": 1}, {"b": 1}, None], [{"a": 1, "b": 1}]),
        ({"allOf": [OBJECT_A, OBJECT_B]}, [{"a": 1, "b": 1}], [{"a": 1, "x": 1}, {"a": "text"}]),
        ({"allOf": [OBJECT_A, {"additionalProperties": {"type": "integer"}}]}, [{"a": 1, "x": 1}], []),
        ({"allOf": [OBJECT_A, {"patternProperties": {"^p": {}}}]}, [{"a": 1, "p": 1}], [{"x": 1}]),
        (OBJECT_A | {"oneOf": [OBJECT_B, {"required": ["c"]}]}, [{"a": 1, "b": 1}, {"c": 1}], [{"b": 1, "c": 1}]),
        (
            {"allOf": [{"properties": {"n": OBJECT_A}}, {"properties": {"n": OBJECT_B}}]},
            [{"n": {"a": 1, "b": 1}}],
            [{"n": {"x": 1}}],
        ),
        (
            {"$defs": {"base": OBJECT_A}, "properties": {"alone": BASE_REF, "extended": BASE_REF | OBJECT_B}},
            [{"alone": {"a": 1}, "extended": {"a": 1, "b": 1}}],
            [{"alone": {"b": 1}}, {"extended": {"x": 1}}],
        ),
        (
            {"$defs": {"base": OBJECT_A}, "allOf": [BASE_REF, {"properties": {"child": {"$ref": "#"}}}]},
            [{"a": 1, "child": {"child": {"a": 1}}}],
            [{"child": {"x": 1}}],
        ),
        ({"properties": {"not": OBJECT_A, "format": OBJECT_B}}, [{"not": {"a": 1}, "format": {"b": 1}}], [{"x": 1}]),
    ],
)
def test_only_declared_properties_are_written_unless_the_schema_asks_for_more(
    constraint_of, schema, allowed, forbidden
):
    constraint = constraint_of(schema)
    for value in allowed:
        assert matches(constraint, compact_json(value))
    for value in forbidden:
        assert not matches(constraint, compact_json(value))


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (set[int], [2, 1], ["a"]),
        (frozenset[Colour], ["blue", "red"], ["green"]),
        (pathlib.Path, "a/b.txt", 1),
        (dict[Colour, int], {"red": 1, "blue": 2}, {"green": 1}),
        (dict[Level, int], {"2": 1}, {"3": 1}),
        (dict[Literal["x", "y"], int], {"y": 1}, {"z": 1}),
        (dict[uuid.UUID, int], {"12345678-1234-4234-8234-123456789012": 1}, {"z": 1}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
        (pydantic.UUID4, "12345678-1234-4234-8234-123456789012", "12345678-1234-1234-8234-123456789012"),
        (decimal.Decimal, 41.9, [1]),
        (fractions.Fraction, "1/3", "a third"),
        (bytes, "abc", 1),
        (pydantic.SecretStr, "abc", 1),
        (pydantic.Base64Str, "YQ==", "Y"),
        (pydantic.IPvAnyAddress, "::1", "home"),
        (ipaddress.IPv4Network, "10.0.0.0/8", "10.0.0.1/8"),
    ],
)
def test_output_for_a_pydantic_type_is_accepted_by_pydantic(constraint_of, annotation, good, bad):
    model = pydantic.create_model("Answer", value=(annotation, ...))
    constraint = constraint_of(model.model_json_schema())
    good_text = compact_json({"value": good})
    assert matches(constraint, good_text)
    assert validated(constraint, good_text) == good_text
    model.model_validate_json(good_text)

    bad_text = compact_json({"value": bad})
    if matches(constraint, bad_text):  # If the grammar allows a bad value, validation must reject it.
        assert isinstance(validated(constraint, bad_text), RowError)


def test_a_set_holds_each_item_once(constraint_of):
    unique = {"type": "array", "uniqueItems": True, "minItems": 2}
    constraint = constraint_of({"properties": {"tags": {"anyOf": [unique, {"type": "null"}]}}})
    # Duplicates are removed. `true` and `1` count as different items, and 1.50 keeps its spelling.
    assert validated(constraint, '{"tags":["é",1.50,"é",true,1]}') == '{"tags":["é",1.50,true,1]}'
    # Removing the duplicate leaves fewer than minItems. The error says that the output "breaks" the schema.
    assert "breaks it" in validated(constraint, '{"tags":[1,1]}').problem


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DECIMAL_SCHEMA, {"total": "41.90"}, {"total": "-."}),
        ({"type": "string", "pattern": r"^(?=.*[0-9])(?!(a|b)\))\w{2}\b$"}, "a1", "ab"),
        ({"type": "string", "pattern": r"^(\w)-\1$"}, "a-a", "a-b"),
        ({"type": "string", "not": {"pattern": "^a"}}, "ba", "ab"),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
        ({"oneOf": [{"type": "integer", "minimum": 1}, {"type": "integer", "maximum": 5}]}, 7, 3),
    ],
)
def test_what_the_grammar_cannot_enforce_is_checked_afterwards(constraint_of, schema, good, bad):
    constraint = constraint_of(schema)
    good_text = compact_json(good)
    assert matches(constraint, good_text)
    assert validated(constraint, good_text) == good_text

    bad_text = compact_json(bad)
    assert matches(constraint, bad_text)
    assert "breaks it" in validated(constraint, bad_text).problem


@pytest.mark.slow
def test_a_small_model_fills_every_row_of_pydantics_default_schema(smol, tmp_path):
    table = tmp_path / "wide.csv"
    output = tmp_path / "output"
    # The task's schema has two required fields and, as is Pydantic's default, does not forbid additional properties.
    inputs = ["--manifest", CASES / "open-schema.csv", "--task", CASES / "open-schema.yaml"]
    run_command(*inputs, "--model", smol, "--output", output)
    run_command("export", "--output", output, "--wide", "--to", table)
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6
    assert all(row["q_name"] for row in rows)
    assert all(row["q_city"] for row in rows)


def test_a_model_may_write_a_space_after_a_separator_and_the_answer_is_still_compact(constraint_of):
    constraint = constraint_of({"type": "object"})
    value = {"a, b": ['": c \\', 1], "d": " "}
    spaced = json.dumps(value)
    assert matches(constraint, spaced)
    assert not matches(constraint, json.dumps(value, separators=(",  ", ": ")))
    assert validated(constraint, spaced) == compact_json(value)
