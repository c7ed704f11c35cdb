"""The markers around a reasoning model's "thought", which is what it writes before its answer.

`reply_shape.py` finds a chat template's markers, and falls back on the well-known ones here.
"""

from typing import NamedTuple


class Markers(NamedTuple):
    """A reply with a thought reads: opening, thought, before_closing, closing, gap, answer, after_answer."""

    opening: str
    closing: str
    before_closing: str = ""
    gap: str = ""  # Line breaks, or a header such as that of gpt-oss's final channel.
    after_answer: str = ""

    @property
    def whole_closing(self) -> str:
        """All the text between a thought's last word and the answer's first."""
        return self.before_closing + self.closing + self.gap


# Some templates never write a thought, so rendering one shows nothing. Each is known by a text in its source.
USUAL_MARKERS = {
    "<think>": Markers("<think>", "</think>", before_closing="\n", gap="\n\n"),
    "</think>": Markers("<think>", "</think>", before_closing="\n", gap="\n\n"),
    "[THINK]": Markers("[THINK]", "[/THINK]"),
    "[/THINK]": Markers("[THINK]", "[/THINK]"),
    "</seed:think>": Markers("<seed:think>", "</seed:think>"),
    "<channel|>": Markers("<|channel>thought", "<channel|>", before_closing="\n"),
    "<|inner_suffix|>": Markers("<|inner_prefix|>", "<|inner_suffix|>"),
    "<|channel|>final<|message|>": Markers(
        "<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant<|channel|>final<|message|>"
    ),
    "[BEGIN FINAL RESPONSE]": Markers(
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        before_closing="\n",
        gap="\n",
        after_answer="[END FINAL RESPONSE]",
    ),
}


def is_open_after(markers: Markers, text: str, reply: str = "") -> bool | None:
    """Return whether a thought is open at the end of a prompt's text, which ends with `reply`.

    None means that the model may yet open one.
    """
    if reply:
        return reply.rfind(markers.opening) > reply.rfind(markers.closing)
    text = text.rstrip()
    closing_with_header = (markers.closing + markers.gap).rstrip()
    if text.endswith((markers.closing, closing_with_header)):
        return False
    if text.endswith(markers.opening):
        return True
    return None
