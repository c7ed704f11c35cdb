"""The settings that a flag, a record or a question can give."""

from collections.abc import Callable
from functools import partial
from typing import Any

from batchrun.manifests import values

# Arguments of transformers' apply_chat_template, which would never reach the template as variables.
_NOT_TEMPLATE_VARIABLES = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "max_length", "messages"),
    *("padding", "return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize", "tokenizer_kwargs"),
    "truncation",
}


def _top_k(field: str, value: Any) -> int:
    return max(values.integer(field, value, least=-1), 0)  # vLLM writes -1 for off.


def _top_p(field: str, value: Any) -> float:
    wanted = "a number above 0 and at most 1"
    if value == 0:
        raise values.bad(field, value, wanted)
    return values.number(field, value, wanted, most=1)


def _stop(field: str, value: Any) -> tuple[str, ...]:
    return tuple(values.filled_text(field, each) for each in (value if isinstance(value, list | tuple) else [value]))


def _template_variables(field: str, value: Any) -> dict[str, Any] | None:
    if type(value) is not dict or not all(type(name) is str for name in value):
        raise values.bad(field, value, 'an object like {"enable_thinking": true}')
    variables = values.without_nulls(value)
    if reserved := sorted(_NOT_TEMPLATE_VARIABLES & variables.keys()):
        raise values.unsupported(field, f"'{reserved[0]}', which is not a template variable")
    return variables or None


SETTINGS: dict[str, Callable[[str, Any], Any]] = {
    "system": values.text,
    "raw": values.boolean,
    "chat_template_kwargs": _template_variables,
    "max_tokens": partial(values.integer, least=1),
    "temperature": partial(values.number, wanted="a number of at least 0"),
    "top_k": _top_k,
    "top_p": _top_p,
    "stop": _stop,
    "seed": values.integer,
    "effort": partial(values.one_of, allowed=("low", "high", "auto")),
    "escalate_below": partial(values.number, wanted="a probability, from 0 to 1", most=1),
}

# These are not fields of a record, where `evidence`, say, is more likely to be the user's own column.
FLAG_SETTINGS = ("evidence", "tap_layers", "tap_norm")

# Reserved names, with the values that ask for nothing. Any other value is refused, never ignored.
UNSUPPORTED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "min_p": (0,),
    "repetition_penalty": (0, 1),
    "no_repeat_ngram": (0,),
    "guidance": (1,),
    "n": (1,),
    "scoring": ("letter",),
    "rotations": (1,),
    "json_schema": (),
    "regex": (),
    "logprobs": (False,),
    "stop_token_ids": ([],),
    "ignore_eos": (False,),
}

SETTING_NAMES = frozenset((*SETTINGS, *UNSUPPORTED_SETTINGS))


def checked_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """The settings among `fields`, whose names are in lower case."""
    settings = {}
    for name, value in fields.items():
        if check := SETTINGS.get(name):
            settings[name] = check(name, value)
        elif name in UNSUPPORTED_SETTINGS and value not in UNSUPPORTED_SETTINGS[name]:
            raise values.unsupported(name, f"the value {value!r:.60} for this setting")
    return settings
