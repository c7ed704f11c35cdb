"""Finds slots: placeholders in braces, like {text}.

Only the Jinja templates of a task are filled in from a row. A slot that names a column would otherwise reach the model
as literal text, which is probably the user's mistake.
"""

import re
from collections.abc import Iterable
from typing import Any

from batchrun.manifests.record import folded

_SLOT = re.compile(
    r"(?P<markup>\\[A-Za-z]+|[}^_$])?"  # This prefix marks LaTeX or shell syntax, as in \frac{a}{b} or ${HOME}.
    r"\{\{? *"  # Both {name} and {{ name }} match.
    r"(?P<name>[^{}\n]{1,60}?)"
    r" *(?=\})"  # The closing brace is not consumed, since it may be the next match's `markup`.
)
# A code fence, a call of str.format or an f-string shows that a text contains program code.
_CODE = re.compile(r"""```|\.format\(|\bf["']""")


def slots_in(texts: Iterable[Any]) -> dict[str, str]:
    """Return the slots as {lower-case name: name as written}. Texts that contain program code are skipped."""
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
    value_expression = "{{ " + column + " }}"
    literal_expression = "{{ " + repr(in_braces) + " }}"
    return (
        f"{in_braces} would reach the model as it stands; write {value_expression} for the column's value, "
        f"or {literal_expression} for that very text, in a template"
    )
