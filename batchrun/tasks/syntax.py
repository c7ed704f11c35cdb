"""Reads a task file's YAML, TOML or JSON, keeping unquoted values as strings until their intended type is known.

`choices: [yes, no]` must give two words, but `temperature: 0.5` must give a number. So `read_file` returns such values
as `Bare` strings, and `file.py` then converts each with `as_text` or `as_typed`, depending on its key.
"""

import json
import re
import tomllib
from collections import Counter
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from batchrun.core.errors import Refusal, one_line

# This matches a sign, an integer part without leading zeros, a fraction and an exponent, all of which are optional.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)?(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_TEXT_KEYS = ("question", "prompt", "system", "document", "content")  # These keys hold prose.
# This matches a YAML comment that was probably meant as part of the value: no space follows its #, or it ends in "?".
_ACCIDENTAL_COMMENT = re.compile(r" #(\S|.*\?$)")
_MAX_VALUES = 1_000_000  # A few lines of nested YAML aliases could expand to billions of values.
_LITERALS = {"true": True, "false": False, "null": None, "~": None, "": None}


class Bare(str):
    """An unquoted value, kept as a string. A normal YAML loader would turn `no` into False and `007` into 7."""


def as_typed(value: Any) -> Any:
    """Recursively convert `Bare` strings that look like numbers, booleans or null to those types."""
    if isinstance(value, Bare):
        return _value_of_bare(value)
    if isinstance(value, dict):
        typed = {}
        for key, item in value.items():
            typed[str(key)] = _as_type_names(item) if key == "type" else as_typed(item)
        return typed
    if isinstance(value, list | tuple):
        return [as_typed(item) for item in value]
    return value


def _value_of_bare(text: Bare) -> Any:
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    # Every part of _NUMBER is optional, so on its own it would also match "-" and "e5".
    starts_with_digit = re.match(r"[-+]?\.?[0-9]", text)
    if not (starts_with_digit and _NUMBER.fullmatch(text)):
        return str(text)
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _as_type_names(value: Any) -> Any:
    """Convert a JSON schema's `type`. In `type: null`, keep the string "null" rather than None."""
    if isinstance(value, list):
        return [_as_type_names(item) for item in value]
    if isinstance(value, Bare) and value == "null":
        return "null"
    return as_typed(value)


def as_text(value: Any) -> Any:
    """Recursively convert every scalar except None to a plain str. Booleans become "true" and "false"."""
    if isinstance(value, dict):
        return {as_text(key): as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    if value is None:
        return None
    return json.dumps(value) if type(value) is bool else str(value)


def _dict_refusing_duplicates(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the pairs as a dict, or raise ValueError if a key is repeated."""
    key_counts = Counter(key for key, _ in pairs)
    if len(key_counts) < len(pairs):
        commonest_key, _ = key_counts.most_common(1)[0]
        raise ValueError(f"the key '{commonest_key}' is there twice")
    return dict(pairs)


class _Loader(yaml.CSafeLoader):
    """Loads every YAML scalar as a string, which is a `Bare` if it was unquoted.

    It uses libyaml, since PyYAML's pure-Python parser ends an unquoted string at a question mark inside braces.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._lines = text.splitlines()

    def construct_document(self, node: yaml.Node) -> Any:
        """Build the document, after checking that expanding its aliases would not make it too large."""

        @cache
        def size(part: yaml.Node) -> int:
            if isinstance(part, yaml.ScalarNode):
                return 1
            children = chain.from_iterable(part.value) if isinstance(part, yaml.MappingNode) else part.value
            return 1 + sum(map(size, children))

        if size(node) > _MAX_VALUES:
            raise ValueError(f"with its aliases written out, it has more than the limit of {_MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            is_bare = not node.style  # `style` is set for quoted scalars and for blocks (| and >).
            return Bare(node.value) if is_bare else node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Build a mapping, refusing duplicate keys and strings that YAML misread because they lack quotes."""
        # YAML reads {{ text }} as a mapping whose key is a mapping.
        if any(not isinstance(name, yaml.ScalarNode) for name, _ in node.value):
            raise ValueError(f"on line {node.start_mark.line + 1}, a text that starts with {{{{ needs quotes around it")
        _dict_refusing_duplicates([(name.value, None) for name, _ in node.value])  # Only the check is needed.
        for name, value in node.value:
            if name.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode) and not value.style:
                self._refuse_accidental_comment(value)
        return super().construct_mapping(node, deep)

    def _refuse_accidental_comment(self, node: yaml.ScalarNode) -> None:
        """Refuse a text like `Is issue #12 fixed?`, which YAML reads as `Is issue` and a comment."""
        end = node.end_mark
        rest = self._lines[end.line][end.column :] if end.line < len(self._lines) else ""
        looks_complete = node.value.endswith(("?", ".", "!", "}}"))
        if _ACCIDENTAL_COMMENT.match(rest) and not looks_complete:
            problem = f"on line {end.line + 1}, the text ends at '#', which starts a comment"
            raise ValueError(f"{problem}; put quotes around the text")


def read_file(path: Path) -> Any:
    """Parse a task file as JSON or TOML if it has that suffix, and otherwise as YAML."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        if path.suffix.lower() == ".json":
            return json.loads(text, parse_float=Bare, object_pairs_hook=_dict_refusing_duplicates)
        if path.suffix.lower() == ".toml":
            return tomllib.loads(text, parse_float=Bare)
        return yaml.load(text, _Loader)
    except OSError as error:
        raise Refusal(f"cannot read the task {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"task {path} is not UTF-8 text (at byte {error.start + 1}); save it as UTF-8") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        problem = one_line(error).replace('in "<unicode string>", ', "at ")
        if isinstance(error, yaml.YAMLError):
            problem += "; put quotes around a text that holds ': ' or starts with {{ or ["
        raise Refusal(f"task {path} cannot be read: {problem}") from error
