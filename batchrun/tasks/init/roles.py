"""Guesses what each column of a table is for, from its name and its first values. `batchrun init` calls `roles_in`.

A column is identified by the Jinja expression that selects it, such as post.body or row["Ticket text"]. The "gold"
column holds the right answers, and a "class" is one of the distinct values in a column of labels.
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
from batchrun.manifests.extras.passages import is_passage_column, is_unseen_text
from batchrun.manifests.extras.settings import tools_in
from batchrun.manifests.record import folded

Columns = dict[str, list[Any]]  # This maps each column's expression to its non-empty values.

# A column that is not named like a label column may have at most this many classes. Above this number, any column also
# has to repeat its values more often to count as labels.
_FEW_CLASSES = 20
_MAX_CLASSES = 200
_MAX_CLASS_CHARACTERS = 200
# A column counts as prose if its mean length reaches either of these.
_PROSE_WORDS = 3
_PROSE_CHARACTERS = 40
# These match whole words in a column's name: "ticket_id" matches, but "valid" does not. An id word must come last.
_ID_NAME = re.compile(r"(^|[^a-z])(id|key|uid|uuid|ref|no|number)$")
_ANSWER_NAME = re.compile(r"(^|[^a-z])(gold|labels?|answers?|solution|truth|correct|expected|target)([^a-z]|$)")
_CLASS_NAME = re.compile(r"(^|[^a-z])(category|class|intent|sentiment|topic|emotion|verdict)([^a-z]|$)")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|unnamed: 0")  # These are the names that pandas gives a saved index.
_KEY_IN_BRACKETS = re.compile(r"\[['\"](.*)['\"]\]$")  # This captures the key in row["Ticket text"].
_EXPLANATIONS = ("explanation", "rationale", "reasoning", "justification")


@dataclass
class Roles:
    """The guessed purpose of the columns. Each string is a Jinja expression that selects a column."""

    id: str | None = None
    gold: str | None = None
    question: str | None = None
    options: str | None = None  # This is one column of option lists, or several columns written as "[a, b, c]".
    chat: str | None = None  # This column holds lists of chat messages.
    chat_has_reply: bool = False  # Whether any chat ends with an assistant message.
    tools: str | None = None
    images: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # These columns make up the document that the model reads.


def name_of(column: str) -> str:
    """Return the last name in an expression, trimmed and in lower case. For example, post.Body gives "body"."""
    match = _KEY_IN_BRACKETS.search(column)
    if match:
        return folded(match[1])
    return folded(column.split(".")[-1])


def is_prose(cells: list[Any]) -> bool:
    """Return whether the cells are all strings, and are long enough on average to be prose."""
    if set(map(type, cells)) != {str}:
        return False
    mean_words = fmean(len(text.split()) for text in cells)
    mean_characters = fmean(map(len, cells))
    return mean_words >= _PROSE_WORDS or mean_characters >= _PROSE_CHARACTERS


def classes_among(cells: Iterable[Any], max_classes: int = _MAX_CLASSES) -> list[str]:
    """Return the distinct labels, sorted, or an empty list if the cells do not look like labels."""
    classes: set[str] = set()
    count = 0
    for cell in cells:
        count += 1
        classes.add(str(cell))
        may_be_label = type(cell) in (str, int, bool) and len(str(cell)) <= _MAX_CLASS_CHARACTERS
        if not may_be_label or len(classes) > max_classes:
            return []
    classes = {name for name in classes if name.strip()}
    # With few classes, one repeated value is enough, and two classes need none, since the table may be tiny. With many
    # classes, each must occur at least twice on average.
    max_distinct = max(count - 1, 2) if len(classes) <= _FEW_CLASSES else count // 2
    return sorted(classes) if 2 <= len(classes) <= max_distinct else []


def roles_in(columns: Columns, num_rows: int) -> Roles:
    """Guess each column's role. Columns that could reveal the answer are kept out of the document where possible."""
    roles = Roles(id=_id_column(columns, num_rows))
    by_name = {name_of(column): column for column, cells in columns.items() if cells and column != roles.id}
    roles.question = by_name.get("question")
    if "tools" in by_name and any(map(tools_in, columns[by_name["tools"]])):
        roles.tools = by_name["tools"]
    roles.images = [
        column for name, column in by_name.items() if IMAGE_NAME.fullmatch(name) and _are_local_images(columns[column])
    ]

    options: list[str] = []  # Each of these columns holds one option.
    option_lists: list[str] = []  # Each of these columns holds all of a row's options.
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
    has_own_questions = bool(roles.question or roles.chat)
    roles.gold = None if roles.chat_has_reply else _gold_column(rest, has_own_questions)
    rest.pop(roles.gold or "", None)
    roles.texts = _text_columns(rest, has_own_questions)
    return roles


