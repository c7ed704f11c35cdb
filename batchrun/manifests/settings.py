"""The settings that a flag, a record or a question can give."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from batchrun.grammars import grammar_for
from batchrun.manifests import values
from batchrun.requests import LETTERS

LAYOUTS = ("document-first", "question-first")
MAX_SAMPLES = 1024
MAX_TOP_LOGPROBS = 20
# Arguments of transformers' apply_chat_template, which would never reach the template as variables.
_NOT_TEMPLATE_VARIABLES = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "max_length", "messages"),
    *("padding", "return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize", "tokenizer_kwargs"),
    "truncation",
}


def _top_k(field: str, value: Any) -> int:
    return max(values.integer(field, value, least=-1), 0)  # vLLM writes -1 for off.


def _top_p(field: str, value: Any) -> float:
    wanted = "a number above 0 and at most 1"
    if value == 0:
        raise values.bad(field, value, wanted)
    return values.number(field, value, wanted, most=1)


def _stop(field: str, value: Any) -> tuple[str, ...]:
    return tuple(values.filled_text(field, each) for each in (value if isinstance(value, list | tuple) else [value]))


def _template_variables(field: str, value: Any) -> dict[str, Any] | None:
    if type(value) is not dict or not all(type(name) is str for name in value):
        raise values.bad(field, value, 'an object like {"enable_thinking": true}')
    variables = values.without_nulls(value)
    if reserved := sorted(_NOT_TEMPLATE_VARIABLES & variables.keys()):
        raise values.unsupported(field, f"'{reserved[0]}', which is not a template variable")
    return variables or None


def _bounded(field: str, value: Any, least: int, most: int) -> int:
    if (count := values.integer(field, value, least)) > most:
        raise values.bad(field, value, f"an integer from {least} to {most}")
    return count


def _rotations(field: str, value: Any) -> int:
    return len(LETTERS) if value is True or value == "all" else 1 if value is False else values.integer(field, value, 1)


def _logprobs(field: str, value: Any) -> int | None:
    return (0 if value else None) if type(value) is bool else _bounded(field, value, 0, MAX_TOP_LOGPROBS)


def _penalty(field: str, value: Any) -> float:
    wanted = "a number from 0.01 to 100, or 0 or 1 for off"
    if (penalty := values.number(field, value, wanted, most=100) or 1.0) < 0.01:
        raise values.bad(field, value, wanted)
    return penalty


def _guidance(field: str, value: Any) -> float:
    strength = values.number(field, value, "a number from 0 to 100; 1 is off", most=100)
    return 1.0 if abs(strength - 1) <= 1e-6 else strength


def _stop_token_ids(field: str, value: Any) -> tuple[int, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(sorted({values.integer(field, each, least=0) for each in listed}))


def _regex(field: str, value: Any) -> str:
    grammar_for(field, values.filled_text(field, value))
    return value


def _json_schema(field: str, value: Any) -> str:
    try:
        schema = json.loads(value) if type(value) is str else value
        text = json.dumps(_without_absent(schema), ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        schema = None
    if type(schema) is not dict:
        raise values.bad(field, value, 'a JSON schema, like {"type": "object"}')
    grammar_for(field, text)
    return text


def _without_absent(schema: Any) -> Any:
    """Arrow gives every schema in a column the keys of all the others, as nulls. In literals, a null is meant."""
    if type(schema) is not dict:
        return list(map(_without_absent, schema)) if type(schema) is list else schema
    kept = {name: value for name, value in schema.items() if value is not None or name == "const"}
    return {name: value if name in ("const", "enum") else _without_absent(value) for name, value in kept.items()}


SETTINGS: dict[str, Callable[[str, Any], Any]] = {
    "system": values.text,
    "raw": values.boolean,
    "chat_template_kwargs": _template_variables,
    "max_tokens": partial(values.integer, least=1),
    "temperature": partial(values.number, wanted="a number of at least 0"),
    "top_k": _top_k,
    "top_p": _top_p,
    "stop": _stop,
    "seed": values.integer,
    "effort": partial(values.one_of, allowed=("low", "high", "auto")),
    "escalate_below": partial(values.number, wanted="a probability, from 0 to 1", most=1),
    "scoring": partial(values.one_of, allowed=("letter", "text")),
    "rotations": _rotations,
    "json_schema": _json_schema,
    "regex": _regex,
    "min_p": partial(values.number, wanted="a number from 0 to 1", most=1),
    "repetition_penalty": _penalty,
    "no_repeat_ngram": partial(values.integer, least=0),
    "guidance": _guidance,
    "n": partial(_bounded, least=1, most=MAX_SAMPLES),
    "logprobs": _logprobs,
    "stop_token_ids": _stop_token_ids,
    "ignore_eos": lambda field, value: values.boolean(field, value != 0 and value),
}
SETTING_NAMES = frozenset(SETTINGS)

# These are not fields of a record, where `evidence` or `layout`, say, is more likely to be the user's own column.
FLAG_SETTINGS = ("evidence", "tap_layers", "tap_norm", "layout", "sanitize_logits", "window", "pass1_logits")

PRESETS: dict[str, dict[str, Any]] = {
    "plain": {"max_tokens": 200, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.1},
    "anti-drift": {"max_tokens": 200, "temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.1}
    | {"no_repeat_ngram": 3, "guidance": 1.35},
}


def checked_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """The settings among `fields`, whose names are in lower case."""
    return {name: SETTINGS[name](name, value) for name, value in fields.items() if name in SETTINGS}
