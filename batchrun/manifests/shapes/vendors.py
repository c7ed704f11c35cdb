"""Converts a line of an Anthropic or Google Gemini batch file to batchrun's format.

Anthropic's lines are {"custom_id": ..., "params": {...}}, and Gemini's are {"key": ..., "request": {...}}.

`claim` moves the request from a record's `metadata` (the keys that batchrun does not know) into its `fields`, in place.
Its argument `written` maps each metadata key in lower case to its original spelling.
"""

from typing import Any

from batchrun.core import values
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

# These map each vendor's options to batchrun's settings. Gemini's keys are spelt as `_normalise_keys` returns them.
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
        _claim_gemini(_normalise_keys(request), fields, metadata)
        job.add_service_defaults(fields)
        return True
    return False


def _claim_anthropic(params: Fields, fields: Fields, metadata: Fields) -> None:
    """Move the `params` of Anthropic's line into the fields and the metadata."""
    messages = values.messages("params.messages", params.pop("messages", None))
    fields["messages"] = messages
    if messages[-1]["role"] == "assistant":  # Anthropic's API continues a final assistant message.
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
        # `values.parts` validates a list of objects, so wrap this single object in a list.
        (system,) = values.parts("request.system_instruction", [request.pop("systeminstruction")])
        fields["system"] = values.joined_parts("request.system_instruction", system.get("parts"))
    for name in ("model", "labels"):
        if name in request:
            metadata[name] = request.pop(name)

    config = _normalise_keys(request.pop("generationconfig", {}))
    mime_type = config.get("responsemimetype")
    if mime_type == "application/json":
        fields["json_schema"] = {"type": "object"}
    if mime_type in ("application/json", "text/plain"):  # Any other type stays, so `_as_settings` rejects it.
        del config["responsemimetype"]
    fields.update(_as_settings(request | config, _GEMINI_SETTINGS, parent_field="request", vendor="Gemini"))


def _gemini_message(turn: Fields) -> Fields:
    role = turn.get("role", "user")
    if role == "model":
        role = "assistant"
    return {"role": role, "content": values.joined_parts("request.contents", turn.get("parts"))}


def _normalise_keys(options: Any) -> Fields:
    """Return the object with keys in lower case and without underscores. Google accepts both topK and top_k."""
    if type(options) is not dict:
        raise values.bad("request", options, "an object")
    return {str(name).lower().replace("_", ""): value for name, value in values.without_nulls(options).items()}


def _as_settings(options: Fields, setting_names: dict[str, str], parent_field: str, vendor: str) -> Fields:
    """Rename the options to batchrun's settings, or raise RowError if one of them is not in `setting_names`."""
    unknown = options.keys() - setting_names.keys()
    if unknown:
        raise values.unsupported(f"{parent_field}.{min(unknown)}", f"this option of {vendor}'s batch format")
    return {setting_names[name]: value for name, value in options.items()}
