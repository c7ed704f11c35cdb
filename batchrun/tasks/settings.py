"""Converts the task file's keys that correspond to command-line flags, and resolves their paths. `file.py` calls this.

A `Bare` value is a string that was unquoted in the file, so it may represent a number or a boolean.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchrun.core.remote import is_remote
from batchrun.core.settings import checks
from batchrun.core.settings.option import Option
from batchrun.tasks.syntax import Bare, as_text, as_typed

# A setting with one of these parsers takes either inline JSON or the path of a JSON file.
_JSON_PARSERS = (checks.read_json, checks.read_json_text)
_YAML_TRUTH_VALUES = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def setting_value(option: Option, written: Any, folder: Path) -> Any:
    """Convert a value as written in the task file to what the flag would give, making paths absolute.

    `folder` is the task file's folder. The value is not validated here, since the job does that later.
    """
    if option.name == "manifest":
        paths = written if isinstance(written, list | tuple) else [written]
        return [absolute_path(folder, path) for path in as_text(paths)]
    if option.type is bool:
        written = _normalise_boolean(written)
    if option.name == "chat_template_kwargs" and isinstance(written, Mapping):
        # The string "no" would be truthy in a chat template, so convert it to a boolean.
        written = {name: _normalise_boolean(variable) for name, variable in written.items()}
    is_quoted_number = type(written) is str and written.replace(".", "", 1).isdecimal()
    if is_quoted_number and _takes_number(option):
        written = Bare(written)  # Treat "0.5" like 0.5.
    takes_text = option.is_text or option.check is checks.texts
    value = as_text(written) if takes_text else as_typed(written)
    if isinstance(value, str | os.PathLike) and _is_path(option, value, folder):
        return absolute_path(folder, value)
    return value


def absolute_path(folder: Path, path: Any) -> str:
    """Resolve a path relative to the task file's folder. A URL is returned unchanged."""
    if is_remote(path):
        return str(path)
    return os.path.normpath(folder / os.path.expanduser(path))


def may_take_path(option: Option) -> bool:
    """Return whether the setting's value can be the path of a file or a folder."""
    return option.type is Path or option.check is checks.name_or_path or option.parse in _JSON_PARSERS


def _is_path(option: Option, value: Any, folder: Path) -> bool:
    """Return whether the value is a path, rather than inline JSON or a name on the Hugging Face Hub."""
    if option.type is Path or option.parse in _JSON_PARSERS:
        is_json = str(value).lstrip().startswith("{")
        return not is_json
    if option.check is checks.name_or_path:
        return (folder / value).exists() or str(value).startswith((".", "~"))
    return False


def _takes_number(option: Option) -> bool:
    """Return whether the setting is a plain number. A size is stored as one too, but is parsed from text like 2GB."""
    return option.unbounded_type in (int, float) and option.parse is not checks.parse_size


def _normalise_boolean(value: Any) -> Any:
    """Replace an unquoted yes or on with true, and an unquoted no or off with false."""
    if isinstance(value, Bare):
        return Bare(_YAML_TRUTH_VALUES.get(value.lower(), value))
    return value
