"""Turns a line of an OpenAI Batch file into a record of ours."""

import re
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import system_one
from batchrun.manifests.shapes.context import JobContext

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_COMPLETION_TOKENS = 16
REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# Our fields that hold token ids, with their names in a body.
_TOKEN_FIELDS = {"logit_bias": "logit_bias", "stop_token_ids": "stop_token_ids", "prompt_token_ids": "prompt"}
_SAME = {
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "n", "repetition_penalty"),
    *("stop_token_ids", "ignore_eos", "chat_template_kwargs", "logprobs"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "continue_final_message"),
}
_RENAMED = {"max_completion_tokens": "max_tokens", "guided_json": "json_schema", "guided_regex": "regex"}
_RENAMED |= {"max_output_tokens": "max_tokens"}
_NO_EFFECT = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
_NO_EFFECT |= {"parallel_tool_calls", "prompt_cache_retention"}
# Options that we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("min_tokens", "stream", "echo", "background"), (0,)),
    **dict.fromkeys(("best_of", "length_penalty", "add_generation_prompt", "skip_special_tokens"), (1,)),
    **{"tools": ([],), "tool_choice": ("none", "auto"), "suffix": ("",), "modalities": (["text"],)},
    **{
        "reasoning_effort": ("none",),
        "reasoning": ({"effort": "none"},),
        "truncation": ("disabled",),
        "include": ([],),
    },
}


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    """`url` stays in the metadata, and so does what has no effect on the answer."""
    if "custom_id" not in written or written.keys().isdisjoint(("body", "url")):
        return False
    fields["id"] = metadata.pop(written["custom_id"])
    body, url = metadata.pop(written.get("body", ""), None), metadata.get(written.get("url", ""))
    if url not in (CHAT, COMPLETIONS, RESPONSES, system_one.URL):
        raise RowError(ErrorCode.UNSUPPORTED, "url", values.bad("url", url, f"{CHAT} or {COMPLETIONS}").problem)
    if type(body) is not dict:
        raise values.bad("body", body, "an object")
    body = {folded(name): value for name, value in values.without_nulls(body).items()}
    if url == system_one.URL:
        if "state" not in body or type(body.get("questions")) is not dict:
            raise values.bad("body", body, "a state, and questions by their ids")
        fields |= {name: body.pop(name) for name in ("questions", "chat_template_kwargs") if name in body}
        metadata |= body
        system_one.claim_body(fields, metadata)
        return True
    metadata |= {name: body.pop(name) for name in sorted(_NO_EFFECT & body.keys())}
    if body.pop("add_special_tokens", url == COMPLETIONS) != (url == COMPLETIONS):
        raise values.unsupported("body.add_special_tokens", "this value here")
    fields |= _completion(body, job.defaults) if url == COMPLETIONS else _chat(body if url == CHAT else _as_chat(body))
    effort = None if url == COMPLETIONS or job.earlier_rules else _pop_reasoning_effort(body)
    fields |= _options(body)
    if effort:
        add_reasoning_effort(fields, effort, job.defaults)
    for name, in_body in _TOKEN_FIELDS.items():
        if fields.get(name):
            check_vocabulary(f"body.{in_body}", metadata.get("model"), job)
    job.add_service_defaults(fields)
    if fields.get("n", 1) != 1 and "temperature" not in job.defaults:  # Under the earlier defaults too.
        fields.setdefault("temperature", 1.0)
    return True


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
    variables = fields.get("chat_template_kwargs", defaults.get("chat_template_kwargs") or {})
    if type(variables) is dict:  # Its own check says what is wrong with anything else.
        fields["chat_template_kwargs"] = {"enable_thinking": True} | variables | {"reasoning_effort": effort}


def _pop_reasoning_effort(body: Fields) -> str | None:
    """Take the effort out of a body for either URL. What is left in it is refused as an unknown option."""
    reasoning = body.get("reasoning")
    # A summary is only a view of the thought, which the output holds whole.
    if type(reasoning) is dict and values.without_nulls(reasoning).keys() <= {"effort", "summary"}:
        del body["reasoning"]
        if reasoning.get("effort") is not None:
            body.setdefault("reasoning_effort", reasoning["effort"])
    if body.get("reasoning_effort") in REASONING_EFFORTS:
        return body.pop("reasoning_effort")
    return None


def _as_chat(body: Fields) -> Fields:
    """Rewrites a body for /v1/responses in place."""
    given = body.pop("input", None)
    turns = values.parts("body.input", [{"role": "user", "content": given}] if type(given) is str else given)
    system = [{"role": "system", "content": body.pop("instructions")}] if "instructions" in body else []
    body["messages"] = system + [{name: each[name] for name in each if name != "type"} for each in turns]
    match body.pop("text", {}):
        case {"format": {"type": "json_schema", "schema": schema}, **others} if not any(others.values()):
            body["guided_json"] = schema
        case {"format": form, **others} if not any(others.values()):
            body["response_format"] = form
        case other if other:
            raise values.unsupported("body.text", "this form of it")
    return body


def _chat(body: Fields) -> Fields:
    if "messages" not in body:
        raise RowError(ErrorCode.MISSING_FIELD, "body.messages", "nothing is asked; add it")
    if top := body.pop("top_logprobs", 0):
        if body.get("logprobs") is not True:
            raise RowError(ErrorCode.BAD_FIELD, "body.top_logprobs", "it needs logprobs; set that to true")
        body["logprobs"] = top
    if body.get("continue_final_message") and body.get("add_generation_prompt") is False:
        del body["add_generation_prompt"]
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
            given = constraint_of(name, values.without_nulls(value))
        elif value in _NEUTRAL.get(name, ()):
            continue
        else:
            raise values.unsupported(f"body.{name}", "this option")
        if any(fields.setdefault(ours, each) != each for ours, each in given.items()):
            raise RowError(ErrorCode.BAD_FIELD, f"body.{name}", "another option says otherwise; keep only one of them")
    return fields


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
        case "structured_outputs", {"choice": [*texts], **others} if not others and {*map(type, texts)} == {str}:
            return {"regex": "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)}
    raise values.unsupported(f"body.{name}", "this form of it")
