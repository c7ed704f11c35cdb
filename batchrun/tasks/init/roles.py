"""Guesses what each column of a table is for, from its name and its first values. `batchrun init` calls `roles_in`.

A column goes by a task's expression for it, such as post.body or row["Ticket text"]. The gold column has the right
answers, and a class is one of the distinct values in a column of labels.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from batchrun.core import values
from batchrun.core.requests import GOLD_FIELDS
from batchrun.manifests.extras.images import IMAGE_NAME, images_in
from batchrun.manifests.extras.options import OPTION_LISTS, option_columns
from batchrun.manifests.extras.passages import is_unseen_text, names_passage
from batchrun.manifests.extras.settings import tools_in
from batchrun.manifests.record import folded

Columns = dict[str, list[Any]]  # By a task's expression for the column: the values that are not empty.

_FEW_CLASSES = 20  # For a column whose name does not say that it holds labels.
_MAX_CLASSES = 200
_MAX_CLASS_CHARACTERS = 200
# Texts are prose from this mean length on.
_PROSE_WORDS = 3
_PROSE_CHARACTERS = 40
# These find one of their words within a name, where no other letter touches it. An id's word must come last.
_ID_NAME = re.compile(r"(^|[^a-z])(id|key|uid|uuid|ref|no|number)$")
_ANSWER_NAME = re.compile(r"(^|[^a-z])(gold|labels?|answers?|solution|truth|correct|expected|target)([^a-z]|$)")
_CLASS_NAME = re.compile(r"(^|[^a-z])(category|class|intent|sentiment|topic|emotion|verdict)([^a-z]|$)")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|unnamed: 0")
_KEY_IN_BRACKETS = re.compile(r"\[['\"](.*)['\"]\]$")  # As at the end of row["Ticket text"].
_EXPLANATIONS = ("explanation", "rationale", "reasoning", "justification")


@dataclass
class Roles:
    """What the columns are for. Each is given as a task's expression for it."""

    id: str | None = None
    gold: str | None = None
    question: str | None = None
    options: str | None = None
    chat: str | None = None
    chat_has_reply: bool = False
    tools: str | None = None
    images: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


def name_of(column: str) -> str:
    """Return the folded name at the end of an expression like post.body or row["Ticket text"]."""
    match = _KEY_IN_BRACKETS.search(column)
    if match:
        return folded(match[1])
    return folded(column.split(".")[-1])


def is_prose(cells: list[Any]) -> bool:
    """Return whether these are texts of several words."""
    if set(map(type, cells)) != {str}:
        return False
    mean_words = fmean(len(text.split()) for text in cells)
    mean_characters = fmean(map(len, cells))
    return mean_words >= _PROSE_WORDS or mean_characters >= _PROSE_CHARACTERS


def classes_among(cells: Iterable[Any], max_classes: int = _MAX_CLASSES) -> list[str]:
    """Return the sorted labels, or none if these do not look like labels."""
    classes: set[str] = set()
    count = 0
    for cell in cells:
        count += 1
        classes.add(str(cell))
        may_be_label = type(cell) in (str, int, bool) and len(str(cell)) <= _MAX_CLASS_CHARACTERS
        if not may_be_label or len(classes) > max_classes:
            return []
    classes = {name for name in classes if name.strip()}
    # A few labels may each come only once in a small table, but many must recur.
    max_distinct = max(count - 1, 2) if len(classes) <= _FEW_CLASSES else count // 2
    return sorted(classes) if 2 <= len(classes) <= max_distinct else []


def roles_in(columns: Columns, num_rows: int) -> Roles:
    """Return the roles, in which no column that may give the answer away is among the texts."""
    roles = Roles(id=_id_column(columns, num_rows))
    by_name = {name_of(column): column for column, cells in columns.items() if cells and column != roles.id}
    roles.question = by_name.get("question")
    if "tools" in by_name and any(map(tools_in, columns[by_name["tools"]])):
        roles.tools = by_name["tools"]
    roles.images = [
        column for name, column in by_name.items() if IMAGE_NAME.fullmatch(name) and _are_local_images(columns[column])
    ]

    options: list[str] = []  # Columns of one option each.
    option_lists: list[str] = []  # Columns that hold all of a row's options.
    if roles.question:
        options = [by_name[name] for name in option_columns(by_name)]
        option_lists = [by_name[name] for name in ("choices", *OPTION_LISTS) if name in by_name]
        roles.options = f"[{', '.join(options)}]" if options else next(iter(option_lists), None)
    elif "messages" in by_name:
        chats = [chat for chat in map(values.parsed_list, columns[by_name["messages"]]) if _is_chat(chat)]
        roles.chat = by_name["messages"] if chats else None
        roles.chat_has_reply = any(chat[-1].get("role") == "assistant" for chat in chats)

    taken = (roles.question, roles.chat, roles.tools, *roles.images, *options, *option_lists)
    rest = {column: columns[column] for column in by_name.values() if column not in taken}
    is_asked = bool(roles.question or roles.chat)  # The rows have questions of their own.
    roles.gold = None if roles.chat_has_reply else _gold_column(rest, is_asked)
    rest.pop(roles.gold or "", None)
    roles.texts = _text_columns(rest, is_asked)
    return roles


