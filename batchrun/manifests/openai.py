"""Turns a line of an OpenAI Batch file into a record of ours."""

import re
from typing import Any

from batchrun import values
from batchrun.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, folded

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_COMPLETION_TOKENS = 16
_SAME = {
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "n", "repetition_penalty"),
    *("stop_token_ids", "ignore_eos", "chat_template_kwargs", "logprobs"),
}
_RENAMED = {"max_completion_tokens": "max_tokens", "guided_json": "json_schema", "guided_regex": "regex"}
_NO_EFFECT = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
# Options that we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_tokens", "stream", "echo"), (0,)),
    **dict.fromkeys(("best_of", "length_penalty", "add_generation_prompt", "skip_special_tokens"), (1,)),
    **{"logit_bias": ({},), "tools": ([],), "tool_choice": ("none",), "suffix": ("",), "modalities": (["text"],)},
}


def is_batch_line(metadata: Fields) -> bool:
    names = set(map(folded, metadata))
    return "custom_id" in names and not names.isdisjoint(("body", "url"))


def claim_batch_line(fields: Fields, metadata: Fields, defaults: dict[str, Any]) -> RowError | None:
    """Moves the request out of the metadata, where `url` and what has no effect on the answer stay."""
    written = {folded(name): name for name in metadata}
    fields["id"] = metadata.pop(written["custom_id"])
    body, url = metadata.pop(written.get("body", ""), None), metadata.get(written.get("url", ""))
    try:
        if url not in (CHAT, COMPLETIONS):
            raise RowError(ErrorCode.UNSUPPORTED, "url", values.bad("url", url, f"{CHAT} or {COMPLETIONS}").problem)
        if type(body) is not dict:
            raise values.bad("body", body, "an object")
        body = {folded(name): value for name, value in values.without_nulls(body).items()}
        metadata |= {name: body.pop(name) for name in sorted(_NO_EFFECT & body.keys())}
        if body.pop("add_special_tokens", url == COMPLETIONS) != (url == COMPLETIONS):
            raise values.unsupported("body.add_special_tokens", "this value here")
        fields |= _chat(body) if url == CHAT else _completion(body, defaults)
        fields |= _options(body)
        if fields.get("n", 1) != 1 and "temperature" not in defaults:  # Greedy samples would all be the same.
            fields.setdefault("temperature", 1.0)
    except RowError as error:
        return error
    return None


def _chat(body: Fields) -> Fields:
    if "messages" not in body:
        raise RowError(ErrorCode.MISSING_FIELD, "body.messages", "nothing is asked; add it")
    if top := body.pop("top_logprobs", 0):
        if body.get("logprobs") is not True:
            raise RowError(ErrorCode.BAD_FIELD, "body.top_logprobs", "it needs logprobs; set that to true")
        body["logprobs"] = top
    messages = values.messages("body.messages", body.pop("messages"))
    return {"messages": [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]}


def _completion(body: Fields, defaults: dict[str, Any]) -> Fields:
    prompt = body.pop("prompt", None)
    if type(prompt) is list and len(prompt) == 1 and type(prompt[0]) is not int:
        prompt = prompt[0]
    fields: Fields = {"max_tokens": defaults.get("max_tokens", _COMPLETION_TOKENS)}
    if type(prompt) is str:
        return fields | {"prompt": prompt, "raw": True}
    if type(prompt) is list and {*map(type, prompt)} == {int}:
        return fields | {"prompt_token_ids": prompt}
    raise values.bad("body.prompt", prompt, "one text or one list of token ids, with a line for each prompt")


def _options(body: Fields) -> Fields:
    fields: Fields = {}
    for name, value in body.items():
        if name in _SAME or name in _RENAMED:
            given = {_RENAMED.get(name, name): value}
        elif name in ("response_format", "structured_outputs") and type(value) is dict:
            given = _constraint(name, values.without_nulls(value))
        elif value in _NEUTRAL.get(name, ()):
            continue
        else:
            raise values.unsupported(f"body.{name}", "this option")
        if any(fields.setdefault(ours, each) != each for ours, each in given.items()):
            raise RowError(ErrorCode.BAD_FIELD, f"body.{name}", "another option says otherwise; keep only one of them")
    return fields


def _constraint(name: str, value: Fields) -> Fields:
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
        case "structured_outputs", {"choice": [*texts], **others} if not others and {*map(type, texts)} == {str}:
            return {"regex": "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)}
    raise values.unsupported(f"body.{name}", "this form of it")
