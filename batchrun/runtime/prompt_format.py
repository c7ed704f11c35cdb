"""How a document, a question and its options are worded in a user's turn. --prompt-format changes the wording.

A "slot" here is a name in braces, such as {question}, which is filled in with a request's text.

It imports no torch, so a job can find the format's digest without loading a model.
"""

import json
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal, one_line
from batchrun.core.requests import Query, content_hash
from batchrun.core.values import LETTERS

# The slots that each field must hold exactly once. No field may hold another's.
_SLOTS = {
    "document": ["document"],
    "question": ["question"],
    "option": ["letter", "choice"],
    "raw_system": ["system"],
    "applies": ["question", "choice"],
    "listed": ["choice"],
}
_ALL_SLOTS = sorted(set(chain.from_iterable(_SLOTS.values())))
_MAY_BE_EMPTY = ("option", "listed")  # For questions that list their own options.
_SLOT = re.compile(r"\{(\w+)\}")

Escape = Callable[[str], str]  # Keeps text from the user's data from acting as control tokens.


@dataclass(frozen=True)
class PromptFormat:
    """The pieces of text from which a turn is made. Those named `raw_` are for prompts without a chat template.

    Only what differs from these defaults is hashed, so they never change, but more can be added.
    """

    system: str | None = None
    document: str = "Document:\n{document}\n\n"
    image: str = "<|vision_start|><|image_pad|><|vision_end|>"
    question: str = "Question: {question}"
    # For scoring by letter.
    option: str = "\n{letter}. {choice}"
    choose: str = "\nAnswer with the letter only."
    raw_system: str = "{system}\n\n"
    raw_answer: str = "\nAnswer:"
    # For a multi-label question, which is asked once for each option.
    applies: str = "{question}\nDoes this answer apply: {choice}?"
    # For scoring by name.
    listed: str = "\n- {choice}"
    choose_name: str = "\nAnswer with the option's name only."
    # For a decision that reasons first.
    think: str = "\nThink step by step, briefly, and then answer."
    raw_think: str = "\nAnswer: Let's think step by step."
    conclude: str = "\n\nFinal answer:"

    @property
    def digest(self) -> str:
        """The hash of the fields that differ from their defaults. It is stored with a job's results."""
        changed = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default:
                changed[field.name] = value
        return content_hash(changed)

    def frame(self, query: Query, escape: Escape) -> tuple[str, str]:
        """Return the text that all questions on the document share, and the line breaks that lead to a question."""
        if query.document is None:
            return "", ""
        body = self.document.rstrip("\n")
        gap = self.document[len(body) :]
        return fill(body, document=self._document(query, escape)), gap

    def content(
        self, query: Query, lettered: Sequence[str], raw: bool, escape: Escape, previous: Query | None = None
    ) -> str:
        """Return the user's whole turn, or for a query with its own prompt or messages, what follows that text.

        `lettered` are the options to list as A, B, C. `previous` is the few-shot example in the turn before.
        """
        frame, gap = self.frame(query, escape)
        asked = "" if query.question is None else fill(self.question, question=escape(query.question))
        for index, option in enumerate(lettered):
            asked += fill(self.option, letter=LETTERS[index], choice=escape(option))

        if query.kind == "name":  # What the turn before has said is not repeated.
            if previous is None or previous.described_options != query.described_options:
                asked += self._listed_names(query, raw, escape)
            elif frame and previous.question == query.question:
                asked = ""
                gap = ""

        cue = self._cue(query, raw, has_letters=bool(lettered), has_question=bool(asked))
        if query.settings.layout == "question-first" and frame:
            if asked and not gap:
                gap = "\n"
            return asked + gap + frame + cue
        return frame + gap + asked + cue

    def _listed_names(self, query: Query, raw: bool, escape: Escape) -> str:
        """Return the list of options for scoring by name, with the instruction that belongs to it."""
        text = "".join(fill(self.listed, choice=escape(option)) for option in query.described_options)
        if not raw and not query.settings.reason:
            text += self.choose_name
        return text

    def _cue(self, query: Query, raw: bool, has_letters: bool, has_question: bool) -> str:
        """Return the words that end the turn and ask for an answer."""
        if query.settings.reason:
            return self.raw_think if raw else self.think
        if query.kind == "name":
            return self.raw_answer if raw else ""
        if has_letters:
            return self.raw_answer if raw else self.choose
        return self.raw_answer if raw and has_question else ""

    def _document(self, query: Query, escape: Escape) -> str:
        """Return the document with its images in their places. One line break stands wherever text and images meet."""
        text = query.document or ""
        pieces = []
        start = 0
        for place, images in groupby(query.images, key=lambda image: image.at):
            pieces.append(escape(text[start:place]))
            pieces.append(self.image * len(list(images)))
            start = place
        pieces.append(escape(text[start:]))
        return "\n".join(filter(None, pieces))


def fill(template: str, **values: str) -> str:
    """Return the template with the values in its slots, such as {question}.

    It takes one pass, so that braces are plain text in the values, and elsewhere in the template.
    """
    return _SLOT.sub(lambda match: values.get(match[1], match[0]), template)


def read_prompt_format(path: Path | None) -> PromptFormat:
    """Return the format in a JSON or TOML file, or the default one for no path. Raises Refusal if it is not valid."""
    if path is None:
        return PromptFormat()
    known_names = [field.name for field in fields(PromptFormat)]
    texts = {name: value for name, value in _read_json_or_toml(path).items() if value is not None}
    for name, text in texts.items():
        if name not in known_names or not isinstance(text, str):
            raise Refusal(f"prompt format {path}: '{name}' is not one of the strings {', '.join(known_names)}")
        _check_slots(path, name, text)
    return PromptFormat(**texts)


def _read_json_or_toml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        parsed = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        # This fails on half of a surrogate pair, which JSON can escape but no tokenizer takes.
        json.dumps(parsed, ensure_ascii=False, default=str).encode()
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read the prompt format {path} as JSON or TOML: {one_line(error)}") from error
    return parsed


def _check_slots(path: Path, name: str, text: str) -> None:
    """Raise Refusal unless the text of the field `name` holds each of that field's slots once, and no other's."""
    if not text and name in _MAY_BE_EMPTY:
        return
    present = _SLOT.findall(text)
    needed = _SLOTS.get(name, [])
    for slot in needed:
        if present.count(slot) != 1:
            raise Refusal(f"prompt format {path}: '{name}' must hold {{{slot}}} once")
    for slot in _ALL_SLOTS:
        if slot in present and slot not in needed:
            raise Refusal(f"prompt format {path}: '{name}' must hold {{{slot}}} nowhere")
