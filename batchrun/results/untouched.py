"""Decides from a file's content whether it is a batchrun export that nobody has edited, and so is safe to overwrite.

`overwrites.py` uses this for files without a recorded digest, such as the exports of releases up to 0.3. A "sign" of
editing is a phrase for the error message. It says that a column was added, a review was filled in, or a cell was
changed. Throughout, `old` is the existing file, and `new` is the export that would replace it.

There are four kinds of tabular export: OpenAI's batch format; the results, with one row per request; the wide table,
which is the manifest (the job's input file) with answer columns appended; and a review, which is part of the wide table
with empty columns for a person's labels.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from batchrun.io.schema import EARLIER_SCHEMAS, SCHEMA, Row
from batchrun.manifests.content import REVIEW_CONTENT
from batchrun.quality.gold import REVIEW_EQUAL, REVIEW_ID, REVIEW_POOL, REVIEW_PROBABILITY
from batchrun.results.read_back import READ_ERRORS, readable_rows_of, rows_of

_NOT_OURS = "it is not an export as batchrun writes them"
_REPORT_HEAD_BYTES = 4096  # An HTML report's <title> is within this many bytes of its start.
_REPORT_TAIL_BYTES = 16  # This is enough for the closing </html> and trailing whitespace.

_OPENAI_COLUMNS = ["id", "custom_id", "response", "error"]
_RESULT_COLUMNS = {*SCHEMA.names, "confidence", "needs_review", "answered_by"}
# A column that the wide table adds to the manifest's own, such as topic_label for the question "topic".
_ANSWER_COLUMN = re.compile(
    r"(?P<question>.+?)_(labels?|confidence|expected|texts?|truncated|read_share|chunk|needs_review|reasoning"
    r"|answered_by|error|reviewed|loglikelihood|is_greedy|perplexity|bits_per_byte)",
    re.DOTALL,
)
# If an old and a new row agree in all these columns, they are taken to hold the same answers to the same input.
_IDENTIFYING_COLUMN = re.compile(rf"id|{REVIEW_ID}|created_at|probabilities|.*_confidence|.*_answered_by", re.DOTALL)
_LABEL_COLUMN = re.compile(r"choice|labels|.*_labels?", re.DOTALL)
# A new calibration changes these, so a difference in them is no sign of editing.
_CALIBRATED_COLUMN = re.compile(r"calibrated|(.*_)?needs_review", re.DOTALL)


def sign_of_editing(old: Path, new: Path, is_up_to_date: bool) -> str | None:
    """Return why `old` cannot be an unedited export, or None if it seems to be one.

    `is_up_to_date` says that `old` was saved after the results and the manifest last changed, so that it should agree
    with `new`.
    """
    if _is_report(old):
        return None
    try:
        old_row = next(rows_of(old), None)
        if old_row is None:
            return _NOT_OURS
        new_row = next(readable_rows_of(new), {})
        sign = _sign_in_columns(list(old_row), list(new_row))
        if sign:
            # In JSON Lines, a column may first appear in a later row, so check again with all the new rows' columns.
            all_columns = dict.fromkeys(name for row in readable_rows_of(new) for name in row)
            sign = _sign_in_columns(list(old_row), list(all_columns))
        sign = sign or _sign_in_review(rows_of(old))
        if sign is None and _export_kind(old_row) == _export_kind(new_row):
            return _sign_in_cells(rows_of(old), readable_rows_of(new), is_up_to_date)
        return sign
    except READ_ERRORS:
        return _NOT_OURS


def _is_report(path: Path) -> bool:
    """Return whether the file is a complete HTML page from `batchrun report`."""
    with path.open("rb") as file:
        head = file.read(_REPORT_HEAD_BYTES).lstrip()
        file.seek(max(path.stat().st_size - _REPORT_TAIL_BYTES, 0))
        tail = file.read().rstrip()
    return head.startswith(b"<!doctype html>") and b"batchrun report</title>" in head and tail.endswith(b"</html>")


def _export_kind(row: Row) -> str:
    """Return which kind of export a row belongs to."""
    if list(row) == _OPENAI_COLUMNS:
        return "openai"
    if _are_result_columns(list(row)):
        return "results"
    return "review" if REVIEW_ID in row else "wide"


def _sign_in_columns(old_columns: list[str], new_columns: list[str]) -> str | None:
    """Look for a column that no export of ours would have."""
    if old_columns == _OPENAI_COLUMNS:
        return None
    if _are_result_columns(old_columns):
        added_columns = [name for name in old_columns if name not in _RESULT_COLUMNS]
    else:
        questions = _questions_in(old_columns)
        if not questions:
            return _NOT_OURS
        added_columns = _added_to_wide_table(old_columns, new_columns, questions)
    if added_columns:
        return f"the column '{added_columns[0]}' has been added to it"
    return None


def _are_result_columns(columns: list[str]) -> bool:
    """Return whether these are the columns of a results export, judging by those that every release has written."""
    return set(EARLIER_SCHEMAS[0].names) <= set(columns)


def _questions_in(columns: list[str]) -> set[str]:
    """Return the ids of the questions that a wide table with these columns answers."""
    # A question with options has a "_confidence" column, and one that generates text has a "_truncated" column.
    answer_columns = [name for name in columns if name.endswith(("_confidence", "_truncated", "_loglikelihood"))]
    if columns and columns[-1].endswith("_error"):  # A question with only invalid requests has just this column.
        answer_columns.append(columns[-1])
    # An export adds the prefix "batchrun_" to avoid a clash with one of the manifest's own columns.
    return {_without_suffix(name).removeprefix("batchrun_") for name in answer_columns}


def _without_suffix(column: str) -> str:
    """Return a column's name up to its last underscore: "topic" for "topic_confidence"."""
    prefix, _, _ = column.rpartition("_")
    return prefix


def _added_to_wide_table(old_columns: list[str], new_columns: list[str], questions: set[str]) -> list[str]:
    """Return the columns of the old wide table that are neither answer columns nor from the manifest."""
    answer_columns = [name for name in old_columns if _is_answer_column(name, questions, old_columns)]
    is_new_wide = _questions_in(new_columns) and not _are_result_columns(new_columns)
    if is_new_wide:
        known_columns = new_columns
    else:
        # The new export lacks the manifest's columns, so assume that they are the ones before the first answer column.
        first_answer_index = old_columns.index(answer_columns[0])
        known_columns = old_columns[:first_answer_index]
    return [name for name in old_columns if name not in answer_columns and name not in known_columns]


def _is_answer_column(name: str, questions: set[str], columns: list[str]) -> bool:
    """Return whether an export adds a column of this name for one of these questions, or for a review."""
    if name in (REVIEW_ID, REVIEW_CONTENT, REVIEW_PROBABILITY, REVIEW_POOL, REVIEW_EQUAL):
        return True
    name = name.removeprefix("batchrun_")
    match = _ANSWER_COLUMN.fullmatch(name)
    if match and match["question"] in questions:
        return True
    # A question that generates text also has a column for each property of its JSON schema, so allow any suffix.
    return any(name.startswith(f"{question}_") and f"{question}_truncated" in columns for question in questions)


def _sign_in_review(rows: Iterator[Row]) -> str | None:
    """Look for a label that a person has filled in, if the rows are those of a review."""
    for row in rows:
        if REVIEW_ID not in row:
            return None
        questions = _questions_in(list(row))
        for question in sorted(questions):
            if _comparable(row.get(f"{question}_reviewed")) != "":
                return f"its column '{question}_reviewed' has been filled in"
    return None


def _sign_in_cells(old_rows: Iterator[Row], new_rows: Iterator[Row], is_up_to_date: bool) -> str | None:
    """Look for an edited cell by comparing the files row by row, skipping rows whose input or answers differ."""
    sign = None
    num_matched = 0
    num_unmatched = 0
    for row_number, (old, new) in enumerate(zip(old_rows, new_rows, strict=False), 1):
        differing = _differing_columns(old, new)
        if any(_IDENTIFYING_COLUMN.fullmatch(name) for name in differing):
            num_unmatched += 1
            continue
        num_matched += 1
        if differing and sign is None:
            edited = _edited_columns(old, new, differing, is_up_to_date)
            if edited:
                sign = f"its row {row_number} has another '{edited[0]}' than the job"
    # With 16-bit floats, unrelated answers often have exactly the same confidence, so a few rows may match by chance.
    # Trust the sign only if most rows match.
    return sign if num_matched > num_unmatched else None


def _differing_columns(old: Row, new: Row) -> list[str]:
    """Return the columns in which two rows differ, ignoring differences that are due to the file format."""
    unequal = [name for name in old if name in new and old[name] != new[name]]
    return [name for name in unequal if _comparable(old[name]) != _comparable(new[name])]


def _edited_columns(old: Row, new: Row, differing: list[str], is_up_to_date: bool) -> list[str]:
    """Return those of the differing columns that only a person can have changed.

    If the old file is up to date, any differing label or scalar counts. Otherwise, the labels count only if nothing
    else differs. Cells that are empty in the old file, and columns that depend on the calibration, are ignored.
    """
    suspects = [name for name in differing if _comparable(old[name]) != "" and not _CALIBRATED_COLUMN.fullmatch(name)]
    if is_up_to_date:
        return [name for name in suspects if _is_label(name, old) or (_is_scalar(old[name]) and _is_scalar(new[name]))]
    if all(_is_label(name, old) for name in suspects):
        return suspects
    return []  # The row's input may have changed since the old export.


def _is_label(name: str, row: Row) -> bool:
    """Return whether the column holds the model's chosen option, which cannot change unless its confidence does."""
    confidence = row.get(f"{_without_suffix(name)}_confidence") or row.get("probabilities")
    return bool(_LABEL_COLUMN.fullmatch(name) and confidence)


def _is_scalar(value: Any) -> bool:
    """Return whether the cell is not a list or an object, even as text. Those differ between formats and releases."""
    if value is None:
        return True
    return isinstance(value, str | int | float) and not str(value).startswith(("[", "{"))


def _comparable(value: Any) -> str | float:
    """Normalise a cell so that it compares equal across formats and releases.

    This ignores its type, case and surrounding whitespace, and the leading apostrophe that a CSV export adds to stop
    spreadsheets from running it as a formula.
    """
    if value is None:
        return ""
    text = msgspec.json.encode(value, enc_hook=str).decode() if isinstance(value, list | dict) else str(value)
    text = text.strip().lstrip("'").strip().casefold()
    if text != "nan":  # As a float, it would differ from itself.
        with contextlib.suppress(ValueError):
            return float(text)
    return text
