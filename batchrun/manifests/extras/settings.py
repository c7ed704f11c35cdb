"""Settings under the names that other tools give them, and misspelt ones."""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from batchrun.core import values
from batchrun.core.errors import RowError
from batchrun.core.settings.checks import parse_json_or_text
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.manifests.extras.record import IN_A_TASK, Draft
from batchrun.manifests.fields import KNOWN_FIELDS
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import openai

# By their names without separators, so that maxTokens and max-tokens are found too.
_SYNONYMS = {name.replace("_", ""): name for name in RECORD_SETTINGS if "_" in name}
_SYNONYMS |= dict.fromkeys(("maxnewtokens", "maxcompletiontokens", "maxoutputtokens"), "max_tokens")
_SYNONYMS |= dict.fromkeys(("systemprompt", "systemmessage", "systeminstruction"), "system")
_SYNONYMS |= dict.fromkeys(("stopsequences", "stopstrings"), "stop")
_SYNONYMS |= {"norepeatngramsize": "no_repeat_ngram", "numreturnsequences": "n"}
_SYNONYMS |= {"guidedjson": "json_schema", "guidedregex": "regex"}
_TRANSLATED = ("dosample", "responseformat", "toplogprobs", "tools", "functions", "enablethinking", "reasoningeffort")
_GROUPS = ("samplingparams", "generationconfig", "generationkwargs", "genkwargs", "parameters", "options")
_MISSPELLABLE = sorted({*RECORD_SETTINGS, "document", "document_path", "choices"} - {"n", "raw"})
# These are near one of our names, and are common columns in their own right.
_OTHER_WORDS = ("speed", "seeds", "stops", "rotation", "choice", "logprob", "systems", "efforts", "documents")
_LEAST_LIKENESS = 0.85  # That of two names that differ by about one letter.


def may_be_setting(name: str) -> bool:
    """Return whether a field of this folded name needs a look at its value."""
    joined = _joined(name)
    return joined in _SYNONYMS or joined in _TRANSLATED or joined in _GROUPS or probably_meant(name) is not None


@lru_cache(maxsize=10_000)
def probably_meant(name: str) -> str | None:
    """Return the name of ours of which this one is a misspelling."""
    if name == "temp":
        return "temperature"
    if name in _OTHER_WORDS or name in KNOWN_FIELDS:
        return None
    for known in get_close_matches(name, _MISSPELLABLE, n=1, cutoff=_LEAST_LIKENESS):
        # A name like temperature_c, choice_a or seed2 says more than ours, and so means something else.
        if not re.search(r"([0-9]|[ _-][a-z]{1,2})$", name) or "_" in known:
            return known
    return None


def use_setting(draft: Draft, written: str, meant: str | None) -> None:
    """Apply the field if it is a setting by another name, and refuse it if it is only nearly one, namely `meant`."""
    joined = _joined(folded(written))
    value = draft.metadata[written]
    if value != value or value == "":
        return
    if joined in _SYNONYMS:
        name = _SYNONYMS[joined]
        _set(draft, written, name, _typed(name, value))
    elif joined in _TRANSLATED:
        _translate(draft, written, joined, _from_json(value))
    elif joined in _GROUPS:
        _refuse_group(draft, written, _from_json(value))
    elif meant and meant not in draft.fields and _would_fit(meant, value, draft):
        raise draft.refusal(f"the field '{written}' would have no effect", f"call it '{meant}'")


def refuse_task_keys(draft: Draft, is_of_job: bool) -> None:
    """Refuse a question that has a key which only a task takes. `is_of_job` says that --questions gave it."""
    for written, value in draft.metadata.items():
        name = folded(written)
        is_flag = name in OPTIONS and OPTIONS[name].group in ("request", "states") and name != "evidence"
        # In a dataset's own questions, `examples` may well be a note.
        is_key = name == "choices_from" or (is_of_job and name in ("descriptions", "examples", "head", "prior"))
        if value and (is_key or (is_flag and _passes(name, value))):
            raise draft.refusal(f"'{written}' would have no effect here", f"give it in {IN_A_TASK}")


