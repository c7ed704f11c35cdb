"""Checks and parsers for the settings whose types do not say it all.

A check takes the setting's name and its value. It returns the value as a job holds it, or raises RowError. A parser,
named `parse_...` or `read_...`, turns a flag's text into the value that is then checked, or raises ValueError.
"""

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

MOST_LOGPROBS = 20
_MOST_REASONING_TOKENS = 2**31 - 1
_GUIDANCE_TOLERANCE = 1e-6
# Arguments of transformers' apply_chat_template, which would never reach the template as variables.
_NOT_TEMPLATE_VARIABLES = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "max_length",
    "messages",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[KMGT])(?P<binary>i?)B?|B)", re.IGNORECASE)
_SIZE_EXPONENTS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}

_count = values.typed(values.Count)
_count_or_all = values.typed(values.Count, "an integer of at least 1, or all")
_index = values.typed(values.Index)
_top_logprobs = values.typed(Annotated[int, Meta(ge=0, le=MOST_LOGPROBS)])
_bias = values.typed(Annotated[float, Meta(ge=-100, le=100)])
_penalty = values.typed(Annotated[float, Meta(ge=0.01, le=100)], "a number from 0.01 to 100, or 0 or 1 for off")


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def texts(field: str, value: Any) -> tuple[str, ...]:
    """Check one string or several, none of them empty."""
    return tuple(values.filled_text(field, text) for text in _as_list(value))


def indices(field: str, value: Any) -> tuple[int, ...]:
    """Check one index or several, and return them sorted and without repeats."""
    return tuple(sorted({_index(field, index) for index in _as_list(value)}))


def assignments(field: str, value: Any) -> tuple[str, ...]:
    """Check a mapping or KEY=VALUE strings, and return each pair as key=JSON, sorted by key.

    A key may be written as vLLM's command line has it, with dashes.
    """
    pairs = value.items() if isinstance(value, Mapping) else _as_list(value)
    json_by_key = {}
    for pair in pairs:
        if isinstance(pair, str):
            pair = _split_assignment(pair)
        key = str(pair[0]).lstrip("-")
        assigned = pair[1]
        if not re.fullmatch(r"\w[\w-]*", key) or assigned == "":
            raise values.bad(field, value, "KEY=VALUE, like quantization=fp8")
        json_by_key[key.replace("-", "_")] = json.dumps(assigned, sort_keys=True)
    return tuple(f"{key}={text}" for key, text in sorted(json_by_key.items()))


def _split_assignment(assignment: str) -> tuple[str, Any]:
    """Return the key and the value of KEY=VALUE. The value is JSON, one of Python's three constants, or else text."""
    key, _, text = assignment.partition("=")
    if text in _PYTHON_CONSTANTS:
        return key, _PYTHON_CONSTANTS[text]
    return key, parse_json_or_text(text)


def name_or_path(field: str, value: Any) -> str:
    """Check a path or a name on the hub, and return it as a string."""
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not text:
        raise values.bad(field, value, "a path")
    return text


def paths(field: str, value: Any) -> tuple[Path, ...]:
    """Check one path or several, such as those that `Path.glob` yields."""
    is_many = isinstance(value, Sequence | Iterator | Set) and not isinstance(value, str | bytes)
    listed = value if is_many else [value]
    return tuple(Path(name_or_path(field, path)) for path in listed)


def local_path(field: str, value: Any) -> Path:
    """Check the path of an output, which must not be a URL."""
    path = Path(name_or_path(field, value))
    if is_remote(path):
        remedy = "give a local folder or one on a shared disk, and then `batchrun export --to URL`"
        raise RowError(ErrorCode.BAD_FIELD, field, f"results need renames, which a remote store lacks; {remedy}")
    return path


def devices(field: str, value: Any) -> str:
    """Check a list of devices as text, or the number of one GPU."""
    if type(value) is int:
        return str(value)
    return values.filled_text(field, value)


def shard(field: str, value: Any) -> Shard:
    """Check a shard. A string has been parsed into one by then."""
    if not isinstance(value, Shard):
        raise values.bad(field, value, "a string like 0/8")
    return value


def encoding(field: str, value: Any) -> str:
    """Check the name of a text encoding that Python knows."""
    try:
        "".encode(value)
    except (LookupError, TypeError, ValueError) as error:
        raise values.bad(field, value, "an encoding like cp1251 or shift_jis") from error
    return value


def template_variables(field: str, value: Any) -> dict[str, Any] | None:
    """Check a chat template's variables, and return those that are not null, or None if there are none."""
    if type(value) is not dict or not all(type(name) is str for name in value):
        raise values.bad(field, value, 'an object like {"enable_thinking": true}')
    variables = values.without_nulls(value)
    reserved = _NOT_TEMPLATE_VARIABLES & variables.keys()
    if reserved:
        raise values.unsupported(field, f"'{min(reserved)}', which is not a template variable")
    return variables or None


