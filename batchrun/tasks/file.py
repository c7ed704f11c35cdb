"""Reads a YAML, TOML or JSON task file into a validated `Task`, and converts a `Task` back into a file's content.

The valid keys are the fields of `Task` and `Question`, and the names of settings. They are checked here rather than by
msgspec, so that an error message can suggest the nearest key or say where a key belongs.

Throughout, `where` names the task or the question in error messages, and `written` is a raw value from the file. An
unquoted value arrives as a `Bare` string (see `syntax.py`), so that `no` or `007` keeps its spelling. `as_text` then
makes it a plain string, and `as_typed` makes it a number, a boolean or None if it looks like one.
"""

import os
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal
from batchrun.core.extraction import checked_rule
from batchrun.core.kinds import ENCODER_KINDS, LOGLIKELIHOOD, PERPLEXITY, kind_named_by
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import Settings
from batchrun.manifests.record import Fields
from batchrun.tasks.promises import PROMISE_KEYS, check_promised_options, promise_value
from batchrun.tasks.settings import absolute_path, may_take_path, setting_value
from batchrun.tasks.syntax import Bare, as_text, as_typed, read_file
from batchrun.tasks.task import QUESTION_KEYS, TASK_KEYS, ExampleFile, Question, Task, field_of, place_of

# A question has exactly one of these keys, unless its kind can read the document alone.
_INPUT_KEYS = ("question", "prompt", "messages", "context")
_KINDS_OF_A_DOCUMENT = (*ENCODER_KINDS, PERPLEXITY)
_KEYS_NOT_FOR_NAMED_KINDS = ("examples", "head", "tools")
_DOCUMENT_KEYS = ("document", "document_path", "images")
_FLAGS_NOT_IN_A_TASK = ("task", "questions", "document_field", "id_field")
# A setting's key may be its name or its command-line flag, where the two differ.
_SETTINGS_BY_FLAG = {option.flag.removeprefix("--").replace("-", "_"): option for option in OPTIONS.values()}
_JOB_SETTINGS = _SETTINGS_BY_FLAG | OPTIONS
_QUESTION_SETTINGS = [
    name for name, option in OPTIONS.items() if option.owner is Settings and option.group == "request"
]
_KEYS_OF_A_TASK = {*TASK_KEYS, *QUESTION_KEYS, *_JOB_SETTINGS}.difference(_FLAGS_NOT_IN_A_TASK) | {"questions"}
_KEYS_OF_A_QUESTION = {*QUESTION_KEYS, *_QUESTION_SETTINGS}
_COMMONLY_MISTAKEN_KEYS = {"options": "choices"}  # This maps a common mistake to the key to suggest.
_ONE_WORD = re.compile(r"[\w.-]+", re.ASCII)


def read_task(path: Path) -> Task:
    """Return the task in a YAML, TOML or JSON file."""
    return checked_task(read_file(path), f"task {path}", path.absolute().parent)


def checked_task(content: Any, where: str, folder: Path) -> Task:
    """Validate a file's parsed content and return its task, or raise Refusal. Paths are relative to `folder`."""
    if not isinstance(content, Mapping):
        raise Refusal(
            f"{where} must hold keys and values, like 'document:' and 'questions:'; `batchrun init` writes one"
        )
    keys = _known_keys(content, _KEYS_OF_A_TASK, where)
    top_level_question = {key: keys.pop(key) for key in QUESTION_KEYS if _is_of_question(key, keys)}
    listed_questions = keys.pop("questions", None)
    if top_level_question and listed_questions is not None:
        first_key = next(iter(top_level_question))
        raise Refusal(f"{where}: '{first_key}' belongs under one of the questions; indent it there")

    task_fields = {key: _task_key_value(key, keys.pop(key), where) for key in TASK_KEYS if key in keys}
    folder = folder / task_fields.pop("folder", "")
    settings = {}
    for key, written in keys.items():  # All other keys have been popped, so only settings are left.
        option = _JOB_SETTINGS[key]
        settings[option.name] = setting_value(option, written, folder)

    # A question at the top level of the file has the empty id.
    by_id = {"": top_level_question} if top_level_question else _questions_by_id(listed_questions, where)
    questions = {
        question_id: _checked_question(written, place_of(where, question_id), folder)
        for question_id, written in by_id.items()
    }
    task = Task(**task_fields, folder=str(folder), settings=settings, questions=questions)
    _refuse_unseen_document(task, where)
    return task


