"""Checks and parsers for the settings that need more validation than their type annotations give.

A check takes the setting's name and its value. It returns the value in normalised form, or raises RowError. A parser,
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

MOST_LOGPROBS = 20  # The maximum number of top log-probabilities that a request may ask for per token.
_MAX_REASONING_TOKENS = 2**31 - 1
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

_check_count = values.typed(values.Count)
_check_count_or_all = values.typed(values.Count, "an integer of at least 1, or all")
_check_index = values.typed(values.Index)
_check_top_logprobs = values.typed(Annotated[int, Meta(ge=0, le=MOST_LOGPROBS)])
_check_bias = values.typed(Annotated[float, Meta(ge=-100, le=100)])
_check_penalty = values.typed(Annotated[float, Meta(ge=0.01, le=100)], "a number from 0.01 to 100, or 0 or 1 for off")


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def texts(field: str, value: Any) -> tuple[str, ...]:
    """Check one string or several, none of them empty."""
    return tuple(values.filled_text(field, text) for text in _as_list(value))


def indices(field: str, value: Any) -> tuple[int, ...]:
    """Check one index or several, and return them sorted and without repeats."""
    return tuple(sorted({_check_index(field, index) for index in _as_list(value)}))


def assignments(field: str, value: Any) -> tuple[str, ...]:
    """Check a mapping or KEY=VALUE strings, and return "key=value" strings with JSON values, sorted by key.

    A key may have dashes, as on vLLM's command line: "--max-num-seqs=8" becomes "max_num_seqs=8".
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
    """Split KEY=VALUE. The value is parsed if it is True, False, None or JSON, and otherwise stays a string."""
    key, _, text = assignment.partition("=")
    if text in _PYTHON_CONSTANTS:
        return key, _PYTHON_CONSTANTS[text]
    return key, parse_json_or_text(text)


def name_or_path(field: str, value: Any) -> str:
    """Check a path or a name on the Hugging Face hub, and return it as a string."""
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
    """Check the path of an output folder, which must not be a URL."""
    path = Path(name_or_path(field, value))
    if is_remote(path):
        remedy = "give a local folder or one on a shared disk, and then `batchrun export --to URL`"
        raise RowError(ErrorCode.BAD_FIELD, field, f"results need renames, which a remote store lacks; {remedy}")
    return path


def devices(field: str, value: Any) -> str:
    """Check a string of devices like "cpu" or "0,1", or the integer index of one GPU."""
    if type(value) is int:
        return str(value)
    return values.filled_text(field, value)


def shard(field: str, value: Any) -> Shard:
    """Check that the value is a Shard. A string like "0/8" has already gone through `Shard.parse` at this point."""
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
    return _check_count(field, value)


def rotations(field: str, value: Any) -> int:
    """Check the number of orders in which a question's options are shown.

    "all" becomes 26, which covers every rotation, since options that are labelled A to Z number at most 26.
    """
    if value == "all":
        return len(values.LETTERS)
    return _check_count_or_all(field, value)


def reason(field: str, value: Any) -> int:
    """Check N or {"max_tokens": N}, and return N, the limit on reasoning tokens before an option is chosen."""
    is_object = type(value) is dict and value.keys() == {"max_tokens"}
    num_tokens = value["max_tokens"] if is_object else value
    if type(num_tokens) is not int or not 0 <= num_tokens <= _MAX_REASONING_TOKENS:
        raise values.bad(field, value, "the most tokens to write, like {max_tokens: 128}")
    return num_tokens


def logprobs(field: str, value: Any) -> int | None:
    """Return how many of the likeliest tokens to store, or None for no log-probabilities at all.

    OpenAI's completions API takes a number here, and its chat API takes true or false. True becomes 0, which stores
    only the log-probability of each generated token.
    """
    if type(value) is bool:
        return 0 if value else None
    return _check_top_logprobs(field, value)


