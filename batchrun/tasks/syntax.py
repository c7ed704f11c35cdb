"""Reads a task file's YAML, TOML or JSON so that what the user typed stays text until its key says otherwise.

`choices: [yes, no]` must give two words, and `temperature: 0.5` a number. So `read_file` leaves such values as `Bare`
texts, and `file` then calls `as_text` or `as_typed` on each, as suits its key.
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

# A sign, a whole part without zeros in front, a fraction and an exponent, each of which may be left out.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)?(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_TEXT_KEYS = ("question", "prompt", "system", "document", "content")
# A YAML comment that looks like the rest of a text: it has no space after its #, or it ends with a question mark.
_CUT_TEXT = re.compile(r" #(\S|.*\?$)")
_MAX_VALUES = 1_000_000  # A few lines of YAML aliases could stand for billions.
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class Bare(str):
    """A value without quotes. In YAML, `no` and `007` would otherwise become false and 7."""


def as_typed(value: Any) -> Any:
    """Return the value with its bare texts as the numbers, truth values and nulls that JSON would take them for."""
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
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    starts_with_digit = re.match(r"[-+]?\.?[0-9]", text)
    if not (starts_with_digit and _NUMBER.fullmatch(text)):
        return str(text)
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _as_type_names(value: Any) -> Any:
    """Return a JSON schema's `type`. There, null is a name like any other, and no absent value."""
    if isinstance(value, list):
        return [_as_type_names(item) for item in value]
    if isinstance(value, Bare) and value == "null":
        return "null"
    return as_typed(value)


def as_text(value: Any) -> Any:
    """Return the value with every scalar in it, other than None, as plain text."""
    if isinstance(value, dict):
        return {as_text(key): as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    if value is None:
        return None
    return json.dumps(value) if type(value) is bool else str(value)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the pairs as a dict, or raise ValueError if a key is repeated."""
    key_counts = Counter(key for key, _ in pairs)
    if len(key_counts) < len(pairs):
        commonest_key, _ = key_counts.most_common(1)[0]
        raise ValueError(f"the key '{commonest_key}' is there twice")
    return dict(pairs)


class _Loader(yaml.CSafeLoader):
    """Loads YAML with every scalar as text, which is Bare if it has no quotes.

    It is built on libyaml, since PyYAML's own parser ends a text at a question mark inside braces.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._lines = text.splitlines()

    def construct_document(self, node: yaml.Node) -> Any:
        """Refuse a document that its aliases make too large, before it is built."""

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
            is_bare = not node.style  # A style is a kind of quotes, or of block.
            return Bare(node.value) if is_bare else node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Refuse repeated keys, and texts that YAML has misread for want of quotes."""
        # YAML reads {{ text }} as a mapping whose key is a mapping.
        if any(not isinstance(name, yaml.ScalarNode) for name, _ in node.value):
            raise ValueError(f"on line {node.start_mark.line + 1}, a text that starts with {{{{ needs quotes around it")
        _without_repeats([(name.value, None) for name, _ in node.value])  # It is called only for its check.
        for name, value in node.value:
            if name.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode) and not value.style:
                self._refuse_cut_text(value)
        return super().construct_mapping(node, deep)

    def _refuse_cut_text(self, node: yaml.ScalarNode) -> None:
        """Refuse a text like `Is issue #12 fixed?`, which YAML reads as `Is issue` and a comment."""
        end = node.end_mark
        rest = self._lines[end.line][end.column :] if end.line < len(self._lines) else ""
        if _CUT_TEXT.match(rest) and not node.value.endswith(("?", ".", "!", "}}")):
            problem = f"on line {end.line + 1}, the text ends at '#', which starts a comment"
            raise ValueError(f"{problem}; put quotes around the text")


def read_file(path: Path) -> Any:
    """Return the content of a task file, in the syntax that its suffix names. Any other suffix means YAML."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        if path.suffix.lower() == ".json":
            return json.loads(text, parse_float=Bare, object_pairs_hook=_without_repeats)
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
