"""A task's content: checked, with absolute paths, and in one form whichever way it was written."""

import os
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.core.settings import checks
from batchrun.core.settings.option import OPTIONS, Option
from batchrun.core.settings.table import Settings
from batchrun.manifests.record import Fields
from batchrun.tasks.syntax import Bare, as_text, as_typed, read_file

ROW_KEYS = ("id", "where", "document", "document_path", "images", "folder")
INPUT_KEYS = ("question", "prompt", "messages")
QUESTION_KEYS = (*INPUT_KEYS, "choices", "choices_from", "type", "gold", "tools", "examples", "head", "prior")
_NOT_IN_A_TASK = ("task", "questions", "document_field", "id_field")
_JOB_SETTINGS = {each.flag[2:].replace("-", "_"): each for each in OPTIONS.values()} | OPTIONS
_QUESTION_SETTINGS = [name for name, each in OPTIONS.items() if each.owner is Settings and each.group == "request"]
_READ_FROM_FILES = (checks.read_json, checks.read_json_text)
_YAML_TRUTHS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def read_task(path: Path) -> Fields:
    return checked_task(read_file(path), f"task {path}", path.absolute().parent)


def settings_in(task: Fields) -> Fields:
    """Those that stand for flags. A system message that is a template belongs to the questions."""
    return {name: value for name, value in task.items() if name in OPTIONS and name not in ("questions", "system")}


def checked_task(given: Any, where: str, folder: Path) -> Fields:
    """The result is itself a task. Its `questions` are by id, which is empty for a question at the top level."""
    if not isinstance(given, Mapping):
        raise Refusal(
            f"{where} must hold keys and values, like 'document:' and 'questions:'; `batchrun init` writes one"
        )
    known = {*ROW_KEYS, "unused", *QUESTION_KEYS, *_JOB_SETTINGS} - set(_NOT_IN_A_TASK) | {"questions"}
    top = _known_keys(given, known, where)
    alone = {name: top.pop(name) for name in QUESTION_KEYS if name in top}
    questions = top.pop("questions", None)
    if alone and questions is not None:
        raise Refusal(f"{where}: '{next(iter(alone))}' belongs under one of the questions; indent it there")
    task: Fields = {name: _text(top.pop(name), name, where) for name in ROW_KEYS if name in top}
    if "unused" in top:
        unused = top.pop("unused")
        task["unused"] = as_text(unused if isinstance(unused, list | tuple) else [unused])
    task["folder"] = str(folder := folder / task.get("folder", ""))
    task |= {_JOB_SETTINGS[name].name: _setting(_JOB_SETTINGS[name], value, folder) for name, value in top.items()}
    by_id = {"": alone} if alone else _by_id(questions, where)
    task["questions"] = {name: _question(each, place_of(where, name), folder) for name, each in by_id.items()}
    if "document" in task and "document_path" in task:
        raise Refusal(f"{where}: 'document' cannot go with 'document_path'; keep only one of them")
    for name in {"document", "document_path", "images"} & task.keys():
        if not any("question" in each for each in task["questions"].values()):
            raise Refusal(f"{where}: the model would never see '{name}', since only a 'question' is asked about it")
    return task


def with_relative_paths(task: Fields, folder: Path) -> Fields:
    """A checked task, as a file in that folder would have it. What lies outside it keeps its whole path."""
    task, base = dict(task), Path(task["folder"])
    if task.keys().isdisjoint(("document_path", "images")):  # Nothing else needs its `folder`.
        base = folder
    task["folder"] = os.path.relpath(base, folder)

    def relative(name: str, value: Any) -> Any:
        if name == "manifest":
            return [relative("from", each) for each in value]
        if name in ("questions", "examples") and type(value) is dict:
            inner = value.items() if name == "questions" else [("", value)]
            found = {key: {x: relative(x, y) for x, y in each.items()} for key, each in inner}
            return found if name == "questions" else found[""]
        is_path = name in ("from", "head") or (name in OPTIONS and _takes_path(OPTIONS[name]))
        return f"./{Path(value).relative_to(base)}" if is_path and Path(str(value)).is_relative_to(base) else value

    return {name: relative(name, value) for name, value in task.items() if (name, value) != ("folder", ".")}


def _takes_path(option: Option) -> bool:
    return option.type is Path or option.check is checks.name_or_path or option.parse in _READ_FROM_FILES


def place_of(where: str, question_id: str) -> str:
    return f"{where}, question '{question_id}'" if question_id else where


def _known_keys(given: Mapping[Any, Any], known: Collection[str], where: str) -> Fields:
    found: Fields = {}
    for written, value in given.items():
        name = str(written).strip().lower().replace("-", "_")
        if name in found:
            raise Refusal(f"{where}: the key '{written}' is there twice")
        if name not in known:
            nearest = get_close_matches({"options": "choices"}.get(name, name), sorted(known), 1, 0)[0]
            is_job_wide = name in OPTIONS and name not in _NOT_IN_A_TASK
            remedy = (
                "it holds for the whole job, so move it to the top" if is_job_wide else f"did you mean '{nearest}'?"
            )
            raise Refusal(f"{where}: '{written}' is not a key here; {remedy}")
        if value is not None and not (isinstance(value, Bare) and as_typed(value) is None):
            found[name] = value
    return found


