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
from batchrun.requests import GOLD, GOLD_FIELDS, OPTION_LABELS, SEEN
from batchrun.values import LETTERS, parsed_list, without_markers

STALE = "stale"  # As a row's status.
REVIEW_ID = "batchrun_id"  # The column by which a review's file names its rows.
_REVIEWED = "_reviewed"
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
    stale: int = 0  # Answers to what the manifest no longer asks.
    seen: int = 0  # Rows whose gold values the model was shown, or a head was fitted on.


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
    bare = without_markers(choices)
    if bare and _loose(value) not in map(_loose, [*bare, *choices]):  # It may be an option's own marker.
        choices, value = [x.removesuffix(y).strip(" ().:") for x, y in zip(choices, bare, strict=True)], str(value)
    loose = list(map(_loose, bare if bare and _loose(value) in map(_loose, bare) else choices))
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


def reviewed_column(question_id: str | None) -> str:
    return f"{'predicted' if question_id is None else question_id}_reviewed"


class Gold:
    def __init__(self, specs: Iterable[str], read_as: str | None, files: dict[str, list[Row]] | None = None) -> None:
        """Each spec is FIELD or QUESTION=FIELD. `files` has further rows by id, whose values beat the manifest's."""
        pairs = (spec.rpartition("=") for spec in specs)
        self._fields = {question or None: name.strip().lower() for question, _, name in pairs}
        self._read_as, self._files, self.is_named = read_as, files or {}, bool(self._fields or files)
        self.seen_fields: dict[str, None] = {}
        self.unknown_ids = set(self._files)

    def has_value(self, row: Row) -> bool:
        return any(each is not None for each in self._candidates(row).values())

    def questions(self, rows: Iterable[Row]) -> dict[str | None, Question]:
        """Each question has one gold field: the first of the usual ones that any of its rows has."""
        found: dict[str | None, list[tuple[Row, Row]]] = defaultdict(list)
        for row in rows:
            if values := self._candidates(row):
                found[row["question_id"]].append((row, values))
        questions: dict[str | None, Question] = defaultdict(Question)
        waiting: dict[tuple[str | None, str], list[Graded]] = defaultdict(list)
        for question_id, pairs in found.items():
            present = {name for _, values in pairs for name in values}
            usual = next((name for name in self._names(question_id) if name in present), "")
            for row, values in pairs:
                if values.get(name := _REVIEWED if _REVIEWED in values else usual) is None:
                    continue
                question = questions[question_id]
                question.fields.add(name.removeprefix("_") if name in (GOLD, _REVIEWED) else name)
                if row["status"] != "ok":
                    question.errors += row["status"] == "error"
                    question.stale += row["status"] == STALE
                elif _is_seen(row):
                    question.seen += 1
                elif row["kind"] == "decision":
                    waiting[question_id, name].append(Graded(row, values[name]))
                else:
                    question.texts.append(Graded(row, _texts(values[name])))
        for (question_id, _), graded in waiting.items():
            self._resolve(questions[question_id], graded)
        if self._files and all(name != _REVIEWED for pairs in found.values() for _, x in pairs for name in x):
            raise Refusal(
                "--gold-file has no gold value for any of these rows; fill in its columns that end in _reviewed, or "
                "name the column that you corrected with --gold"
            )
        if strangers := sorted(map(str, self._fields.keys() - questions.keys() - {None})):
            raise Refusal(f"--gold: no row of a question '{strangers[0]}' has the field '{self._fields[strangers[0]]}'")
        return dict(sorted(questions.items(), key=lambda item: item[0] or ""))

    def values_of(self, question_id: str | None, fields: Row) -> Row:
        """Those of its fields that could be the question's gold and are not empty, the likeliest first."""
        fields = {name.strip().lower(): value for name, value in fields.items()}
        return {name: fields[name] for name in self._names(question_id) if fields.get(name) not in (None, "")}

    def _names(self, question_id: str | None) -> list[str]:
        if named := self._fields.get(question_id, self._fields.get(None)):
            return [named]
        return [GOLD] if self._fields else [GOLD, (question_id or "").lower(), *GOLD_FIELDS]

    def _candidates(self, row: Row) -> Row:
        """A task's gold field counts even where it is empty."""
        metadata = {name.strip().lower(): value for name, value in json.loads(row["metadata"]).items()}
        self.seen_fields |= dict.fromkeys(metadata)
        self.unknown_ids.discard(row["id"])
        question_id, column = row["question_id"], reviewed_column(row["question_id"]).lower()
        found = {GOLD: None} if GOLD in metadata and GOLD in self._names(question_id) else {}
        found |= self.values_of(question_id, metadata)
        reviews = [metadata.get(column)]
        for other in self._files.get(row["id"], ()):  # A review's file also has the manifest's own columns.
            is_plain = self._fields or REVIEW_ID not in other
            reviews[:0] = [other.get(column), *(self.values_of(question_id, other).values() if is_plain else ())]
        latest = next((each for each in reviews if each not in (None, "")), None)
        return found if latest is None else found | {_REVIEWED: latest}

    def _resolve(self, question: Question, graded: list[Graded]) -> None:
        """All of a question's values are read in one way: the first of those that explain the most."""
        graded = [each if self._read_as else _through_labels(each) for each in graded]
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


def _is_seen(row: Row) -> bool:
    return SEEN in row["metadata"] and json.loads(row["metadata"]).get(SEEN) is True


def _texts(value: Any) -> list[str]:
    """Of a list, of a cell that holds one, or of an answer as SQuAD has it."""
    listed = parsed_list(value)
    if type(listed) is dict and ("text" in listed or "aliases" in listed):
        listed = listed.get("text", listed.get("aliases"))
    elif type(listed) is dict or (type(value) is str and not (type(listed) is list and {*map(type, listed)} == {str})):
        return [value if type(value) is str else json.dumps(value, ensure_ascii=False)]
    texts = [
        str(x["text"] if type(x) is dict and "text" in x else x) for x in (listed if type(listed) is list else [listed])
    ]
    is_cell = type(value) is str  # The answer may itself be a JSON list.
    return [*texts, *[value] * is_cell] or [""]


def _through_labels(graded: Graded) -> Graded:
    """Where a row labels its own options, a gold value that is such a label becomes the option's text."""
    if OPTION_LABELS in graded.row["metadata"]:
        labels = json.loads(graded.row["metadata"]).get(OPTION_LABELS, [])[: len(graded.row["choices"])]
        if (at := _by_text(graded.gold, labels) if labels else None) is not None:
            return Graded(graded.row, graded.row["choices"][at])
    return graded


def _options(graded: Graded, read: Callable[[Any, list[str]], int | None]) -> np.ndarray | None:
    value, choices = graded.gold, graded.row["choices"]
    if not beliefs.is_multi_label(graded.row):
        return None if (index := read(value, choices)) is None else np.array([index])
    if type(value) is str and read(value, choices) is None:
        listed = parsed_list(value)
        value = listed if type(listed) is list else [each.strip() for each in re.split("[;,|]", value) if each.strip()]
    chosen = [read(each, choices) for each in (value if type(value) is list else [value])]
    return None if None in chosen else np.array([int(index not in chosen) for index in range(len(choices))])
