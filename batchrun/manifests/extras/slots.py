"""Finds slots: names in braces, like {text}. Outside a task's templates nothing fills them in, which is a mistake."""

import re
from collections.abc import Iterable
from typing import Any

from batchrun.manifests.record import folded

_SLOT = re.compile(
    r"(?P<markup>\\[A-Za-z]+|[}^_$])?"  # Braces after a command, a brace, ^, _ or $ are LaTeX's or a shell's.
    r"\{\{? *"
    r"(?P<name>[^{}\n]{1,60}?)"
    r" *(?=\})"  # The closing brace is not consumed, since it may be the markup of the next match.
)
# A code fence, a call of str.format, or an f-string.
_CODE = re.compile(r"""```|\.format\(|\bf["']""")


def slots_in(texts: Iterable[Any]) -> dict[str, str]:
    """Return what stands in braces, as written, by its folded form. Braces in program code do not count."""
    slots: dict[str, str] = {}
    for text in texts:
        if type(text) is not str or "{" not in text or _CODE.search(text):
            continue
        for match in _SLOT.finditer(text):
            if not match["markup"]:
                slots[folded(match["name"])] = match["name"]
    return slots


def slot_problem(slot: str) -> str:
    """Return a message for an unfilled slot. It ends with "in a template", and the caller may go on to say which."""
    in_braces = "{" + slot + "}"
    column = slot if slot.isidentifier() else f"row[{slot!r}]"
    for_value = "{{ " + column + " }}"
    for_text = "{{ " + repr(in_braces) + " }}"
    return (
        f"{in_braces} would reach the model as it stands; write {for_value} for the column's value, "
        f"or {for_text} for that very text, in a template"
    )
