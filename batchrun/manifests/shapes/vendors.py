"""Turns a line of Anthropic's or Google's batch files into a record of ours.

`claim` moves what is asked from a record's metadata into its fields. Its `written` maps each of the metadata's names,
in lower case, to that name as it is written.
"""

from typing import Any

from batchrun.core import values
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

# Each vendor's options, with our names for them. Google's are spelt as `_in_one_spelling` leaves them.
_ANTHROPIC_SETTINGS = {
    "max_tokens": "max_tokens",
    "stop_sequences": "stop",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
_GEMINI_SETTINGS = {
    "candidatecount": "n",
    "frequencypenalty": "frequency_penalty",
    "maxoutputtokens": "max_tokens",
    "presencepenalty": "presence_penalty",
    "responsejsonschema": "json_schema",
    "seed": "seed",
    "stopsequences": "stop",
    "temperature": "temperature",
    "topk": "top_k",
    "topp": "top_p",
}


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    """Move the request of a batch line into the fields. Return whether the record is such a line."""
    params = metadata[written["params"]] if "params" in written else None
    if "custom_id" in written and type(params) is dict:
        fields["id"] = metadata.pop(written["custom_id"])
        del metadata[written["params"]]
        _claim_anthropic(values.without_nulls(params), fields, metadata)
        job.add_service_defaults(fields)
        return True

    request = metadata[written["request"]] if "request" in written else None
    if type(request) is dict and "contents" in request:
        if "key" in written:
            fields["id"] = metadata.pop(written["key"])
        del metadata[written["request"]]
        _claim_gemini(_in_one_spelling(request), fields, metadata)
        job.add_service_defaults(fields)
        return True
    return False


def _claim_anthropic(params: Fields, fields: Fields, metadata: Fields) -> None:
    """Move the `params` of Anthropic's line into the fields and the metadata."""
    messages = values.messages("params.messages", params.pop("messages", None))
    fields["messages"] = messages
    if messages[-1]["role"] == "assistant":  # There, such a message is the start of the reply.
        fields["continue_final_message"] = True
    if "system" in params:
        fields["system"] = values.joined_parts("params.system", params.pop("system"))
    for name in ("model", "metadata", "service_tier"):
        if name in params:
            metadata[name] = params.pop(name)
    fields.update(_as_settings(params, _ANTHROPIC_SETTINGS, parent_field="params", vendor="Anthropic"))


def _claim_gemini(request: Fields, fields: Fields, metadata: Fields) -> None:
    """Move the `request` of Google's line into the fields and the metadata."""
    turns = values.parts("request.contents", request.pop("contents", None))
    fields["messages"] = [_gemini_message(turn) for turn in turns]
    if "systeminstruction" in request:
        (system,) = values.parts("request.system_instruction", [request.pop("systeminstruction")])
        fields["system"] = values.joined_parts("request.system_instruction", system.get("parts"))
    for name in ("model", "labels"):
        if name in request:
            metadata[name] = request.pop(name)

    config = _in_one_spelling(request.pop("generationconfig", {}))
    mime_type = config.get("responsemimetype")
    if mime_type == "application/json":
        fields["json_schema"] = {"type": "object"}
    if mime_type in ("application/json", "text/plain"):  # Any other stays, and is refused below.
        del config["responsemimetype"]
    fields.update(_as_settings(request | config, _GEMINI_SETTINGS, parent_field="request", vendor="Gemini"))


def _gemini_message(turn: Fields) -> Fields:
    role = turn.get("role", "user")
    if role == "model":
        role = "assistant"
    return {"role": role, "content": values.joined_parts("request.contents", turn.get("parts"))}


def _in_one_spelling(options: Any) -> Fields:
    """Return the object with keys in lower case and without underscores. Google takes camelCase and snake_case."""
    if type(options) is not dict:
        raise values.bad("request", options, "an object")
    return {str(name).lower().replace("_", ""): value for name, value in values.without_nulls(options).items()}


def _as_settings(options: Fields, our_names: dict[str, str], parent_field: str, vendor: str) -> Fields:
    """Return the options under our names, or raise RowError if one of them has none."""
    unknown = options.keys() - our_names.keys()
    if unknown:
        raise values.unsupported(f"{parent_field}.{min(unknown)}", f"this option of {vendor}'s batch format")
    return {our_names[name]: value for name, value in options.items()}
