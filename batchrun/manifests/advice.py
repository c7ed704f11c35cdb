"""Warns of what a user gave that the model will not see. Each warning is given once."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from batchrun.manifests.record import Fields, folded
from batchrun.requests import GOLD_FIELDS

_PASSAGES = ("passage", "article", "story", "paragraph", "context")
_LONG_ALONE, _LONG_BESIDE_TEXT = 80, 200  # In characters: for a question without a document, and for other requests.
_OPTION_COLUMN = re.compile(r"(|op|opt|option|choice|answer|ending|sol|solution)[ _-]?([a-j]|[0-9])")
_SLOT = re.compile(r"\{\{? *([^{}\n]{1,60}?) *\}")
_CLOSELY_READ = 200  # Records. The checks that cost more are for these, and for records with other fields than theirs.
_IN_A_TASK = "a task file (--task; `batchrun init` writes one)"
_REMEDIES = {
    **dict.fromkeys(("image", "images"), f"give images as parts of 'document', or 'images: images' in {_IN_A_TASK}"),
    "tools": f"put them in chat_template_kwargs, or give 'tools: tools' in {_IN_A_TASK}",
    **dict.fromkeys(("choices_from", "descriptions", "examples", "reason", "long"), f"see the keys of {_IN_A_TASK}"),
}


class Advice:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._given = warn, set[object]()
        self._shapes: dict[tuple[object, ...], int] = {}

    def once(self, subject: object, origin: str, warning: str) -> None:
        if subject not in self._given:
            self._given.add(subject)
            self._warn(f"{origin}: {warning}")

    def on_unused(self, metadata: Fields, used: Collection[str], fields: Fields, origin: str) -> None:
        """`used` has the folded names of fields in `metadata` that are not merely passed through."""
        is_close = self._is_new("unused", *fields, *metadata)
        document = fields.get("document")
        is_alone = document is None and not {"document_path", "prompt", "messages"} & fields.keys()
        least = _LONG_ALONE if is_alone else max(_LONG_BESIDE_TEXT, len(document) if type(document) is str else 0)
        for written, value in metadata.items():
            size = len(value) if type(value) is str else _longest_text(value) if is_close else 0
            if (size >= least or is_close) and (name := folded(written)) not in used and name not in GOLD_FIELDS:
                if name in ("image", "images", "tools") and value:
                    self.once(name, origin, f"the model will not see '{written}'; {_REMEDIES[name]}")
                elif size >= least or (size and is_alone and name in _PASSAGES):
                    column = written if str(written).isidentifier() else f"row[{written!r}]"
                    remedy = f"name it 'document', or give document: \"{{{{ {column} }}}}\" in {_IN_A_TASK}"
                    self.once(name, origin, f"the model will not see the text in '{written}'; if it should, {remedy}")
        if is_close and "question" in fields and "choices" not in fields:
            self._on_option_columns([name for name in metadata if folded(name) not in used], origin)

    def on_question_keys(self, metadata: Fields, origin: str) -> None:
        for written in metadata:
            if remedy := _REMEDIES.get(folded(written)):
                self.once(("key", written), origin, f"'{written}' is kept as metadata and not used; {remedy}")

    def on_braces(self, texts: Iterable[Any], row: Fields, origin: str) -> None:
        if self._is_new("braces", *row):
            names = set(map(folded, row))
            for match in (match for text in texts if type(text) is str for match in _SLOT.finditer(text)):
                if folded(match[1]) in names:
                    remedy = f"to put that column there, write {{{{ {match[1]} }}}} in a template of {_IN_A_TASK}"
                    self.once(("braces", match[1]), origin, f"{{{match[1]}}} reaches the model as it stands; {remedy}")

    def on_messages(self, messages: list[Fields], origin: str) -> None:
        if messages[-1]["role"] == "assistant":
            remedy = "--continue-final-message continues it, and --drop-final-message keeps it as the gold answer"
            self.once(
                "final turn", origin, f"the last message is the assistant's, and another will follow it; {remedy}"
            )

    def _on_option_columns(self, names: list[str], origin: str) -> None:
        if found := option_columns(names):
            listed = ", ".join(name if name.isidentifier() else f"row[{name!r}]" for name in found)
            remedy = f'give choices_from: "[{listed}]" in {_IN_A_TASK}'
            self.once(
                "options", origin, f"the columns {', '.join(found)} look like options, and are not shown; {remedy}"
            )

    def _is_new(self, *shape: object) -> bool:
        count = self._shapes.get(shape, 0)
        if count < _CLOSELY_READ and len(self._shapes) < 10 * _CLOSELY_READ:
            self._shapes[shape] = count + 1
            return True
        return False


def option_columns(names: Iterable[str]) -> list[str]:
    """Those like A, B and C, or option_1 and option_2, in order."""
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _OPTION_COLUMN.fullmatch(folded(name)):
            groups.setdefault(match[1], {})[match[2]] = name
    runs = (group for group in groups.values() if len(group) > 1 and min(group) in "a01")
    return [name for _, name in sorted(max(runs, key=len, default={}).items())]


def _longest_text(value: Any) -> int:
    if type(value) in (dict, list):
        return max(map(_longest_text, value.values() if type(value) is dict else value), default=0)
    return len(value) if type(value) is str else 0