def max_tokens(field: str, value: Any) -> int | str:
    """Check a number of tokens, or "all"."""
    if value == "all":
        return "all"
    return _count(field, value)


def rotations(field: str, value: Any) -> int:
    """Check a number of rotations. "all" gives as many as a decision can have lettered options."""
    if value == "all":
        return len(values.LETTERS)
    return _count_or_all(field, value)


def reason(field: str, value: Any) -> int:
    """Check N or {"max_tokens": N}, and return N: the most tokens of reasoning before a decision."""
    is_object = type(value) is dict and value.keys() == {"max_tokens"}
    num_tokens = value["max_tokens"] if is_object else value
    if type(num_tokens) is not int or not 0 <= num_tokens <= _MOST_REASONING_TOKENS:
        raise values.bad(field, value, "the most tokens to write, like {max_tokens: 128}")
    return num_tokens


def logprobs(field: str, value: Any) -> int | None:
    """Return how many of the likeliest tokens to store, or None for no log-probabilities at all.

    OpenAI's completions give a number, and its chats true or false.
    """
    if type(value) is bool:
        return 0 if value else None
    return _top_logprobs(field, value)


def repetition_penalty(field: str, value: Any) -> float:
    """Check a repetition penalty. Both 0 and 1 turn it off, and are held as 1."""
    if value == 0 and value is not False:
        return 1.0
    return _penalty(field, value)


def logit_bias(field: str, value: Any) -> tuple[tuple[int, float], ...]:
    """Check an object from token ids to biases, and return the pairs whose bias is not 0, sorted by token id."""
    try:
        written = values.without_nulls(dict(value))
        bias_by_token = {int(str(token_id)): _bias(field, bias) for token_id, bias in written.items()}
    except (TypeError, ValueError) as error:
        raise values.bad(field, value, 'an object from token ids to biases, like {"42": -100}') from error
    pairs = [(_index(field, token_id), bias) for token_id, bias in bias_by_token.items() if bias]
    return tuple(sorted(pairs))


def regex(field: str, value: Any) -> str:
    """Check a regular expression, by compiling it into a grammar."""
    grammar_for(field, values.filled_text(field, value))
    return value


def json_schema(field: str, value: Any) -> str:
    """Check a JSON schema, given as an object or as text, and return it as compact text."""
    try:
        schema = json.loads(value) if type(value) is str else value
        text = json.dumps(_without_absent_keys(schema), ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        schema = None
    if type(schema) is not dict:
        raise values.bad(field, value, 'a JSON schema, like {"type": "object"}')
    grammar_for(field, text)
    return sys.intern(text)  # All questions of a record may have it.


def _without_absent_keys(schema: Any) -> Any:
    """Return a schema without its null keys: Arrow gives every schema in a column the keys of all the others."""
    if type(schema) is list:
        return [_without_absent_keys(item) for item in schema]
    if type(schema) is not dict:
        return schema
    kept = {}
    for key, value in schema.items():
        if value is None and key != "const":
            continue
        is_literal = key in ("const", "enum")  # In a literal, a null is meant.
        kept[key] = value if is_literal else _without_absent_keys(value)
    return kept


def normalised_top_k(top_k: int) -> int:
    """Return 0 for -1, which is how vLLM writes that top-k is off."""
    return max(0, top_k)


def normalised_guidance(strength: float) -> float:
    """Return exactly 1, which turns guidance off, for a strength that differs from it by a rounding error."""
    return 1.0 if abs(strength - 1) <= _GUIDANCE_TOLERANCE else strength


def parse_size(text: str) -> int:
    """Return the bytes in a size like 2GB or 1.5GiB."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or float(match["number"]) == 0:
        raise ValueError(f"{text!r} is not a size like 2GB, 500MB or 1.5GiB")
    base = 1024 if match["binary"] else 1000
    exponent = _SIZE_EXPONENTS[(match["prefix"] or "").upper()]
    num_bytes = int(float(match["number"]) * base**exponent)
    return max(num_bytes, 1)


def parse_json_or_text(text: str) -> Any:
    """Return the value that the text is the JSON of, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def parse_integers(text: str) -> Any:
    """Return the list in "1,2,3" or "[1, 2, 3]". What is no list stays text, for the check to refuse."""
    if not text.startswith("["):
        text = f"[{text}]"
    return parse_json_or_text(text)


def read_json_text(text: str) -> str:
    """Return the text itself if it is a JSON object, and else the text of the file that it names."""
    if text.lstrip().startswith("{"):
        return text
    try:
        return Path(text).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{text!r} is neither a JSON object nor a readable file") from error


def read_json(text: str) -> Any:
    """Return the JSON object that the text is, or that is in the file that it names."""
    return json.loads(read_json_text(text))
