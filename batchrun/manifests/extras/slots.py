"""A column's name in braces, in a text that is not a template for it."""

import re
from collections.abc import Iterable
from typing import Any

from batchrun.manifests.record import folded

# Braces after a command, a brace, ^, _ or $ are LaTeX's or a shell's.
_SLOT = re.compile(r"(\\[A-Za-z]+|[}^_$])?\{\{? *([^{}\n]{1,60}?) *(?=\})")
_CODE = re.compile(r"""```|\.format\(|\bf["']""")


def slots_in(texts: Iterable[Any]) -> dict[str, str]:
    """Return what stands in braces, as written, by its folded form. Braces in program code do not count."""
    slots: dict[str, str] = {}
    for text in texts:
        if type(text) is str and "{" in text and not _CODE.search(text):
            slots |= {folded(match[2]): match[2] for match in _SLOT.finditer(text) if not match[1]}
    return slots


def slot_problem(slot: str) -> str:
    """Return the cause and the remedy, which ends where a message says in what the template goes."""
    column = slot if slot.isidentifier() else f"row[{slot!r}]"
    return (
        f"{{{slot}}} would reach the model as it stands; write {{{{ {column} }}}} for the column's value, "
        f"or {{{{ {'{' + slot + '}'!r} }}}} for that very text, in a template"
    )