def _id_column(columns: Columns, num_rows: int) -> str | None:
    """Return a column of unique values that is named like an id.

    Failing that, return the first column if its values are unique and look like identifiers: ASCII without spaces.
    """
    unique = []
    for column, cells in columns.items():
        has_id_types = set(map(type, cells)) <= {str, int}
        if has_id_types and len(set(cells)) == num_rows and name_of(column) not in GOLD_FIELDS:
            unique.append(column)
    named = [column for column in unique if _ID_NAME.search(name_of(column))]
    if named:
        return named[0]
    first = next(iter(columns), None)
    if len(columns) < 2 or first not in unique:
        return None
    if name_of(first) in ("text", "question"):
        return None
    looks_like_ids = all(" " not in str(cell) and str(cell).isascii() for cell in columns[first])
    return first if looks_like_ids and not IMAGE_NAME.fullmatch(name_of(first)) else None


def _are_local_images(cells: list[Any]) -> bool:
    images = [image for cell in cells for image in images_in(cell)]
    return bool(images) and not any(image.startswith(("http://", "https://")) for image in images)


def _is_chat(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(message) is dict for message in value)


def _longest_text(columns: Columns) -> str | None:
    """Return the column of texts whose mean length is greatest, or None if there is no column of texts."""
    texts = [column for column, cells in columns.items() if set(map(type, cells)) == {str}]
    return max(texts, key=lambda column: fmean(map(len, columns[column])), default=None)


def _gold_column(columns: Columns, has_own_questions: bool) -> str | None:
    """Return the column of right answers, judging first by the columns' names and then by their values.

    If the rows have no questions of their own, the task is assumed to be classification, so any column of labels will
    do.
    """
    names = {name_of(column): column for column in columns}
    candidates = [names[name] for name in GOLD_FIELDS if name in names]
    candidates += [column for name, column in names.items() if _ANSWER_NAME.search(name)]
    if has_own_questions:
        return next(iter(candidates), None)
    longest = _longest_text(columns)
    if "label_text" in names:  # In such datasets `label` holds a number, and `label_text` the class's name.
        candidates.insert(0, names["label_text"])
    candidates += [column for name, column in names.items() if _CLASS_NAME.search(name) and column != longest]
    for column, cells in reversed(columns.items()):  # Labels tend to come last.
        if column != longest and _holds_labels(column, cells):
            candidates.append(column)
    # A column can be the gold column only if another text column is left for the model to read.
    usable = [column for column in candidates if _longest_text(_without(columns, column))]
    return next(iter(usable), None)


def _holds_labels(column: str, cells: list[Any]) -> bool:
    """Return whether the cells look like labels. Sentences count only if they repeat, which notes seldom do."""
    classes = classes_among(cells, _FEW_CLASSES)
    if not classes or _PANDAS_INDEX.fullmatch(name_of(column)):
        return False
    repeats_often = 3 * len(classes) <= 2 * len(cells)  # At least a third of the cells repeat an earlier value.
    return repeats_often or not is_prose(cells)


def _without(columns: Columns, unwanted: str) -> Columns:
    return {column: cells for column, cells in columns.items() if column != unwanted}


def _text_columns(columns: Columns, has_own_questions: bool) -> list[str]:
    """Return the columns that make up the document. Rows without a question of their own need at least one."""

    def may_reveal_answer(name: str) -> bool:
        is_class = not has_own_questions and _CLASS_NAME.search(name)
        return bool(is_class or _ANSWER_NAME.search(name)) or name in (*GOLD_FIELDS, *_EXPLANATIONS)

    harmless = {column: cells for column, cells in columns.items() if not may_reveal_answer(name_of(column))}
    texts = []
    for column, cells in harmless.items():
        # With nothing shown, `is_unseen_text` just tests that some cell is more than a number or a short identifier.
        is_passage = is_passage_column(name_of(column)) and is_unseen_text(cells, shown="")
        if is_prose(cells) or is_passage:
            texts.append(column)
    if texts or has_own_questions:
        return texts
    longest = _longest_text(harmless) or _longest_text(columns)
    return [longest] if longest else []