def _id_column(columns: Columns, num_rows: int) -> str | None:
    """Return a column of unique values that is named like an id, or else the first column if it holds codes."""
    unique = []
    for column, cells in columns.items():
        has_id_types = set(map(type, cells)) <= {str, int}
        if has_id_types and len(set(cells)) == num_rows and name_of(column) not in GOLD_FIELDS:
            unique.append(column)
    named = [column for column in unique if _ID_NAME.search(name_of(column))]
    if named:
        return named[0]
    first = next(iter(columns), None)
    if len(columns) < 2 or first not in unique or name_of(first) in ("text", "question"):
        return None
    is_code = all(" " not in str(cell) and str(cell).isascii() for cell in columns[first])
    return first if is_code and not IMAGE_NAME.fullmatch(name_of(first)) else None


def _are_local_images(cells: list[Any]) -> bool:
    images = [image for cell in cells for image in images_in(cell)]
    return bool(images) and not any(image.startswith(("http://", "https://")) for image in images)


def _is_chat(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(message) is dict for message in value)


def _longest_text(columns: Columns) -> str | None:
    """Return the column of texts whose mean length is greatest, or None if there is no column of texts."""
    texts = [column for column, cells in columns.items() if set(map(type, cells)) == {str}]
    return max(texts, key=lambda column: fmean(map(len, columns[column])), default=None)


def _gold_column(columns: Columns, is_asked: bool) -> str | None:
    """Return the column of right answers, going by the names first.

    `is_asked` says that the rows have questions of their own. If they have none, any column of labels will do.
    """
    names = {name_of(column): column for column in columns}
    candidates = [names[name] for name in GOLD_FIELDS if name in names]
    candidates += [column for name, column in names.items() if _ANSWER_NAME.search(name)]
    if is_asked:
        return next(iter(candidates), None)
    longest = _longest_text(columns)
    if "label_text" in names:  # Beside a number in `label`, it has the class's name.
        candidates.insert(0, names["label_text"])
    candidates += [column for name, column in names.items() if _CLASS_NAME.search(name) and column != longest]
    for column, cells in reversed(columns.items()):  # Labels tend to come last.
        if column != longest and _holds_labels(column, cells):
            candidates.append(column)
    # Some text must be left for the model to read.
    usable = [column for column in candidates if _longest_text(_without(columns, column))]
    return next(iter(usable), None)


def _holds_labels(column: str, cells: list[Any]) -> bool:
    """Return whether the cells look like labels. Notes are sentences too, but they seldom recur."""
    classes = classes_among(cells, _FEW_CLASSES)
    if not classes or _PANDAS_INDEX.fullmatch(name_of(column)):
        return False
    a_third_are_repeats = 3 * len(classes) <= 2 * len(cells)
    return a_third_are_repeats or not is_prose(cells)


def _without(columns: Columns, unwanted: str) -> Columns:
    return {column: cells for column, cells in columns.items() if column != unwanted}


def _text_columns(columns: Columns, is_asked: bool) -> list[str]:
    """Return the columns that make up the document. Rows without a question of their own need at least one."""

    def tells_answer(name: str) -> bool:
        is_class = not is_asked and _CLASS_NAME.search(name)
        return bool(is_class or _ANSWER_NAME.search(name)) or name in (*GOLD_FIELDS, *_EXPLANATIONS)

    harmless = {column: cells for column, cells in columns.items() if not tells_answer(name_of(column))}
    texts = []
    for column, cells in harmless.items():
        is_passage = names_passage(name_of(column)) and is_unseen_text(cells, shown="")
        if is_prose(cells) or is_passage:
            texts.append(column)
    if texts or is_asked:
        return texts
    longest = _longest_text(harmless) or _longest_text(columns)
    return [longest] if longest else []
