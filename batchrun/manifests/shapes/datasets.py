"""The shapes of instruction datasets: Alpaca's, and ShareGPT's."""

from typing import Any

from batchrun.core import values
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    if "document" in fields or "document_path" in fields or "choices" in fields:
        return False
    if "instruction" in written:
        texts = [values.filled_text("instruction", metadata.pop(written["instruction"]))]
        extras = (metadata.pop(written[name]) for name in ("input", "context") if name in written)
        texts += (values.filled_text("input", each) for each in extras if each == each and each != "")
        prompt = "\n\n".join(texts)
        history = None if job.earlier_rules else values.parsed_list(metadata.get(written.get("history", "")))
        if type(history) is list and history:
            fields["messages"] = [*_earlier_turns(history), {"role": "user", "content": prompt}]
        else:
            fields["prompt"] = prompt
        return True
    if name := written.get("conversations") or written.get("conversation"):
        turns = values.parsed_list(metadata.pop(name))
        is_share_gpt = type(turns) is list and all(type(each) is dict and "from" in each for each in turns)
        if is_share_gpt:
            turns = [{"role": _ROLES.get(str(x["from"]), x["from"]), "content": x.get("value")} for x in turns]
        fields["messages"] = values.messages(name, turns)
        return True
    return False


def _earlier_turns(history: list[Any]) -> list[Fields]:
    """Return the messages of an Alpaca record's `history`, which LLaMA-Factory writes as pairs."""
    messages = []
    for pair in history:
        if type(pair) is not list or len(pair) != 2:
            raise values.bad("history", history, "pairs of an instruction and its reply")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages
