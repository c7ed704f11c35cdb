"""Reads the keys of a task file that stand for flags, and the paths among them. `file` calls it.

A `Bare` value is a text that had no quotes in the file, and so may stand for a number or a truth value.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchrun.core.remote import is_remote
from batchrun.core.settings import checks
from batchrun.core.settings.option import Option
from batchrun.tasks.syntax import Bare, as_text, as_typed

_PARSERS_OF_FILES = (checks.read_json, checks.read_json_text)  # Their settings take JSON, or the path of a file of it.
_YAML_TRUTH_VALUES = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def setting_value(option: Option, written: Any, folder: Path) -> Any:
    """Return a key's value as its flag would give it, with a path made absolute. The job checks it later."""
    if option.name == "manifest":
        paths = written if isinstance(written, list | tuple) else [written]
        return [absolute_path(folder, path) for path in as_text(paths)]
    if option.type is bool:
        written = _as_switch(written)
    if option.name == "chat_template_kwargs" and isinstance(written, Mapping):
        # A chat template would take the text "no" for true.
        written = {name: _as_switch(variable) for name, variable in written.items()}
    is_quoted_number = type(written) is str and written.replace(".", "", 1).isdecimal()
    if is_quoted_number and _takes_number(option):
        written = Bare(written)  # Quotes around a number change nothing.
    takes_text = option.is_text or option.check is checks.texts
    value = as_text(written) if takes_text else as_typed(written)
    if isinstance(value, str | os.PathLike) and _is_path(option, value, folder):
        return absolute_path(folder, value)
    return value


def absolute_path(folder: Path, path: Any) -> str:
    """Return the whole path for one that a task in this folder has. A URL stays as it is."""
    if is_remote(path):
        return str(path)
    return os.path.normpath(folder / os.path.expanduser(path))


def may_take_path(option: Option) -> bool:
    """Return whether the setting's value can be the path of a file or a folder."""
    return option.type is Path or option.check is checks.name_or_path or option.parse in _PARSERS_OF_FILES


def _is_path(option: Option, value: Any, folder: Path) -> bool:
    """Return whether this value of the setting is a path, and not inline JSON or a name on the hub."""
    if option.type is Path or option.parse in _PARSERS_OF_FILES:
        is_json = str(value).lstrip().startswith("{")
        return not is_json
    if option.check is checks.name_or_path:
        return (folder / value).exists() or str(value).startswith((".", "~"))
    return False


def _takes_number(option: Option) -> bool:
    return option.unbounded_type in (int, float) and option.parse is not checks.parse_size


def _as_switch(value: Any) -> Any:
    """Return YAML's other words for true and false as those two."""
    if isinstance(value, Bare):
        return Bare(_YAML_TRUTH_VALUES.get(value.lower(), value))
    return value
