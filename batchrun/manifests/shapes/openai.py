"""Turns a line of an OpenAI Batch file into a record of ours.

Each step takes the options that it understands out of the line's body. Any that is left at the end is an error, so
that no option is dropped in silence. `claim` is the entry point. Its `written` maps each of the metadata's names, in
lower case, to that name as it is written.
"""

import re
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import system_one
from batchrun.manifests.shapes.context import JobContext

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default at /v1/completions.
_REGEX_METACHARACTER = re.compile(r"[\\.+*?()|\[\]{}^$]")

# Our fields that hold token ids, with their names in a body.
_TOKEN_FIELDS = {"logit_bias": "logit_bias", "stop_token_ids": "stop_token_ids", "prompt_token_ids": "prompt"}
# Options that are settings of ours under the same name.
_SAME_NAME = {
    "chat_template_kwargs",
    "continue_final_message",
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "logprobs",
    "max_tokens",
    "min_p",
    "n",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "stop_token_ids",
    "temperature",
    "top_k",
    "top_p",
}
# Options that are settings of ours under another name.
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "guided_json": "json_schema",
    "guided_regex": "regex",
}
# Options that do not change the answer. They become metadata.
_NO_EFFECT = {
    "metadata",
    "model",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Options that we lack, with the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "background": [False],
    "best_of": [1],
    "echo": [False],
    "include": [[]],
    "length_penalty": [1],
    "min_tokens": [0],
    "modalities": [["text"]],
    "reasoning": [{"effort": "none"}],
    "reasoning_effort": ["none"],
    "skip_special_tokens": [True],
    "stream": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "truncation": ["disabled"],
}


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    """Move the body of a batch line into the fields. Return whether the record is such a line.

    `url` stays in the metadata, and so does what has no effect on the answer.
    """
    if "custom_id" not in written or written.keys().isdisjoint(("body", "url")):
        return False
    fields["id"] = metadata.pop(written["custom_id"])
    body = metadata.pop(written.get("body", ""), None)
    url = metadata.get(written.get("url", ""))
    if url not in (CHAT, COMPLETIONS, RESPONSES, system_one.URL):
        problem = values.bad("url", url, f"{CHAT} or {COMPLETIONS}").problem
        raise RowError(ErrorCode.UNSUPPORTED, "url", problem)
    if type(body) is not dict:
        raise values.bad("body", body, "an object")

    body = {folded(name): value for name, value in values.without_nulls(body).items()}
    if url == system_one.URL:
        _claim_system_one(body, fields, metadata)
    else:
        _claim_generation(url, body, fields, metadata, job)
    return True


def _claim_system_one(body: Fields, fields: Fields, metadata: Fields) -> None:
    if "state" not in body or type(body.get("questions")) is not dict:
        raise values.bad("body", body, "a state, and questions by their ids")
    for name in ("questions", "chat_template_kwargs"):
        if name in body:
            fields[name] = body.pop(name)
    metadata.update(body)
    system_one.claim_body(fields, metadata)


def _claim_generation(url: str, body: Fields, fields: Fields, metadata: Fields, job: JobContext) -> None:
    """Move a body for one of OpenAI's three URLs into the fields and the metadata."""
    for name in sorted(_NO_EFFECT & body.keys()):
        metadata[name] = body.pop(name)

    # A completion's prompt always gets the special tokens, and a chat has only those of its template.
    is_completion = url == COMPLETIONS
    if body.pop("add_special_tokens", is_completion) != is_completion:
        raise values.unsupported("body.add_special_tokens", "this value here")

    effort = None
    if is_completion:
        fields.update(_pop_prompt(body, job.defaults))
    else:
        if url == RESPONSES:
            _rewrite_as_chat(body)
        fields["messages"] = _pop_messages(body)
        if not job.earlier_rules:
            effort = _pop_reasoning_effort(body)
    fields.update(_settings_of(body))
    if effort:
        add_reasoning_effort(fields, effort, job.defaults)

    for name, name_in_body in _TOKEN_FIELDS.items():
        if fields.get(name):
            check_vocabulary(f"body.{name_in_body}", metadata.get("model"), job)
    job.add_service_defaults(fields)
    # Several replies are sampled, even under the earlier defaults.
    if fields.get("n", 1) != 1 and "temperature" not in job.defaults:
        fields.setdefault("temperature", 1.0)


def check_vocabulary(field: str, model: object, job: JobContext) -> None:
    """Raise RowError if the token ids in this field were written for another model, in which they mean other text."""
    if job.is_other_model(model):
        problem = (
            f"its token ids are those of {str(model)[:100]}, and would mean other text to the model that runs; "
            "remove them, or give this model's ids, and its name as the body's 'model'"
        )
        raise RowError(ErrorCode.UNSUPPORTED, field, problem)


def add_reasoning_effort(fields: Fields, effort: str, defaults: Fields) -> None:
    """Pass the effort to the chat template. As in vLLM, it also turns on a template that only has a switch."""
    default_variables = defaults.get("chat_template_kwargs") or {}
    variables = fields.get("chat_template_kwargs", default_variables)
    if type(variables) is dict:  # The setting's own check says what is wrong with anything else.
        fields["chat_template_kwargs"] = {"enable_thinking": True} | variables | {"reasoning_effort": effort}


