"""Converts a line of an OpenAI Batch file, {"custom_id": ..., "url": ..., "body": {...}}, to batchrun's format.

`claim` is the entry point. It moves the request from a record's `metadata` (the keys that batchrun does not know) into
its `fields`, in place. Its argument `written` maps each metadata key in lower case to its original spelling.

Each step removes the options that it understands from the line's body. An option that no step understands is an error,
so none is dropped silently.
"""

import re
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import ECHO, EMBEDDING, KINDS
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import system_one
from batchrun.manifests.shapes.context import JobContext

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default at /v1/completions.
_REGEX_METACHARACTER = re.compile(r"[\\.+*?()|\[\]{}^$]")

# This maps each batchrun field that holds token ids to its name in an OpenAI body.
_TOKEN_FIELDS = {"logit_bias": "logit_bias", "stop_token_ids": "stop_token_ids", "prompt_token_ids": "prompt"}
# These options are batchrun settings of the same name.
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
    "prompt_logprobs",
    "repetition_penalty",
    "seed",
    "stop",
    "stop_token_ids",
    "temperature",
    "top_k",
    "top_p",
}
# These options are batchrun settings of another name.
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
# batchrun does not support these options, but accepts them with the listed values, which have no effect.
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

    `url` stays in the metadata. Options that do not affect the answer, such as `user`, are moved there too.
    """
    if "custom_id" not in written or written.keys().isdisjoint(("body", "url")):
        return False
    fields["id"] = metadata.pop(written["custom_id"])
    body = metadata.pop(written.get("body", ""), None)
    url = metadata.get(written.get("url", ""))
    if url not in (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, system_one.URL):
        problem = values.bad("url", url, f"{CHAT}, {COMPLETIONS}, {RESPONSES} or {EMBEDDINGS}").problem
        raise RowError(ErrorCode.UNSUPPORTED, "url", problem)
    if url == EMBEDDINGS and job.first_format < KINDS[EMBEDDING].first_format:  # It has stored an error row.
        raise RowError(ErrorCode.UNSUPPORTED, "url", "an earlier release began this output; give another --output")
    if type(body) is not dict:
        raise values.bad("body", body, "an object")

    body = {folded(name): value for name, value in values.without_nulls(body).items()}
    if url == system_one.URL:
        _claim_system_one(body, fields, metadata)
    elif url == EMBEDDINGS:
        _claim_embeddings(body, fields, metadata)
    else:
        _claim_generation(url, body, fields, metadata, job)
    return True


def _claim_system_one(body: Fields, fields: Fields, metadata: Fields) -> None:
    """Move a body for /v1/systemone, an endpoint of vLLM and SGLang, into the fields and the metadata."""
    if "state" not in body or type(body.get("questions")) is not dict:
        raise values.bad("body", body, "a state, and questions by their ids")
    for name in ("questions", "chat_template_kwargs"):
        if name in body:
            fields[name] = body.pop(name)
    metadata.update(body)
    system_one.claim_body(fields, metadata)


def _claim_embeddings(body: Fields, fields: Fields, metadata: Fields) -> None:
    """Move a body for /v1/embeddings into the fields and the metadata."""
    fields["kind"] = EMBEDDING
    texts = body.pop("input", None)
    if type(texts) is str:
        fields["prompt"] = texts
    elif type(texts) is list and set(map(type, texts)) == {str}:
        fields["texts"] = texts
    else:
        raise values.bad("body.input", texts, "a text or a list of texts")
    if body.get("encoding_format", "float") not in ("float", "base64"):
        raise values.bad("body.encoding_format", body["encoding_format"], "float or base64")
    for name, value in body.items():
        if name == "dimensions":
            fields[name] = value
        elif name in _NO_EFFECT or name == "encoding_format":  # The export writes the vectors in that format.
            metadata[name] = value
        else:
            raise values.unsupported(f"body.{name}", "this option")


def _claim_generation(url: str, body: Fields, fields: Fields, metadata: Fields, job: JobContext) -> None:
    """Move a body for one of OpenAI's three URLs that generate text into the fields and the metadata."""
    for name in sorted(_NO_EFFECT & body.keys()):
        metadata[name] = body.pop(name)

    # batchrun always adds special tokens to a completion's prompt, and never adds any beyond a chat's template. So
    # `add_special_tokens` may only be true for a completion, and only false for a chat.
    is_completion = url == COMPLETIONS
    add_special_tokens = body.pop("add_special_tokens", is_completion)
    if add_special_tokens != is_completion:
        raise values.unsupported("body.add_special_tokens", "this value here")

    effort = None
    if is_completion:
        fields.update(_pop_prompt(body, job.defaults))
        fields.update(_pop_echo(body))
    else:
        if url == RESPONSES:
            _rewrite_as_chat(body)
        fields["messages"] = _pop_messages(body)
        if not job.earlier_rules:  # Releases up to 0.3 did not support a reasoning effort.
            effort = _pop_reasoning_effort(body)
    fields.update(_settings_of(body))
    if effort:
        add_reasoning_effort(fields, effort, job.defaults)

    for name, name_in_body in _TOKEN_FIELDS.items():
        if fields.get(name):
            check_vocabulary(f"body.{name_in_body}", metadata.get("model"), job)
    job.add_service_defaults(fields)
    # A request for several replies needs sampling. `add_service_defaults` sets no temperature for an output folder
    # that release 0.3 or earlier created, so set it here.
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
    """Pass the reasoning effort to the chat template.

    As in vLLM, `enable_thinking` then defaults to true, for templates that have only an on/off switch for reasoning.
    """
    default_variables = defaults.get("chat_template_kwargs") or {}
    variables = fields.get("chat_template_kwargs", default_variables)
    if type(variables) is dict:  # Any other type is reported later, when the setting is validated.
        fields["chat_template_kwargs"] = {"enable_thinking": True} | variables | {"reasoning_effort": effort}


