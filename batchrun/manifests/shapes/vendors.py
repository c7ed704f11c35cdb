"""Lines of Anthropic's and Google's batch files."""

from typing import Any

from batchrun.core import values
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

_ANTHROPIC = {"stop_sequences": "stop"} | {name: name for name in ("max_tokens", "temperature", "top_k", "top_p")}
_GEMINI = {
    **{"maxoutputtokens": "max_tokens", "temperature": "temperature", "topp": "top_p", "topk": "top_k"},
    **{"stopsequences": "stop", "candidatecount": "n", "seed": "seed", "responsejsonschema": "json_schema"},
    **{"presencepenalty": "presence_penalty", "frequencypenalty": "frequency_penalty"},
}


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    if "custom_id" in written and type(metadata.get(written.get("params", ""))) is dict:
        fields["id"] = metadata.pop(written["custom_id"])
        _anthropic(values.without_nulls(metadata.pop(written["params"])), fields, metadata)
        job.add_service_defaults(fields)
        return True
    if type(request := metadata.get(written.get("request", ""))) is dict and "contents" in request:
        fields |= {"id": metadata.pop(written["key"])} if "key" in written else {}
        _gemini(_in_one_spelling(metadata.pop(written["request"])), fields, metadata)
        job.add_service_defaults(fields)
        return True
    return False


def _anthropic(params: Fields, fields: Fields, metadata: Fields) -> None:
    fields["messages"] = values.messages("params.messages", params.pop("messages", None))
    if fields["messages"][-1]["role"] == "assistant":  # That is what such a message means there.
        fields["continue_final_message"] = True
    if "system" in params:
        fields["system"] = values.joined_parts("params.system", params.pop("system"))
    metadata |= {name: params.pop(name) for name in ("model", "metadata", "service_tier") if name in params}
    fields |= _renamed(params, _ANTHROPIC, "params.{}", "Anthropic's")


def _gemini(request: Fields, fields: Fields, metadata: Fields) -> None:
    turns = values.parts("request.contents", request.pop("contents", None))
    roles = ("assistant" if each.get("role") == "model" else each.get("role", "user") for each in turns)
    texts = (values.joined_parts("request.contents", each.get("parts")) for each in turns)
    fields["messages"] = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    if "systeminstruction" in request:
        (system,) = values.parts("request.system_instruction", [request.pop("systeminstruction")])
        fields["system"] = values.joined_parts("request.system_instruction", system.get("parts"))
    metadata |= {name: request.pop(name) for name in ("model", "labels") if name in request}
    config = _in_one_spelling(request.pop("generationconfig", {}))
    if config.get("responsemimetype") in ("application/json", "text/plain"):
        fields |= {"json_schema": {"type": "object"}} if config.pop("responsemimetype") != "text/plain" else {}
    fields |= _renamed(request | config, _GEMINI, "request.{}", "Gemini's")


def _in_one_spelling(given: Any) -> Fields:
    """Google takes both camelCase and snake_case."""
    if type(given) is not dict:
        raise values.bad("request", given, "an object")
    return {str(name).lower().replace("_", ""): value for name, value in values.without_nulls(given).items()}


def _renamed(options: Fields, names: dict[str, str], field: str, whose: str) -> Fields:
    for name in sorted(options.keys() - names.keys()):
        raise values.unsupported(field.format(name), f"this option of {whose} batch format")
    return {names[name]: value for name, value in options.items()}