def tools_in(value: Any) -> list[Any] | None:
    """Return the functions that a field describes. A list of mere names is something else."""
    tools = values.parsed_list(value)
    is_described = type(tools) is list and tools and all(type(tool) is dict for tool in tools)
    return tools if is_described else None


def _joined(name: str) -> str:
    return re.sub(r"[ _-]", "", name)


def _from_json(value: Any) -> Any:
    """Read a cell of CSV as the manual asks for a setting to be written there."""
    if type(value) is not str:
        return value
    return parse_json_or_text(value.lower() if value.lower() in ("true", "false") else value)


def _typed(name: str, value: Any) -> Any:
    if name == "stop":
        return values.parsed_list(value) if str(value).startswith("[") else value
    return value if OPTIONS[name].is_text else _from_json(value)


def _passes(name: str, value: Any) -> bool:
    try:
        OPTIONS[name].checked(value)
    except RowError:
        return False
    return True


def _would_fit(name: str, value: Any, draft: Draft) -> bool:
    if name not in RECORD_SETTINGS:
        return "question" in draft.fields or "questions" in draft.fields
    value = _typed(name, value)
    is_weather = name == "temperature" and type(value) in (int, float) and value > 2
    return _passes(name, value) and not is_weather


def _set(draft: Draft, written: str, name: str, value: Any) -> None:
    if name == "system" and _has_system_message(draft, value):
        return
    if draft.fields.setdefault(name, value) != value:
        raise draft.refusal(f"'{written}' and '{name}' disagree", "keep only one of them")


def _has_system_message(draft: Draft, text: Any) -> bool:
    """Return whether the prompt was already made with its system message, so that the field is only a copy."""
    match draft.fields:
        case {"messages": [{"role": "system" | "developer"}, *_]} | {"prompt_token_ids": _}:
            return True
    return type(text) is str and text in draft.text


def _translate(draft: Draft, written: str, joined: str, value: Any) -> None:
    fields = draft.fields
    if joined == "dosample" and value is False:
        fields["temperature"] = 0  # transformers then ignores the temperature.
    elif joined == "dosample" and value is True and "temperature" not in draft.defaults:
        fields.setdefault("temperature", 1.0)
    elif joined == "toplogprobs" and type(value) is int and fields.get("logprobs") is True:
        fields["logprobs"] = value
    elif joined == "responseformat" and type(value) is dict:
        for name, constraint in openai.constraint_of("response_format", values.without_nulls(value)).items():
            _set(draft, written, name, constraint)
    elif joined == "reasoningeffort" and value in openai.REASONING_EFFORTS:
        openai.add_reasoning_effort(fields, value, draft.defaults)
    elif joined == "enablethinking" and type(value) is bool:
        _add_template_variable(draft, "enable_thinking", value)
    elif joined == "tools" and tools_in(value):
        _add_template_variable(draft, "tools", tools_in(value))
    elif joined == "functions":  # OpenAI's earlier form of tools. A dataset of code may use the name for its own.
        functions = [function for function in tools_in(value) or [] if {"name", "parameters"} <= function.keys()]
        if functions:
            tools = [{"type": "function", "function": function} for function in functions]
            _add_template_variable(draft, "tools", tools)


def _add_template_variable(draft: Draft, name: str, value: Any) -> None:
    own: Fields = draft.fields.get("chat_template_kwargs", {})
    if type(own) is dict and own.get(name) is None:
        variables = own or draft.defaults.get("chat_template_kwargs") or {}
        draft.fields["chat_template_kwargs"] = variables | {name: value}


def _refuse_group(draft: Draft, written: str, value: Any) -> None:
    if type(value) is not dict:
        return
    names = [_SYNONYMS.get(_joined(folded(key)), folded(key)) for key in values.without_nulls(value)]
    unused = [name for name in names if name in RECORD_SETTINGS and name not in ("n", "system", *draft.fields)]
    if unused:
        problem = f"the settings in '{written}', such as {unused[0]}, would have no effect"
        raise draft.refusal(problem, "make them fields of the record itself")
