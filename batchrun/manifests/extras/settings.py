"""Applies settings that a record names as another tool would, like `max_new_tokens`, and refuses misspelt ones.

A "folded" name is trimmed and in lower case. A "joined" name has also lost its separators, so that maxTokens and
max-tokens match. "Our" names are batchrun's own.
"""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from batchrun.core import values
from batchrun.core.errors import RowError
from batchrun.core.settings.checks import parse_json_or_text
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.manifests.extras.record import IN_A_TASK, RecordInProgress
from batchrun.manifests.fields import KNOWN_FIELDS
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import openai

# Maps the joined name of an equivalent setting to our name. Our own names are here too, so that `topP` gives `top_p`.
_SYNONYMS = {name.replace("_", ""): name for name in RECORD_SETTINGS if "_" in name}
_SYNONYMS |= {
    "guidedjson": "json_schema",
    "guidedregex": "regex",
    "maxcompletiontokens": "max_tokens",
    "maxnewtokens": "max_tokens",
    "maxoutputtokens": "max_tokens",
    "norepeatngramsize": "no_repeat_ngram",
    "numreturnsequences": "n",
    "stopsequences": "stop",
    "stopstrings": "stop",
    "systeminstruction": "system",
    "systemmessage": "system",
    "systemprompt": "system",
}
# These settings need their values converted as well as their names. See `_translate`.
_TRANSLATED = ("dosample", "responseformat", "toplogprobs", "tools", "functions", "enablethinking", "reasoningeffort")
# Other tools nest their settings in objects with these names.
_GROUPS = ("samplingparams", "generationconfig", "generationkwargs", "genkwargs", "parameters", "options")

_SPELL_CHECKED_NAMES = sorted({*RECORD_SETTINGS, "document", "document_path", "choices"} - {"n", "raw"})
# These common column names resemble one of ours, but are not misspellings.
_LOOKALIKE_COLUMNS = ("speed", "seeds", "stops", "rotation", "choice", "logprob", "systems", "efforts", "documents")
_MIN_SIMILARITY = 0.85  # At this difflib ratio, two names differ by about one letter.
# A short suffix, as in temperature_c, choice_a or seed2, marks a different column rather than a misspelling.
_SHORT_SUFFIX = re.compile(r"([0-9]|[ _-][a-z]{1,2})$")
_MAX_SAMPLING_TEMPERATURE = 2  # A higher one is more likely the weather.

# These keys work only in a task file. A dataset may use them for its own notes, so they are refused only in the
# questions that come from --questions.
_AMBIGUOUS_TASK_KEYS = ("descriptions", "examples", "extract", "head", "prior")


def may_be_setting(name: str) -> bool:
    """Return whether this folded name suggests a setting, so that the field should be passed to `use_setting`."""
    joined_name = _joined(name)
    if joined_name in _SYNONYMS or joined_name in _TRANSLATED or joined_name in _GROUPS:
        return True
    return probably_meant(name) is not None


@lru_cache(maxsize=10_000)
def probably_meant(name: str) -> str | None:
    """Return the correct spelling if this name looks like a misspelling of one of ours, or else None."""
    if name == "temp":
        return "temperature"
    if name in _LOOKALIKE_COLUMNS or name in KNOWN_FIELDS:
        return None
    close_names = get_close_matches(name, _SPELL_CHECKED_NAMES, n=1, cutoff=_MIN_SIMILARITY)
    if not close_names:
        return None
    (our_name,) = close_names
    # Our names with an underscore are exempt, since some of them end in such a suffix themselves, like top_p.
    if _SHORT_SUFFIX.search(name) and "_" not in our_name:
        return None
    return our_name


def use_setting(record: RecordInProgress, written_name: str, meant: str | None) -> None:
    """Apply the field if it is a setting by another name. Refuse it if it seems to be a misspelling of `meant`."""
    joined_name = _joined(folded(written_name))
    value = record.metadata[written_name]
    is_nan = value != value  # pandas writes a missing value as NaN.
    if is_nan or value == "":
        return
    if joined_name in _SYNONYMS:
        name = _SYNONYMS[joined_name]
        _set(record, written_name, name, _as_value_of(name, value))
    elif joined_name in _TRANSLATED:
        _translate(record, written_name, joined_name, _from_json(value))
    elif joined_name in _GROUPS:
        _refuse_group(record, written_name, _from_json(value))
    elif meant and meant not in record.fields and _is_plausible_value(meant, value, record):
        raise record.refusal(f"the field '{written_name}' would have no effect", f"call it '{meant}'")


def refuse_task_keys(record: RecordInProgress, is_of_job: bool) -> None:
    """Refuse a question with a key that works only in a task file.

    `is_of_job` is True if the question came from --questions, and False if it came from a record of the manifest.
    """
    for written_name, value in record.metadata.items():
        if value and _is_task_key(folded(written_name), value, is_of_job):
            raise record.refusal(f"'{written_name}' would have no effect here", f"give it in {IN_A_TASK}")


def _is_task_key(name: str, value: Any, is_of_job: bool) -> bool:
    if name in ("choices_from", "if") or (is_of_job and name in _AMBIGUOUS_TASK_KEYS):
        return True
    # In a task file, a question may also set the flags of these two groups. `evidence` is one of them, but is
    # allowed here because many datasets have a field of that name.
    is_flag = name in OPTIONS and OPTIONS[name].group in ("request", "states") and name != "evidence"
    return is_flag and _is_valid(name, value)


