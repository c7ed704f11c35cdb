"""Converts records in the Alpaca and ShareGPT formats of instruction datasets to batchrun's format.

`claim` moves the request from a record's `metadata` (the keys that batchrun does not know) into its `fields`, in place.
Its argument `written` maps each metadata key in lower case to its original spelling.
"""

from typing import Any

from batchrun.core import values
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    """Turn an instruction into a prompt, or a conversation into messages. Return whether the record was converted."""
    # A document or choices need a `question`, and cannot be combined with a prompt or messages.
    if "document" in fields or "document_path" in fields or "choices" in fields:
        return False
    if "instruction" in written:
        _claim_instruction(fields, metadata, written, job)
        return True
    conversation_name = written.get("conversations") or written.get("conversation")
    if conversation_name:
        turns = values.parsed_list(metadata.pop(conversation_name))
        if _is_share_gpt(turns):
            turns = [_share_gpt_message(turn) for turn in turns]
        fields["messages"] = values.messages(conversation_name, turns)
        return True
    return False


def _claim_instruction(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> None:
    """Join an Alpaca record's instruction and input into its prompt, or into the last message after its history."""
    paragraphs = [values.filled_text("instruction", metadata.pop(written["instruction"]))]
    for name in ("input", "context"):
        if name not in written:
            continue
        value = metadata.pop(written[name])
        is_nan = value != value  # pandas writes NaN for a missing value.
        if not is_nan and value != "":
            paragraphs.append(values.filled_text("input", value))
    prompt = "\n\n".join(paragraphs)

    history = None
    if not job.earlier_rules:  # Releases up to 0.3 ignored `history`.
        history_name = written.get("history", "")
        history = values.parsed_list(metadata.get(history_name))
    if type(history) is list and history:
        fields["messages"] = [*_history_messages(history), {"role": "user", "content": prompt}]
    else:
        fields["prompt"] = prompt


def _history_messages(history: list[Any]) -> list[Fields]:
    """Return the messages of an Alpaca record's `history`, which LLaMA-Factory writes as [instruction, reply] pairs."""
    messages = []
    for pair in history:
        if type(pair) is not list or len(pair) != 2:
            raise values.bad("history", history, "pairs of an instruction and its reply")
        instruction, reply = pair
        messages.append({"role": "user", "content": instruction})
        messages.append({"role": "assistant", "content": reply})
    return messages


def _is_share_gpt(turns: Any) -> bool:
    return type(turns) is list and all(type(turn) is dict and "from" in turn for turn in turns)


def _share_gpt_message(turn: Fields) -> Fields:
    speaker = turn["from"]
    return {"role": _SHARE_GPT_ROLES.get(str(speaker), speaker), "content": turn.get("value")}