def _is_of_question(key: str, top_level_keys: Fields) -> bool:
    """Return whether the top level has this key of a question. Two such keys are also names of the job's settings."""
    if key == "precision":  # `precision: bf16` is the job's, and `precision: {spam: 0.9}` is a question's.
        return isinstance(top_level_keys.get(key), Mapping)
    return key in top_level_keys and key != "agreement"


def content_for_folder(task: Task, folder: Path) -> Fields:
    """Return the content of a task file that is to be saved in `folder`.

    Paths inside the task's base folder become relative to it, and all other paths stay absolute.
    """
    # The task keeps its original base folder only if its rows name documents or images, which may be looked up there.
    base = Path(task.folder) if task.reads_files else folder
    portable = task.replace(
        folder=os.path.relpath(base, folder),
        settings=_with_relative_settings(task.settings, base),
        questions={name: _with_relative_paths(question, base) for name, question in task.questions.items()},
    )
    content = portable.to_dict()
    if portable.folder == ".":
        del content["folder"]
    if "" in task.questions:  # The keys of a question without an id go at the top level.
        questions = content.pop("questions")
        content |= questions[""]
    return content


def _with_relative_paths(question: Question, base: Path) -> Question:
    question = question.replace(settings=_with_relative_settings(question.settings, base))
    if question.head is not None:
        question = question.replace(head=_relative_path(question.head, base))
    examples = question.examples
    if isinstance(examples, ExampleFile):
        path = _relative_path(examples.path, base)
        question = question.replace(examples=ExampleFile(path, examples.per_choice, examples.n))
    return question


def _with_relative_settings(settings: Fields, base: Path) -> Fields:
    relative = dict(settings)
    for name, value in settings.items():
        if name == "manifest":
            relative[name] = [_relative_path(path, base) for path in value]
        elif may_take_path(OPTIONS[name]):
            relative[name] = _relative_path(value, base)
    return relative


def _relative_path(value: Any, base: Path) -> Any:
    """Return a path below `base` as a relative one, and any other value as it is."""
    if Path(str(value)).is_relative_to(base):
        return f"./{Path(value).relative_to(base)}"
    return value


def _known_keys(content: Mapping[Any, Any], known: Collection[str], where: str) -> Fields:
    """Normalise the keys to lower case with underscores, and drop null values. Refuse unknown and duplicate keys."""
    keys: Fields = {}
    for written, value in content.items():
        key = str(written).strip().lower().replace("-", "_")
        if key in keys:
            raise Refusal(f"{where}: the key '{written}' is there twice")
        if key not in known:
            raise Refusal(f"{where}: '{written}' is not a key here; {_remedy_for_unknown_key(key, known)}")
        is_null = value is None or (isinstance(value, Bare) and as_typed(value) is None)
        if is_null and key == "if":
            raise Refusal(f"{where}: 'if' is empty; write a condition, or remove it")
        if not is_null:
            keys[key] = value
    return keys


def _remedy_for_unknown_key(key: str, known: Collection[str]) -> str:
    if key in OPTIONS and key not in _FLAGS_NOT_IN_A_TASK:
        return "it holds for the whole job, so move it to the top"
    (nearest,) = get_close_matches(_COMMONLY_MISTAKEN_KEYS.get(key, key), sorted(known), n=1, cutoff=0)
    return f"did you mean '{nearest}'?"


