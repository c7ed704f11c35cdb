"""Reads YAML, TOML or JSON so that what the user typed stays text until its key says otherwise."""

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

_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)?(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_TEXT_KEYS = ("question", "prompt", "system", "document", "content")
_CUT_TEXT = re.compile(r" #(\S|.*\?$)")
_MOST_VALUES = 1_000_000
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class Bare(str):
    """A value without quotes. In YAML, `no` and `007` would otherwise become false and 7."""


def as_typed(value: Any) -> Any:
    """With bare values as the numbers, truth values and nulls that JSON would take them for."""
    if isinstance(value, Bare):
        if value.lower() in _WORDS:
            return _WORDS[value.lower()]
        is_number = _NUMBER.fullmatch(value) and re.match(r"[-+]?\.?[0-9]", value)
        return str(value) if not is_number else int(value) if value.lstrip("+-").isdecimal() else float(value)
    if isinstance(value, dict):
        return {str(name): _as_type_names(item) if name == "type" else as_typed(item) for name, item in value.items()}
    return list(map(as_typed, value)) if isinstance(value, list | tuple) else value


def _as_type_names(value: Any) -> Any:
    """In a JSON schema, the type null is a name like any other, and no absent value."""
    if isinstance(value, list):
        return list(map(_as_type_names, value))
    return "null" if isinstance(value, Bare) and value == "null" else as_typed(value)


def as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_text(name): as_text(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_text, value))
    return value if value is None else json.dumps(value) if type(value) is bool else str(value)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    for name, count in Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"the key '{name}' is there twice")
    return dict(pairs)


class _Loader(yaml.CSafeLoader):
    """It is libyaml's, since PyYAML's own parser ends a text at a question mark inside braces."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._lines = text.splitlines()

    def construct_document(self, node: yaml.Node) -> Any:
        @cache
        def size(part: yaml.Node) -> int:
            items = chain(*part.value) if isinstance(part, yaml.MappingNode) else part.value
            return 1 if isinstance(part, yaml.ScalarNode) else 1 + sum(map(size, items))

        if size(node) > _MOST_VALUES:
            raise ValueError(f"with its aliases written out, it has more than the limit of {_MOST_VALUES:,} values")
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Bare(node.value)
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        if any(not isinstance(name, yaml.ScalarNode) for name, _ in node.value):
            raise ValueError(f"on line {node.start_mark.line + 1}, a text that starts with {{{{ needs quotes around it")
        _without_repeats([(name.value, None) for name, _ in node.value])
        for name, value in node.value:
            if name.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode) and not value.style:
                self._refuse_cut_text(value)
        return super().construct_mapping(node, deep)

    def _refuse_cut_text(self, node: yaml.ScalarNode) -> None:
        """YAML reads `Is issue #12 fixed?` as `Is issue` and a comment."""
        end = node.end_mark
        rest = self._lines[end.line][end.column :] if end.line < len(self._lines) else ""
        if _CUT_TEXT.match(rest) and not node.value.endswith(("?", ".", "!", "}}")):
            problem = f"on line {end.line + 1}, the text ends at '#', which starts a comment"
            raise ValueError(f"{problem}; put quotes around the text")


def read_file(path: Path) -> Any:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        if path.suffix.lower() == ".json":
            return json.loads(text, parse_float=Bare, object_pairs_hook=_without_repeats)
        return tomllib.loads(text, parse_float=Bare) if path.suffix.lower() == ".toml" else yaml.load(text, _Loader)
    except OSError as error:
        raise Refusal(f"cannot read the task {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Refusal(f"task {path} is not UTF-8 text (at byte {error.start + 1}); save it as UTF-8") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        hint = "; put quotes around a text that holds ': ' or starts with {{ or [" * isinstance(error, yaml.YAMLError)
        said = one_line(error).replace('in "<unicode string>", ', "at ")
        raise Refusal(f"task {path} cannot be read: {said}{hint}") from error