def tools_in(value: Any) -> list[Any] | None:
    """Return the value as a list of tool definitions (objects), or None for anything else, such as a list of names."""
    tools = values.parsed_list(value)
    if type(tools) is list and tools and all(type(tool) is dict for tool in tools):
        return tools
    return None


def _joined(name: str) -> str:
    return re.sub(r"[ _-]", "", name)


def _from_json(value: Any) -> Any:
    """Parse a string, such as a CSV cell, as JSON if possible. Return any other value unchanged."""
    if type(value) is not str:
        return value
    if value.lower() in ("true", "false"):  # A spreadsheet writes TRUE.
        value = value.lower()
    return parse_json_or_text(value)


def _as_value_of(name: str, value: Any) -> Any:
    """Convert a field's value, which may be the text of a CSV cell, to the type of the setting `name`."""
    if name == "stop":
        is_list = str(value).startswith("[")
        return values.parsed_list(value) if is_list else value
    if OPTIONS[name].is_text:
        return value
    return _from_json(value)


def _is_valid(name: str, value: Any) -> bool:
    try:
        OPTIONS[name].checked(value)
    except RowError:
        return False
    return True


def _is_plausible_value(name: str, value: Any, record: RecordInProgress) -> bool:
    """Return whether the value would make sense for our field `name`."""
    if name not in RECORD_SETTINGS:  # It is `document`, `document_path` or `choices`, which need a question.
        return "question" in record.fields or "questions" in record.fields
    value = _as_value_of(name, value)
    if name == "temperature" and type(value) in (int, float) and value > _MAX_SAMPLING_TEMPERATURE:
        return False
    return _is_valid(name, value)


def _set(record: RecordInProgress, written_name: str, name: str, value: Any) -> None:
    """Set one of our fields, and refuse the run if it has another value already."""
    if name == "system" and _has_system_message(record, value):
        return
    record.fields.setdefault(name, value)
    if record.fields[name] != value:
        raise record.refusal(f"'{written_name}' and '{name}' disagree", "keep only one of them")


def _has_system_message(record: RecordInProgress, text: Any) -> bool:
    """Return whether the prompt already includes a system message, so that `text` must not be added again."""
    if "prompt_token_ids" in record.fields:
        return True
    match record.fields.get("messages"):
        case [{"role": "system" | "developer"}, *_]:
            return True
    return type(text) is str and text in record.text


def _translate(record: RecordInProgress, written_name: str, joined_name: str, value: Any) -> None:
    """Apply one of the `_TRANSLATED` settings.

    A value of an unexpected type shows that the field is not a setting after all, so it is left as metadata.
    """
    fields = record.fields
    if joined_name == "dosample":
        if value is False:
            fields["temperature"] = 0  # transformers then ignores the temperature.
        elif value is True and "temperature" not in record.defaults:
            fields.setdefault("temperature", 1.0)
    elif joined_name == "toplogprobs":
        if type(value) is int and fields.get("logprobs") is True:
            fields["logprobs"] = value
    elif joined_name == "responseformat":
        if type(value) is dict:
            constraints = openai.constraint_of("response_format", values.without_nulls(value))
            for name, constraint in constraints.items():
                _set(record, written_name, name, constraint)
    elif joined_name == "reasoningeffort":
        if value in openai.REASONING_EFFORTS:
            openai.add_reasoning_effort(fields, value, record.defaults)
    elif joined_name == "enablethinking":
        if type(value) is bool:
            _add_template_variable(record, "enable_thinking", value)
    else:  # The name is "tools" or "functions".
        tools = tools_in(value) if joined_name == "tools" else _functions_as_tools(value)
        if tools:
            _add_template_variable(record, "tools", tools)


def _functions_as_tools(value: Any) -> list[Fields]:
    """Convert OpenAI's legacy `functions` field to the `tools` format.

    Items without a name and parameters are skipped, since a dataset of code may use `functions` for something else.
    """
    functions = tools_in(value) or []
    return [
        {"type": "function", "function": function}
        for function in functions
        if "name" in function and "parameters" in function
    ]


def _add_template_variable(record: RecordInProgress, name: str, value: Any) -> None:
    """Pass a variable to the chat template, unless the record's `chat_template_kwargs` has it."""
    record_variables: Fields = record.fields.get("chat_template_kwargs", {})
    if type(record_variables) is dict and record_variables.get(name) is None:
        variables = record_variables or record.defaults.get("chat_template_kwargs") or {}
        record.fields["chat_template_kwargs"] = variables | {name: value}


def _refuse_group(record: RecordInProgress, written_name: str, value: Any) -> None:
    """Refuse an object like `sampling_params` if it holds a setting that the record itself lacks."""
    if type(value) is not dict:
        return
    for key in values.without_nulls(value):
        name = _SYNONYMS.get(_joined(folded(key)), folded(key))
        is_too_common = name in ("n", "system")  # In an object like `parameters`, these could mean anything.
        if name in RECORD_SETTINGS and not is_too_common and name not in record.fields:
            problem = f"the settings in '{written_name}', such as {name}, would have no effect"
            raise record.refusal(problem, "make them fields of the record itself")