def _task_key_value(key: str, written: Any, where: str) -> Any:
    """Return the value of a top-level key that is neither a setting nor part of a question, such as `document`."""
    if key == "unused":
        columns = written if isinstance(written, list | tuple) else [written]
        return as_text(columns)
    return _text(written, key, where)


def _refuse_unseen_document(task: Task, where: str) -> None:
    """Refuse a task that has two documents, or a document that no question is about."""
    if task.document is not None and task.document_path is not None:
        raise Refusal(f"{where}: 'document' cannot go with 'document_path'; keep only one of them")
    if any(question.is_about_document for question in task.questions.values()):
        return
    for key in _DOCUMENT_KEYS:
        if getattr(task, key) is not None:
            raise Refusal(f"{where}: the model would never see '{key}', since only a 'question' is asked about it")


def _questions_by_id(questions: Any, where: str) -> Fields:
    """Return the questions as they were written, by id. They may have been a list or a mapping."""
    if isinstance(questions, list):
        questions = _listed_questions_by_id(questions, where)
    if not isinstance(questions, Mapping) or not questions:
        raise Refusal(f"{where} asks nothing; add 'questions', each under a name of its own")
    for name, value in questions.items():
        # Directly under `questions`, `type: ordered` is a question's key that was not indented far enough, whereas
        # `type: What type is it?` is a real question whose id is "type".
        is_key = name in _KEYS_OF_A_QUESTION and name not in _INPUT_KEYS
        if is_key and not isinstance(value, Mapping) and _ONE_WORD.fullmatch(str(value)):
            raise Refusal(f"{where}: '{name}: {value}' would be asked as a question; indent it under a question's name")
    return {as_text(name): value for name, value in questions.items()}


def _listed_questions_by_id(items: list[Any], where: str) -> Fields:
    by_id = {}
    for number, item in enumerate(items, 1):
        keys = dict(item) if isinstance(item, Mapping) else {"question": item}
        question_id = as_text(keys.pop("id", number))
        by_id[question_id] = keys
    if len(by_id) < len(items):
        raise Refusal(f"{where}: two questions have the same id; ids must be unique")
    return by_id


def _checked_question(written: Any, where: str, folder: Path) -> Question:
    """Validate and return a question, which was written either as a mapping of keys or as just its text."""
    content = written if isinstance(written, Mapping) else {"question": written}
    keys = _known_keys(content, _KEYS_OF_A_QUESTION, where)
    _refuse_conflicting_keys(keys, where)
    values: Fields = {}
    settings: Fields = {}
    for key, value in keys.items():
        if key in QUESTION_KEYS:
            values[field_of(key)] = _question_value(key, value, where, folder)
        else:
            settings[key] = setting_value(OPTIONS[key], value, folder)
    question = Question(**values, settings=settings)
    check_promised_options(question, where)
    return question


def _refuse_conflicting_keys(keys: Fields, where: str) -> None:
    input_keys = [key for key in _INPUT_KEYS if key in keys]
    kind = kind_named_by(as_text(keys["type"])) if "type" in keys else None
    if "continuation" in keys and "type" not in keys:
        kind = LOGLIKELIHOOD
    for key in _KEYS_NOT_FOR_NAMED_KINDS:
        if kind and key in keys:
            raise Refusal(f"{where}: '{key}' has no effect on the type {kind}; remove it")
    if ("continuation" in keys) != (kind == LOGLIKELIHOOD):
        raise Refusal(f"{where}: a 'continuation' and the type {LOGLIKELIHOOD} go together; give both, or no 'type'")
    if "context" in keys and kind != LOGLIKELIHOOD:
        raise Refusal(f"{where}: a 'context' needs a 'continuation' to score; to ask about a text, use 'document'")
    if len(input_keys) > 1 or not (input_keys or kind in _KINDS_OF_A_DOCUMENT):
        raise Refusal(f"{where} needs exactly one of 'question', 'prompt' and 'messages'")
    if "choices" in keys and "choices_from" in keys:
        raise Refusal(f"{where}: 'choices' cannot go with 'choices_from'; keep only one of them")
    if "head" in keys and "choices" not in keys:
        raise Refusal(f"{where}: a 'head' needs the same 'choices' in every row; remove it")
    if "prior" in keys and "choices" not in keys and "choices_from" not in keys:
        raise Refusal(f"{where}: 'prior' corrects a decision; add 'choices', or remove it")
    if "extract" in keys and (kind or "choices" in keys or "choices_from" in keys):
        raise Refusal(f"{where}: 'extract' finds the answer in a generated text, and this question has none; remove it")
    if "examples" in keys and "messages" in keys:
        raise Refusal(f"{where}: 'examples' cannot go with 'messages'; write them there as turns")


