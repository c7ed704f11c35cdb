"""Reads records in the shapes of instruction datasets: Alpaca's, and ShareGPT's.

`claim` moves what is asked from a record's metadata into its fields. Its `written` maps each of the metadata's names,
in lower case, to that name as it is written.
"""

from typing import Any

from batchrun.core import values
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    """Make a prompt of an instruction, or messages of a conversation. Return whether the record has either."""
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
        is_nan = value != value  # That is how pandas writes a gap.
        if not is_nan and value != "":
            paragraphs.append(values.filled_text("input", value))
    prompt = "\n\n".join(paragraphs)

    history = None
    if not job.earlier_rules:
        history_name = written.get("history", "")
        history = values.parsed_list(metadata.get(history_name))
    if type(history) is list and history:
        fields["messages"] = [*_history_messages(history), {"role": "user", "content": prompt}]
    else:
        fields["prompt"] = prompt


def _history_messages(history: list[Any]) -> list[Fields]:
    """Return the messages of an Alpaca record's `history`, which LLaMA-Factory writes as pairs."""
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