def _pop_reasoning_effort(body: Fields) -> str | None:
    """Take the effort out of a body for a chat or a response. What stays in it is refused as an unknown option."""
    reasoning = body.get("reasoning")
    # A summary is only a view of the thought, which the output holds whole.
    if type(reasoning) is dict and values.without_nulls(reasoning).keys() <= {"effort", "summary"}:
        del body["reasoning"]
        if reasoning.get("effort") is not None:
            body.setdefault("reasoning_effort", reasoning["effort"])
    if body.get("reasoning_effort") in REASONING_EFFORTS:
        return body.pop("reasoning_effort")
    return None


def _rewrite_as_chat(body: Fields) -> None:
    """Rewrite a body for /v1/responses as one for /v1/chat/completions, in place."""
    turns = body.pop("input", None)
    if type(turns) is str:
        turns = [{"role": "user", "content": turns}]
    messages = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body.pop("instructions")})
    for turn in values.parts("body.input", turns):
        messages.append({name: value for name, value in turn.items() if name != "type"})
    body["messages"] = messages

    match body.pop("text", {}):
        case {"format": {"type": "json_schema", "schema": schema}, **others} if not any(others.values()):
            body["guided_json"] = schema
        case {"format": response_format, **others} if not any(others.values()):
            body["response_format"] = response_format
        case text_options if text_options:
            raise values.unsupported("body.text", "this form of it")


def _pop_messages(body: Fields) -> list[Fields]:
    """Take the messages out of a chat's body, and put the options that only a chat has into our form."""
    if "messages" not in body:
        raise RowError(ErrorCode.MISSING_FIELD, "body.messages", "nothing is asked; add it")
    top_logprobs = body.pop("top_logprobs", 0)
    if top_logprobs:
        if body.get("logprobs") is not True:
            raise RowError(ErrorCode.BAD_FIELD, "body.top_logprobs", "it needs logprobs; set that to true")
        body["logprobs"] = top_logprobs
    # vLLM needs both of these, but here the first implies the second.
    if body.get("continue_final_message") and body.get("add_generation_prompt") is False:
        del body["add_generation_prompt"]

    messages = []
    for message in values.messages("body.messages", body.pop("messages")):
        if message["role"] == "developer":
            message = message | {"role": "system"}
        messages.append(message)
    return messages


def _pop_prompt(body: Fields, defaults: Fields) -> Fields:
    """Take the prompt out of a body for /v1/completions, and return our fields for it."""
    prompt = body.pop("prompt", None)
    is_batch_of_one = type(prompt) is list and len(prompt) == 1 and type(prompt[0]) is not int
    if is_batch_of_one:
        prompt = prompt[0]
    max_tokens = defaults.get("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    if type(prompt) is str:
        return {"max_tokens": max_tokens, "prompt": prompt, "raw": True}
    if type(prompt) is list and set(map(type, prompt)) == {int}:
        return {"max_tokens": max_tokens, "prompt_token_ids": prompt}
    raise values.bad("body.prompt", prompt, "one text or one list of token ids, with a line for each prompt")


def _settings_of(body: Fields) -> Fields:
    """Return our settings for the options that are left in a body. Raise RowError for any that has none."""
    settings: Fields = {}
    for option, value in body.items():
        if option in _SAME_NAME:
            translated = {option: value}
        elif option in _RENAMED:
            translated = {_RENAMED[option]: value}
        elif option in ("response_format", "structured_outputs") and type(value) is dict:
            translated = constraint_of(option, values.without_nulls(value))
        elif value in _NEUTRAL_VALUES.get(option, ()):
            continue
        else:
            raise values.unsupported(f"body.{option}", "this option")

        for name, setting in translated.items():
            settings.setdefault(name, setting)
            if settings[name] != setting:
                problem = "another option says otherwise; keep only one of them"
                raise RowError(ErrorCode.BAD_FIELD, f"body.{option}", problem)
    return settings


def constraint_of(name: str, value: Fields) -> Fields:
    """Return our settings for the option `response_format` or `structured_outputs`."""
    match name, value:
        case "response_format", {"type": "text"}:
            return {}
        case "response_format", {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json_schema": schema}
        case "structured_outputs", {"json": schema, **others} if not others:
            return {"json_schema": schema}
        case "structured_outputs", {"regex": regex, **others} if not others:
            return {"regex": regex}
        case "structured_outputs", {"choice": [*texts], **others} if not others and set(map(type, texts)) == {str}:
            return {"regex": "|".join(_escaped_for_regex(text) for text in texts)}
    raise values.unsupported(f"body.{name}", "this form of it")


def _escaped_for_regex(text: str) -> str:
    """Put a backslash before each metacharacter. `re.escape` escapes more, and would give other request hashes."""
    return _REGEX_METACHARACTER.sub(r"\\\g<0>", text)