def _by_id(questions: Any, where: str) -> Fields:
    if isinstance(questions, list):
        items = [dict(each) if isinstance(each, Mapping) else {"question": each} for each in questions]
        by_id = {as_text(each.pop("id", number)): each for number, each in enumerate(items, 1)}
        if len(by_id) < len(items):
            raise Refusal(f"{where}: two questions have the same id; ids must be unique")
        questions = by_id
    if not isinstance(questions, Mapping) or not questions:
        raise Refusal(f"{where} asks nothing; add 'questions', each under a name of its own")
    for name, value in questions.items():
        # A question may be called `type` or `reason`, but then it has more than one word.
        is_key = name in (*QUESTION_KEYS, *_QUESTION_SETTINGS) and name not in INPUT_KEYS
        if is_key and not isinstance(value, Mapping) and re.fullmatch(r"[\w.-]+", str(value), re.ASCII):
            raise Refusal(f"{where}: '{name}: {value}' would be asked as a question; indent it under a question's name")
    return {as_text(name): each for name, each in questions.items()}


def _question(given: Any, where: str, folder: Path) -> Fields:
    found = _known_keys(
        given if isinstance(given, Mapping) else {"question": given}, {*QUESTION_KEYS, *_QUESTION_SETTINGS}, where
    )
    if sum(name in found for name in INPUT_KEYS) != 1:
        raise Refusal(f"{where} needs exactly one of 'question', 'prompt' and 'messages'")
    if "choices" in found and "choices_from" in found:
        raise Refusal(f"{where}: 'choices' cannot go with 'choices_from'; keep only one of them")
    if "head" in found and "choices" not in found:
        raise Refusal(f"{where}: a 'head' needs the same 'choices' in every row; remove it")
    if "prior" in found and found.keys().isdisjoint(("choices", "choices_from")):
        raise Refusal(f"{where}: 'prior' corrects a decision; add 'choices', or remove it")
    if "examples" in found and "messages" in found:
        raise Refusal(f"{where}: 'examples' cannot go with 'messages'; write them there as turns")

    def checked(name: str, value: Any) -> Any:
        if name == "examples":
            return _examples(value, where, folder)
        if name == "head":
            return _beside(folder, _text(value, name, where))
        if name == "prior" and value not in ("batch", "none"):
            raise Refusal(f"{where}: 'prior' is {value}; give batch or none")
        if name not in QUESTION_KEYS:
            return _setting(OPTIONS[name], value, folder)
        is_structure = name in ("choices", "messages") and isinstance(value, list | tuple | dict)
        if name == "choices" and not is_structure:
            raise Refusal(f"{where}: 'choices' must be a list like [yes, no]; for a row's own, use 'choices_from'")
        if name == "choices" and isinstance(value, dict):
            return {as_text(key): None if as_typed(each) is None else as_text(each) for key, each in value.items()}
        if name == "tools" and isinstance(value, list):
            return as_typed(value)
        return as_text(value) if is_structure else _text(value, name, where)

    return {name: checked(name, value) for name, value in found.items()}


def _examples(value: Any, where: str, folder: Path) -> list[Fields] | Fields:
    """Rows, or the file that has them and how many to take."""
    if isinstance(value, list | tuple) and value and all(isinstance(each, Mapping) for each in value):
        return as_text([dict(each) for each in value])
    wanted = "a list of rows, or like {from: gold.csv, per_choice: 2}"
    given = {"from": value} if isinstance(value, str | os.PathLike) else value
    if not isinstance(given, Mapping):
        raise Refusal(f"{where}: 'examples' must be {wanted}")
    found = _known_keys(given, ("from", "per_choice", "n"), f"{where}, examples")
    counts: Fields = {name: as_typed(found[name]) for name in ("per_choice", "n") if name in found}
    if "from" not in found or len(counts) > 1 or any(type(each) is not int or each < 1 for each in counts.values()):
        raise Refusal(f"{where}: 'examples' needs 'from', and may have a count in 'per_choice' or in 'n'")
    return {"from": _beside(folder, _text(found["from"], "from", where)), **counts}


def _text(value: Any, name: str, where: str) -> str:
    if isinstance(value, list) and name in ("choices_from", "images") and all(isinstance(x, str) for x in value):
        return f"[{', '.join(value)}]"  # Without quotes, YAML takes the expression for a list.
    if isinstance(value, list | dict):
        raise Refusal(f"{where}: '{name}' must be text; put quotes around it")
    return as_text(value)


def _setting(option: Option, value: Any, folder: Path) -> Any:
    if option.type is bool:
        value = _as_switch(value)
    if option.name == "manifest":
        return [_beside(folder, each) for each in as_text(value if isinstance(value, list | tuple) else [value])]
    if option.name == "chat_template_kwargs" and isinstance(value, Mapping):  # As text, `no` would be true.
        value = {name: _as_switch(variable) for name, variable in value.items()}
    if type(value) is str and value.replace(".", "", 1).isdecimal() and _takes_number(option):
        value = Bare(value)  # Quotes around a number change nothing.
    value = as_text(value) if option.is_text or option.check is checks.texts else as_typed(value)
    if isinstance(value, str | os.PathLike):
        if option.type is Path or option.parse in _READ_FROM_FILES:
            return value if str(value).lstrip().startswith("{") else _beside(folder, value)
        if option.check is checks.name_or_path and ((folder / value).exists() or str(value).startswith((".", "~"))):
            return _beside(folder, value)
    return value


def _takes_number(option: Option) -> bool:
    kind = get_args(option.type)[0] if get_origin(option.type) is Annotated else option.type
    return kind in (int, float) and option.parse is not checks.parse_size


def _as_switch(value: Any) -> Any:
    """Return YAML's other words for true and false as those two."""
    return Bare(_YAML_TRUTHS.get(value.lower(), value)) if isinstance(value, Bare) else value


def _beside(folder: Path, path: Any) -> str:
    return str(path) if is_remote(path) else os.path.normpath(folder / os.path.expanduser(path))
