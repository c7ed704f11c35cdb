"""The markers around a reasoning model's "thought", which is what it writes before its answer.

`reply_shape.py` finds a chat template's markers, and falls back on the well-known ones here.
"""

from typing import NamedTuple


class Markers(NamedTuple):
    """The fixed texts in a reply that has a thought.

    The reply is: opening + the thought + before_closing + closing + gap + the answer + after_answer.
    """

    opening: str  # For example <think>.
    closing: str  # For example </think>.
    before_closing: str = ""  # Any white space at the end of the thought.
    gap: str = ""  # Line breaks, or a header such as the tags that open gpt-oss's final channel.
    after_answer: str = ""

    @property
    def whole_closing(self) -> str:
        """All the text between a thought's last word and the answer's first."""
        return self.before_closing + self.closing + self.gap


# Some templates never render a thought, so their markers cannot be found by rendering a dummy one. If the source of
# such a template contains one of these keys, its markers are that key's value.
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
    """Return whether a prompt's text ends inside an open thought. None means no, but the model may still open one.

    `reply` is the partial reply that the text ends with, if the model is to continue one.
    """
    if reply:  # `rfind` gives -1 for a missing marker, so a reply with neither marker counts as closed.
        return reply.rfind(markers.opening) > reply.rfind(markers.closing)
    text = text.rstrip()
    closing_with_header = (markers.closing + markers.gap).rstrip()
    if text.endswith((markers.closing, closing_with_header)):
        return False
    if text.endswith(markers.opening):
        return True
    return None