def _question_value(key: str, written: Any, where: str, folder: Path) -> Any:
    """Validate and convert a raw value for the `Question` field named `key`."""
    if key == "examples":
        return _examples(written, where, folder)
    if key == "choices":
        return _choices(written, where)
    if key in PROMISE_KEYS:
        return promise_value(key, written, where)
    if key == "extract":
        try:
            return checked_rule(_text(written, key, where))
        except ValueError as error:
            raise Refusal(f"{where}: 'extract': {error}") from error
    if key == "head":
        return absolute_path(folder, _text(written, key, where))
    if key == "prior" and written not in ("batch", "none"):
        raise Refusal(f"{where}: 'prior' is {written}; give batch or none")
    if key == "tools" and isinstance(written, list):
        return as_typed(written)
    if key == "messages" and isinstance(written, list | tuple | dict):
        return as_text(written)
    return _text(written, key, where)


def _choices(written: Any, where: str) -> list[Any] | Fields:
    """Return the options, either as a list or as a dict that maps each option to its description or None."""
    if isinstance(written, list | tuple):
        return as_text(written)
    if not isinstance(written, dict):
        raise Refusal(f"{where}: 'choices' must be a list like [yes, no]; for a row's own, use 'choices_from'")
    return {
        as_text(option): None if as_typed(description) is None else as_text(description)
        for option, description in written.items()
    }


def _examples(written: Any, where: str, folder: Path) -> list[Fields] | ExampleFile:
    """Return the few-shot examples: either rows that are listed inline, or a file and how many rows to take from it."""
    is_list = isinstance(written, list | tuple) and len(written) > 0
    if is_list and all(isinstance(row, Mapping) for row in written):
        return as_text([dict(row) for row in written])
    content = {"from": written} if isinstance(written, str | os.PathLike) else written
    if not isinstance(content, Mapping):
        raise Refusal(f"{where}: 'examples' must be a list of rows, or like {{from: gold.csv, per_choice: 2}}")
    keys = _known_keys(content, ("from", "per_choice", "n"), f"{where}, examples")
    counts = {key: as_typed(keys[key]) for key in ("per_choice", "n") if key in keys}
    are_counts_valid = len(counts) <= 1 and all(type(count) is int and count >= 1 for count in counts.values())
    if "from" not in keys or not are_counts_valid:
        raise Refusal(f"{where}: 'examples' needs 'from', and may have a count in 'per_choice' or in 'n'")
    path = _text(keys["from"], "from", where)
    return ExampleFile(absolute_path(folder, path), **counts)


def _text(written: Any, key: str, where: str) -> str:
    """Return the value of a key that takes a text, a template or an expression."""
    is_list_of_texts = isinstance(written, list) and all(isinstance(item, str) for item in written)
    if is_list_of_texts and key in ("choices_from", "images"):
        # YAML parses the unquoted Jinja expression [a, b] as a list, so turn it back into the expression.
        return f"[{', '.join(written)}]"
    if isinstance(written, list | dict):
        raise Refusal(f"{where}: '{key}' must be text; put quotes around it")
    return as_text(written)
