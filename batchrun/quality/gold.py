"""Finds each row's gold value in its metadata, and the option that it names."""

import contextlib
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchrun.errors import Refusal
from batchrun.io.schema import Row
from batchrun.quality import beliefs
from batchrun.values import LETTERS

_USUAL_FIELDS = ("answer", "label", "labels", "gold")
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}


class Graded(NamedTuple):
    row: Row
    gold: Any  # For a decision, the right option of each part. For a generation, the acceptable texts.

    @property
    def key(self) -> tuple[str, str | None]:
        return self.row["id"], self.row["question_id"]

    @property
    def is_right(self) -> bool:
        return bool((beliefs.picks(self.row) == self.gold).all())


@dataclass
class Question:
    """The rows of one question id that have a gold value."""

    fields: set[str] = field(default_factory=set)
    read_as: str | None = None
    decisions: list[Graded] = field(default_factory=list)
    texts: list[Graded] = field(default_factory=list)
    unmatched: list[Any] = field(default_factory=list)  # Gold values that name no option.
    errors: int = 0


def _loose(text: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(text)).replace("_", " ").casefold().split()).rstrip(".")


def _whole(value: Any) -> int | None:
    with contextlib.suppress(TypeError, ValueError):
        if type(value) is not bool and float(value).is_integer():
            return int(float(value))
    return None


def _by_text(value: Any, choices: list[str]) -> int | None:
    if value in choices:
        return choices.index(value)
    loose = list(map(_loose, choices))
    truth = _TRUTHS.get(_loose(value), {0: False, 1: True}.get(_whole(value)))  # type: ignore[arg-type]
    spellings = [_loose(value), str(_whole(value)), *(word for word, each in _TRUTHS.items() if each is truth)]
    return next((loose.index(each) for each in spellings if loose.count(each) == 1), None)


def _by_letter(value: Any, choices: list[str]) -> int | None:
    letter = str(value).strip(" ().").upper()
    return LETTERS.index(letter) if len(letter) == 1 and letter in LETTERS[: len(choices)] else None


def _counting_from(first: int) -> Callable[[Any, list[str]], int | None]:
    def index(value: Any, choices: list[str]) -> int | None:
        number = _whole(value)
        return number - first if number is not None and 0 <= number - first < len(choices) else None

    return index


READINGS = {"text": _by_text, "letter": _by_letter, "index": _counting_from(0), "number": _counting_from(1)}


class Gold:
    def __init__(self, specs: Iterable[str], read_as: str | None) -> None:
        """Each spec is FIELD or QUESTION=FIELD."""
        pairs = (spec.rpartition("=") for spec in specs)
        self._fields = {question or None: name.strip().lower() for question, _, name in pairs}
        self._read_as = read_as
        self.seen_fields: dict[str, None] = {}

    def questions(self, rows: Iterable[Row]) -> dict[str | None, Question]:
        questions: dict[str | None, Question] = defaultdict(Question)
        waiting: dict[str | None, list[Graded]] = defaultdict(list)
        for row in rows:
            name, value = self._find(row)
            if name is None:
                continue
            question = questions[row["question_id"]]
            question.fields.add(name)
            if row["status"] != "ok":
                question.errors += 1
            elif row["kind"] == "decision":
                waiting[row["question_id"]].append(Graded(row, value))
            else:
                question.texts.append(Graded(row, list(map(str, value if type(value) is list else [value])) or [""]))
        for question_id, graded in waiting.items():
            self._resolve(questions[question_id], graded)
        if strangers := sorted(map(str, self._fields.keys() - questions.keys() - {None})):
            raise Refusal(f"--gold: no row of a question '{strangers[0]}' has the field '{self._fields[strangers[0]]}'")
        return dict(sorted(questions.items(), key=lambda item: item[0] or ""))

    def _find(self, row: Row) -> tuple[str | None, Any]:
        metadata = {name.strip().lower(): value for name, value in json.loads(row["metadata"]).items()}
        self.seen_fields |= dict.fromkeys(metadata)
        names = [self._fields.get(row["question_id"], self._fields.get(None))]
        for name in names if self._fields else [(row["question_id"] or "").lower(), *_USUAL_FIELDS]:
            if metadata.get(name) not in (None, ""):
                return name, metadata[name]
        return None, None

    def _resolve(self, question: Question, graded: list[Graded]) -> None:
        """All of a question's values are read in one way: the first of those that explain the most."""
        names = [self._read_as] if self._read_as else list(READINGS)
        found = {name: [_options(each, READINGS[name]) for each in graded] for name in names}
        counts = {name: sum(option is not None for option in options) for name, options in found.items()}
        question.read_as = best = max(counts, key=counts.__getitem__)
        is_yes_and_no = _loose(graded[0].row["choices"][0]) in ("yes", "true")
        if best == "text" and is_yes_and_no and 0 < counts[best] == counts.get("index"):
            raise Refusal(
                "the gold values 0 and 1 may count the options, or mean no and yes; give --gold-as index or text"
            )
        for each, options in zip(graded, found[best], strict=True):
            if options is None:
                question.unmatched.append(each.gold)
            else:
                question.decisions.append(Graded(each.row, options))


def _options(graded: Graded, read: Callable[[Any, list[str]], int | None]) -> np.ndarray | None:
    value, choices = graded.gold, graded.row["choices"]
    if not beliefs.is_multi_label(graded.row):
        return None if (index := read(value, choices)) is None else np.array([index])
    if type(value) is str and read(value, choices) is None:
        try:
            value = list(json.loads(value))
        except (ValueError, TypeError):
            value = [each.strip() for each in re.split("[;,|]", value) if each.strip()]
    chosen = [read(each, choices) for each in (value if type(value) is list else [value])]
    return None if None in chosen else np.array([int(index not in chosen) for index in range(len(choices))])
