"""How a document, a question and its options are worded in a user's turn. --prompt-format changes the wording.

A "slot" here is a name in braces, such as {question}, which is filled in with a request's text.

This module does not import torch, so a job can find the format's digest without loading a model.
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

# The slots that each field must hold exactly once. A field may not hold another field's slots.
_SLOTS = {
    "document": ["document"],
    "question": ["question"],
    "option": ["letter", "choice"],
    "raw_system": ["system"],
    "applies": ["question", "choice"],
    "listed": ["choice"],
}
_ALL_SLOTS = sorted(set(chain.from_iterable(_SLOTS.values())))
_MAY_BE_EMPTY = ("option", "listed")  # Empty text omits the option list, for questions that include their own.
_SLOT = re.compile(r"\{(\w+)\}")

Escape = Callable[[str], str]  # Keeps text from the user's data from acting as control tokens.


@dataclass(frozen=True)
class PromptFormat:
    """The pieces of text from which a turn is made. Those named `raw_` are for prompts without a chat template.

    The digest covers only the fields that differ from their defaults. So a default must never be changed, or old and
    new results would be mixed up, but new fields can be added.
    """

    system: str | None = None
    document: str = "Document:\n{document}\n\n"
    image: str = "<|vision_start|><|image_pad|><|vision_end|>"
    question: str = "Question: {question}"
    # For scoring by letter: the options are listed as A, B, C, and the model answers with a letter.
    option: str = "\n{letter}. {choice}"
    choose: str = "\nAnswer with the letter only."
    raw_system: str = "{system}\n\n"
    raw_answer: str = "\nAnswer:"
    # For a multi-label question, which is asked once for each option.
    applies: str = "{question}\nDoes this answer apply: {choice}?"
    # For scoring by name: the model answers with the text of an option.
    listed: str = "\n- {choice}"
    choose_name: str = "\nAnswer with the option's name only."
    # For reasoning before the answer. `conclude` is appended after the model's reasoning.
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
        """Return the formatted document and, separately, the line breaks that end the `document` template.

        The first part is the text that all questions about the document share.
        """
        if query.document is None:
            return "", ""
        body = self.document.rstrip("\n")
        gap = self.document[len(body) :]
        return fill(body, document=self._document(query, escape)), gap

    def content(
        self, query: Query, lettered: Sequence[str], raw: bool, escape: Escape, previous: Query | None = None
    ) -> str:
        """Return the user's turn: the document, the question, its options and a request for an answer.

        If the query has its own prompt or messages, the caller appends this text to them. `lettered` are the options to
        list as A, B, C. `raw` means that there is no chat template. `previous` is the preceding few-shot example.
        """
        document, gap = self.frame(query, escape)
        question = "" if query.question is None else fill(self.question, question=escape(query.question))
        for index, option in enumerate(lettered):
            question += fill(self.option, letter=LETTERS[index], choice=escape(option))

        if query.kind == "name":
            # Do not repeat the preceding example's options. If its question is the same too, show only the document.
            if previous is None or previous.described_options != query.described_options:
                question += self._listed_names(query, raw, escape)
            elif document and previous.question == query.question:
                question = ""
                gap = ""

        cue = self._cue(query, raw, has_letters=bool(lettered), has_question=bool(question))
        if query.settings.layout == "question-first" and document:
            if question and not gap:
                gap = "\n"
            return question + gap + document + cue
        return document + gap + question + cue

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
        """Return the document with image placeholders inserted, and a line break between text and images."""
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

    Unlike `str.format`, it leaves any other braces in the template alone. Braces in the values are never expanded.
    """
    return _SLOT.sub(lambda match: values.get(match[1], match[0]), template)


def read_prompt_format(path: Path | None) -> PromptFormat:
    """Return the format in a JSON or TOML file, or the default if `path` is None. Raise Refusal if it is invalid."""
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
        # Encoding fails on a lone surrogate such as "\ud800", which JSON allows but no tokenizer accepts.
        json.dumps(parsed, ensure_ascii=False, default=str).encode()
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read the prompt format {path} as JSON or TOML: {one_line(error)}") from error
    return parsed


def _check_slots(path: Path, name: str, text: str) -> None:
    """Raise Refusal unless the text of the field `name` holds each of that field's slots once, and no others."""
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