def _pop_reasoning_effort(body: Fields) -> str | None:
    """Remove and return the body's reasoning effort. A form that is not recognised stays, for `_settings_of`."""
    reasoning = body.get("reasoning")
    # `summary` can be ignored, because the results hold the full reasoning text.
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

    # `text.format` is the only supported key of `text`, so any others must be empty.
    match body.pop("text", {}):
        case {"format": {"type": "json_schema", "schema": schema}, **others} if not any(others.values()):
            body["guided_json"] = schema
        case {"format": response_format, **others} if not any(others.values()):
            body["response_format"] = response_format
        case text_options if text_options:
            raise values.unsupported("body.text", "this form of it")


def _pop_messages(body: Fields) -> list[Fields]:
    """Remove and return a chat body's messages. Also rewrite its chat-only options in place, in batchrun's form."""
    if "messages" not in body:
        raise RowError(ErrorCode.MISSING_FIELD, "body.messages", "nothing is asked; add it")
    top_logprobs = body.pop("top_logprobs", 0)
    if top_logprobs:
        if body.get("logprobs") is not True:
            raise RowError(ErrorCode.BAD_FIELD, "body.top_logprobs", "it needs logprobs; set that to true")
        body["logprobs"] = top_logprobs  # In batchrun, `logprobs` itself is the number of top tokens.
    # vLLM needs `add_generation_prompt: false` with `continue_final_message`. In batchrun that is implied.
    if body.get("continue_final_message") and body.get("add_generation_prompt") is False:
        del body["add_generation_prompt"]

    messages = []
    for message in values.messages("body.messages", body.pop("messages")):
        if message["role"] == "developer":
            message = message | {"role": "system"}
        messages.append(message)
    return messages


def _pop_prompt(body: Fields, defaults: Fields) -> Fields:
    """Take the prompt out of a body for /v1/completions, and return batchrun's fields for it."""
    prompt = body.pop("prompt", None)
    # OpenAI also accepts a list of prompts. A list of integers, however, is one prompt given as token ids.
    is_batch_of_one = type(prompt) is list and len(prompt) == 1 and type(prompt[0]) is not int
    if is_batch_of_one:
        prompt = prompt[0]
    max_tokens = defaults.get("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    if type(prompt) is str:
        return {"max_tokens": max_tokens, "prompt": prompt, "raw": True}
    if type(prompt) is list and set(map(type, prompt)) == {int}:
        return {"max_tokens": max_tokens, "prompt_token_ids": prompt}
    raise values.bad("body.prompt", prompt, "one text or one list of token ids, with a line for each prompt")


def _pop_echo(body: Fields) -> Fields:
    """Take `echo: true` out of a body for /v1/completions, and return batchrun's fields for it."""
    if body.get("echo") is not True:
        return {}
    del body["echo"]
    if "logprobs" in body:
        body.setdefault("prompt_logprobs", body["logprobs"])
    if type(body.get("max_tokens")) is not int or body["max_tokens"] != 0:
        return {"echoes": True}
    if body.get("n", 1) != 1:
        raise RowError(ErrorCode.BAD_FIELD, "body.n", "with max_tokens 0 there is nothing to sample; remove it")
    del body["max_tokens"]
    return {"echoes": True, "kind": ECHO}


def _settings_of(body: Fields) -> Fields:
    """Translate the body's remaining options to batchrun settings. Raise RowError for an unsupported one."""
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
            # Two options may map to one setting, like max_tokens and max_completion_tokens. They must then agree.
            settings.setdefault(name, setting)
            if settings[name] != setting:
                problem = "another option says otherwise; keep only one of them"
                raise RowError(ErrorCode.BAD_FIELD, f"body.{option}", problem)
    return settings


def constraint_of(name: str, value: Fields) -> Fields:
    """Return batchrun's settings for the option `response_format` or `structured_outputs`."""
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
    """Put a backslash before each metacharacter. `re.escape` escapes more, which would change stored request hashes."""
    return _REGEX_METACHARACTER.sub(r"\\\g<0>", text)
