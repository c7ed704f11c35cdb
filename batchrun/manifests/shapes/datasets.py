"""The shapes of instruction datasets: Alpaca's, and ShareGPT's."""

from batchrun import values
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
        fields["prompt"] = "\n\n".join(texts)
        return True
    if name := written.get("conversations") or written.get("conversation"):
        turns = values.parsed_list(metadata.pop(name))
        is_share_gpt = type(turns) is list and all(type(each) is dict and "from" in each for each in turns)
        if is_share_gpt:
            turns = [{"role": _ROLES.get(str(x["from"]), x["from"]), "content": x.get("value")} for x in turns]
        fields["messages"] = values.messages(name, turns)
        return True
    return False
