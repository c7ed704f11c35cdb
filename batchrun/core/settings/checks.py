"""Checks and flag syntax for the settings whose types do not say it all."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.grammars import grammar_for
from batchrun.core.remote import is_remote
from batchrun.core.shards import Shard

# Arguments of transformers' apply_chat_template, which would never reach the template as variables.
_NOT_TEMPLATE_VARIABLES = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "max_length", "messages"),
    *("padding", "return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize", "tokenizer_kwargs"),
    "truncation",
}
MOST_LOGPROBS = 20
_CONSTANTS = {"True": True, "False": False, "None": None}
_PENALTIES = "a number from 0.01 to 100, or 0 or 1 for off"
_count, _index, _boolean = map(values.typed, (values.Count, values.Index, bool))
_top_logprobs = values.typed(Annotated[int, Meta(ge=0, le=MOST_LOGPROBS)])
_bias = values.typed(Annotated[float, Meta(ge=-100, le=100)])
_penalty = values.typed(Annotated[float, Meta(ge=0.01, le=100)], _PENALTIES)


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def texts(field: str, value: Any) -> tuple[str, ...]:
    return tuple(values.filled_text(field, each) for each in _listed(value))


def indices(field: str, value: Any) -> tuple[int, ...]:
    return tuple(sorted({_index(field, each) for each in _listed(value)}))


def assignments(field: str, value: Any) -> tuple[str, ...]:
    """Each as key=JSON. A value that is not JSON is text, but for Python's three constants."""
    pairs = {}
    for each in value.items() if isinstance(value, Mapping) else _listed(value):
        if isinstance(each, str):
            key, _, text = each.partition("=")
            each = key, _CONSTANTS.get(text, parse_json_or_text(text))
        if not re.fullmatch(r"\w[\w-]*", key := str(each[0]).lstrip("-")) or each[1] == "":
            raise values.bad(field, value, "KEY=VALUE, like quantization=fp8")
        pairs[key.replace("-", "_")] = json.dumps(each[1], sort_keys=True)
    return tuple(f"{key}={text}" for key, text in sorted(pairs.items()))


def name_or_path(field: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value)):
        raise values.bad(field, value, "a path")
    return text


def paths(field: str, value: Any) -> tuple[Path, ...]:
    is_many = isinstance(value, Sequence | Iterator | Set) and not isinstance(value, str | bytes)
    return tuple(Path(name_or_path(field, each)) for each in (value if is_many else [value]))


def devices(field: str, value: Any) -> str:
    return str(value) if type(value) is int else values.filled_text(field, value)


def shard(field: str, value: Any) -> Shard:
    if not isinstance(value, Shard):
        raise values.bad(field, value, "a string like 0/8")
    return value


def encoding(field: str, value: Any) -> str:
    try:
        "".encode(value)
    except (LookupError, TypeError, ValueError) as error:
        raise values.bad(field, value, "an encoding like cp1251 or shift_jis") from error
    return value


def template_variables(field: str, value: Any) -> dict[str, Any] | None:
    if type(value) is not dict or not all(type(name) is str for name in value):
        raise values.bad(field, value, 'an object like {"enable_thinking": true}')
    variables = values.without_nulls(value)
    if reserved := sorted(_NOT_TEMPLATE_VARIABLES & variables.keys()):
        raise values.unsupported(field, f"'{reserved[0]}', which is not a template variable")
    return variables or None


def max_tokens(field: str, value: Any) -> int | str:
    return "all" if value == "all" else _count(field, value)


def rotations(field: str, value: Any) -> int:
    return len(values.LETTERS) if value is True or value == "all" else 1 if value is False else _count(field, value)


def reason(field: str, value: Any) -> int:
    """The most tokens to write."""
    count = value["max_tokens"] if type(value) is dict and value.keys() == {"max_tokens"} else value
    if count is not False and (type(count) is not int or not 0 <= count < 1 << 31):
        raise values.bad(field, value, "the most tokens to write, like {max_tokens: 128}")
    return int(count)


def logprobs(field: str, value: Any) -> int | None:
    return (0 if value else None) if type(value) is bool else _top_logprobs(field, value)


def penalty(field: str, value: Any) -> float:
    return 1.0 if value == 0 and value is not False else _penalty(field, value)


def boolean_or_zero(field: str, value: Any) -> bool:
    return _boolean(field, value != 0 and value)


def logit_bias(field: str, value: Any) -> tuple[tuple[int, float], ...]:
    try:
        pairs = {int(str(token)): _bias(field, bias) for token, bias in values.without_nulls(dict(value)).items()}
    except (TypeError, ValueError) as error:
        raise values.bad(field, value, 'an object from token ids to biases, like {"42": -100}') from error
    return tuple(sorted((_index(field, token), bias) for token, bias in pairs.items() if bias))


def local_path(field: str, value: Any) -> Path:
    if is_remote(path := Path(name_or_path(field, value))):
        remedy = "give a local folder or one on a shared disk, and then `batchrun export --to URL`"
        raise RowError(ErrorCode.BAD_FIELD, field, f"results need renames, which a remote store lacks; {remedy}")
    return path


def regex(field: str, value: Any) -> str:
    grammar_for(field, values.filled_text(field, value))
    return value


def json_schema(field: str, value: Any) -> str:
    try:
        schema = json.loads(value) if type(value) is str else value
        text = json.dumps(_without_absent(schema), ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        schema = None
    if type(schema) is not dict:
        raise values.bad(field, value, 'a JSON schema, like {"type": "object"}')
    grammar_for(field, text)
    return sys.intern(text)  # All questions of a record may have it.


def _without_absent(schema: Any) -> Any:
    """Arrow gives every schema in a column the keys of all the others, as nulls. In literals, a null is meant."""
    if type(schema) is not dict:
        return list(map(_without_absent, schema)) if type(schema) is list else schema
    kept = {name: value for name, value in schema.items() if value is not None or name == "const"}
    return {name: value if name in ("const", "enum") else _without_absent(value) for name, value in kept.items()}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?)B?|B)", text.strip(), re.IGNORECASE)
    if match is None or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not a size like 2GB, 500MB or 1.5GiB")
    return max(int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())), 1)


def parse_json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def parse_integers(text: str) -> Any:
    if re.fullmatch(r" *[0-9]+ *(, *[0-9]+ *)*", text):
        return list(map(int, text.split(",")))
    return parse_json_or_text(text if text.startswith("[") else f"[{text}]")


def read_json_text(text: str) -> str:
    """The text itself if it is an object, and else that of the file that it names."""
    if text.lstrip().startswith("{"):
        return text
    try:
        return Path(text).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{text!r} is neither a JSON object nor a readable file") from error


def read_json(text: str) -> Any:
    return json.loads(read_json_text(text))