def repetition_penalty(field: str, value: Any) -> float:
    """Check a repetition penalty. Both 0 and 1 turn it off, and are returned as 1."""
    if value == 0 and value is not False:  # False equals 0 in Python, but must be refused.
        return 1.0
    return _check_penalty(field, value)


def logit_bias(field: str, value: Any) -> tuple[tuple[int, float], ...]:
    """Check a mapping of token ids to biases, and return the pairs whose bias is not 0, sorted by token id."""
    try:
        raw_biases = values.without_nulls(dict(value))
        bias_by_token = {int(str(token_id)): _check_bias(field, bias) for token_id, bias in raw_biases.items()}
    except (TypeError, ValueError) as error:
        raise values.bad(field, value, 'an object from token ids to biases, like {"42": -100}') from error
    pairs = [(_check_index(field, token_id), bias) for token_id, bias in bias_by_token.items() if bias]
    return tuple(sorted(pairs))


def regex(field: str, value: Any) -> str:
    """Check a regular expression, by compiling it into a grammar."""
    grammar_for(field, values.filled_text(field, value))
    return value


def json_schema(field: str, value: Any) -> str:
    """Check a JSON schema, given as an object or as text, and return it as compact text."""
    try:
        schema = json.loads(value) if type(value) is str else value
        text = json.dumps(_without_null_keys(schema), ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        schema = None  # It is refused below.
    if type(schema) is not dict:
        raise values.bad(field, value, 'a JSON schema, like {"type": "object"}')
    grammar_for(field, text)  # This raises RowError if the schema cannot be enforced.
    return sys.intern(text)  # Many questions may have the same schema, so keep only one copy in memory.


def _without_null_keys(schema: Any) -> Any:
    """Return the schema without the keys whose value is null.

    When schemas are read from an Arrow column, each one gets the keys of all the others, filled with nulls.
    """
    if type(schema) is list:
        return [_without_null_keys(item) for item in schema]
    if type(schema) is not dict:
        return schema
    kept = {}
    for key, value in schema.items():
        if value is None and key != "const":
            continue
        is_literal = key in ("const", "enum")  # A null inside const or enum is a real value.
        kept[key] = value if is_literal else _without_null_keys(value)
    return kept


def normalised_top_k(top_k: int) -> int:
    """Convert -1, which disables top-k in vLLM, to 0, which disables it here."""
    return max(0, top_k)


def normalised_guidance(strength: float) -> float:
    """Return exactly 1, which turns guidance off, for a strength that differs from it by a rounding error."""
    return 1.0 if abs(strength - 1) <= _GUIDANCE_TOLERANCE else strength


def parse_size(text: str) -> int:
    """Return the number of bytes in a size like 2GB or 1.5GiB."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or float(match["number"]) == 0:
        raise ValueError(f"{text!r} is not a size like 2GB, 500MB or 1.5GiB")
    base = 1024 if match["binary"] else 1000
    exponent = _SIZE_EXPONENTS[(match["prefix"] or "").upper()]
    num_bytes = int(float(match["number"]) * base**exponent)
    return max(num_bytes, 1)  # A positive size like 0.5B must not round down to zero.


def parse_json_or_text(text: str) -> Any:
    """Parse the text as JSON, or return it unchanged if it is not valid JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def parse_integers(text: str) -> Any:
    """Parse "1,2,3" or "[1, 2, 3]" into a list. Invalid input stays a string, which the setting's check refuses."""
    if not text.startswith("["):
        text = f"[{text}]"
    return parse_json_or_text(text)


def read_json_text(text: str) -> str:
    """Return the text itself if it looks like a JSON object. Otherwise treat it as a path, and read that file."""
    if text.lstrip().startswith("{"):
        return text
    try:
        return Path(text).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{text!r} is neither a JSON object nor a readable file") from error


def read_json(text: str) -> Any:
    """Parse a JSON object that is given either inline or as the path of a file."""
    return json.loads(read_json_text(text))
