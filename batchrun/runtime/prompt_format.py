"""How a document, a question and its options are worded. No torch."""

import json
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from pathlib import Path

from batchrun.core.errors import Refusal, one_line
from batchrun.core.requests import Query, content_hash
from batchrun.core.values import LETTERS

_SLOTS = {
    **{"document": ["document"], "question": ["question"], "option": ["letter", "choice"]},
    **{"raw_system": ["system"], "applies": ["question", "choice"], "listed": ["choice"]},
}
_MAY_BE_EMPTY = ("option", "listed")  # For questions that list their own options.
_SLOT = re.compile(r"\{(\w+)\}")

Escape = Callable[[str], str]


@dataclass(frozen=True)
class PromptFormat:
    """Only what differs from these defaults is hashed, so they never change, but more can be added."""

    system: str | None = None
    document: str = "Document:\n{document}\n\n"
    image: str = "<|vision_start|><|image_pad|><|vision_end|>"
    question: str = "Question: {question}"
    option: str = "\n{letter}. {choice}"
    choose: str = "\nAnswer with the letter only."
    raw_system: str = "{system}\n\n"
    raw_answer: str = "\nAnswer:"
    applies: str = "{question}\nDoes this answer apply: {choice}?"
    listed: str = "\n- {choice}"
    choose_name: str = "\nAnswer with the option's name only."
    think: str = "\nThink step by step, briefly, and then answer."
    raw_think: str = "\nAnswer: Let's think step by step."
    conclude: str = "\n\nFinal answer:"

    @property
    def digest(self) -> str:
        return content_hash({f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default})

    def frame(self, query: Query, escape: Escape) -> tuple[str, str]:
        """What all questions on the document share, and the line breaks that then lead to a question."""
        if query.document is None:
            return "", ""
        body = self.document.rstrip("\n")
        return fill(body, document=self._document(query, escape)), self.document[len(body) :]

    def content(
        self, query: Query, lettered: Sequence[str], raw: bool, escape: Escape, previous: Query | None = None
    ) -> str:
        """The user's whole turn, after that of `previous`. Without a question, what follows the request's own text."""
        frame, gap = self.frame(query, escape)
        asked = "" if query.question is None else fill(self.question, question=escape(query.question))
        asked += "".join(fill(self.option, letter=LETTERS[at], choice=escape(text)) for at, text in enumerate(lettered))
        cue = (self.raw_answer if raw else self.choose) if lettered else self.raw_answer * (raw and bool(asked))
        if query.kind == "name":  # What the turn before has said is not repeated.
            cue = self.raw_answer * raw
            if previous is None or previous.described_options != query.described_options:
                asked += "".join(fill(self.listed, choice=escape(text)) for text in query.described_options)
                asked += self.choose_name * (not raw and not query.settings.reason)
            elif frame and previous.question == query.question:
                asked = gap = ""
        if query.settings.reason:
            cue = self.raw_think if raw else self.think
        if query.settings.layout == "question-first" and frame:
            return asked + (gap or "\n" * bool(asked)) + frame + cue
        return frame + gap + asked + cue

    def _document(self, query: Query, escape: Escape) -> str:
        """One line break stands wherever text and images meet."""
        text, pieces, done = query.document or "", [], 0
        for at, images in groupby(query.images, lambda image: image.at):
            pieces += [escape(text[done:at]), self.image * len(list(images))]
            done = at
        return "\n".join(filter(None, [*pieces, escape(text[done:])]))


def fill(template: str, **values: str) -> str:
    """In one pass, so that braces are plain text in the values, and elsewhere in the template."""
    return _SLOT.sub(lambda match: values.get(match[1], match[0]), template)


def read_prompt_format(path: Path | None) -> PromptFormat:
    if path is None:
        return PromptFormat()
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        given = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        json.dumps(given, ensure_ascii=False, default=str).encode()
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read the prompt format {path} as JSON or TOML: {one_line(error)}") from error
    known = [each.name for each in fields(PromptFormat)]
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in known or not isinstance(value, str):
            raise Refusal(f"prompt format {path}: '{name}' is not one of the strings {', '.join(known)}")
        found, needed = _SLOT.findall(value), _SLOTS.get(name, [])
        needed = needed if value or name not in _MAY_BE_EMPTY else []
        for slot in {*needed, *(slot for slots in _SLOTS.values() for slot in slots if slot in found)}:
            if found.count(slot) != (slot in needed):
                raise Refusal(
                    f"prompt format {path}: '{name}' must hold {{{slot}}} {'once' if slot in needed else 'nowhere'}"
                )
    return PromptFormat(**given)
