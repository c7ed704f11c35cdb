"""Tells from its content whether a file is an export that nobody has edited.

This is for files whose digest we do not know, such as the exports of releases up to 0.3.
"""

import codecs
import contextlib
import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.io.export import as_rows
from batchrun.io.schema import EARLIER_SCHEMAS, SCHEMA, Row
from batchrun.manifests.content import REVIEW_CONTENT
from batchrun.manifests.record import ARROW_FILE_MAGIC, PARQUET_MAGIC
from batchrun.quality.gold import REVIEW_ID

_NOT_OURS = "it is not an export as batchrun writes them"
_READ_ERRORS = (ValueError, csv.Error, pa.ArrowException, OSError)

_OPENAI_COLUMNS = ["id", "custom_id", "response", "error"]
_RESULT_COLUMNS = {*SCHEMA.names, "confidence", "needs_review", "answered_by"}
_ANSWER_COLUMN = re.compile(
    r"(?P<question>.+?)_(labels?|confidence|expected|texts?|truncated|read_share|chunk|needs_review|reasoning"
    r"|answered_by|error|reviewed)",
    re.DOTALL,
)
# Two rows that agree in these hold the same answers to the same input.
_IDENTIFYING_COLUMN = re.compile(rf"id|{REVIEW_ID}|created_at|probabilities|.*_confidence|.*_answered_by", re.DOTALL)
_LABEL_COLUMN = re.compile(r"choice|labels|.*_labels?", re.DOTALL)
_CALIBRATED_COLUMN = re.compile(r"calibrated|(.*_)?needs_review", re.DOTALL)

# We quote all text and every empty cell, which spreadsheets and libraries do not when they save a file again.
_CSV_CELL = r'(?:"[^"]*")+|[-+.0-9eE]+|True|False|nan|-?inf'
_CSV_ROW = re.compile(rf"(?:{_CSV_CELL})(?:,(?:{_CSV_CELL}))*\r\n")


def sign_of_editing(old: Path, new: Path, is_up_to_date: bool) -> str | None:
    """Return why `old` cannot be an untouched export, or None if it seems to be one.

    `new` is the export that would replace it. `is_up_to_date` says that `old` was saved after the answers and the
    manifest last changed, so that the two should agree.
    """
    if _is_report(old):
        return None
    try:
        old_row = next(_rows_of(old), None)
        if old_row is None:
            return _NOT_OURS
        new_row = next(_readable_rows_of(new), {})
        sign = _sign_in_columns(list(old_row), list(new_row))
        if sign:  # In JSON Lines, a column may first appear in a later row.
            all_columns = dict.fromkeys(name for row in _readable_rows_of(new) for name in row)
            sign = _sign_in_columns(list(old_row), list(all_columns))
        sign = sign or _sign_in_review(_rows_of(old))
        if sign is None and _shape_of(old_row) == _shape_of(new_row):
            return _sign_in_cells(_rows_of(old), _readable_rows_of(new), is_up_to_date)
        return sign
    except _READ_ERRORS:
        return _NOT_OURS


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096).lstrip()
        file.seek(max(path.stat().st_size - 16, 0))
        end = file.read().rstrip()
    return start.startswith(b"<!doctype html>") and b"batchrun report</title>" in start and end.endswith(b"</html>")


def _shape_of(row: Row) -> str:
    if list(row) == _OPENAI_COLUMNS:
        return "openai"
    if _are_result_columns(list(row)):
        return "results"
    return "review" if REVIEW_ID in row else "wide"


def _sign_in_columns(old_columns: list[str], new_columns: list[str]) -> str | None:
    if old_columns == _OPENAI_COLUMNS:
        return None
    if _are_result_columns(old_columns):
        strangers = [name for name in old_columns if name not in _RESULT_COLUMNS]
    elif questions := _questions_in(old_columns):
        strangers = _added_to_wide_table(old_columns, new_columns, questions)
    else:
        return _NOT_OURS
    return f"the column '{strangers[0]}' has been added to it" if strangers else None


def _are_result_columns(columns: list[str]) -> bool:
    return set(EARLIER_SCHEMAS[0].names) <= set(columns)


def _questions_in(columns: list[str]) -> set[str]:
    """Return the ids of the questions that a wide table with these columns answers."""
    telling = [name for name in columns if name.endswith(("_confidence", "_truncated"))]
    if columns and columns[-1].endswith("_error"):  # A question whose requests are all bad has no other column.
        telling.append(columns[-1])
    return {name.rpartition("_")[0].removeprefix("batchrun_") for name in telling}


def _added_to_wide_table(old_columns: list[str], new_columns: list[str], questions: set[str]) -> list[str]:
    """Return the columns of an old wide table that are neither ours nor the manifest's."""
    ours = [name for name in old_columns if _is_answer_column(name, questions, old_columns)]
    if _questions_in(new_columns) and not _are_result_columns(new_columns):
        own = new_columns
    else:  # The new export does not show the manifest's columns, but they always come first.
        own = old_columns[: old_columns.index(ours[0])]
    return [name for name in old_columns if name not in ours and name not in own]


def _is_answer_column(name: str, questions: set[str], columns: list[str]) -> bool:
    if name in (REVIEW_ID, REVIEW_CONTENT):
        return True
    name = name.removeprefix("batchrun_")
    found = _ANSWER_COLUMN.fullmatch(name)
    if found and found["question"] in questions:
        return True
    # A generation has a column for each property of its JSON schema.
    return any(name.startswith(f"{question}_") and f"{question}_truncated" in columns for question in questions)


def _sign_in_review(rows: Iterator[Row]) -> str | None:
    for row in rows:
        if REVIEW_ID not in row:
            return None
        questions = _questions_in(list(row))
        for question in sorted(questions):
            if _comparable(row.get(f"{question}_reviewed")) != "":
                return f"its column '{question}_reviewed' has been filled in"
    return None


def _sign_in_cells(old_rows: Iterator[Row], new_rows: Iterator[Row], is_up_to_date: bool) -> str | None:
    """Look for a cell that was typed over, in the rows that hold the same answers as the new export's."""
    sign = None
    num_matched = 0
    num_unmatched = 0
    for number, (old, new) in enumerate(zip(old_rows, new_rows, strict=False), 1):
        differing = [name for name in old if name in new and old[name] != new[name]]
        differing = [name for name in differing if _comparable(old[name]) != _comparable(new[name])]
        if any(map(_IDENTIFYING_COLUMN.fullmatch, differing)):
            num_unmatched += 1
            continue
        num_matched += 1
        typed = [name for name in differing if _comparable(old[name]) != "" and not _CALIBRATED_COLUMN.fullmatch(name)]
        if is_up_to_date:
            typed = [name for name in typed if _is_label(name, old) or (_is_plain(old[name]) and _is_plain(new[name]))]
        elif not all(_is_label(name, old) for name in typed):  # The row's input may have changed since.
            continue
        if typed and sign is None:
            sign = f"its row {number} has another '{typed[0]}' than the job"
    # In 16 bits, different answers often have the same confidence, so a few matches are only chance.
    return sign if num_matched > num_unmatched else None


def _is_label(name: str, row: Row) -> bool:
    """Return whether the column holds a decision, which cannot change while its confidence stays the same."""
    confidence = row.get(f"{name.rpartition('_')[0]}_confidence") or row.get("probabilities")
    return bool(_LABEL_COLUMN.fullmatch(name) and confidence)


def _is_plain(value: Any) -> bool:
    """Return whether every format and release writes this cell alike, which is not so for lists and objects."""
    return value is None or (isinstance(value, str | int | float) and not str(value).startswith(("[", "{")))


def _comparable(value: Any) -> str | float:
    """Return a cell without what differs between formats and releases: its type, padding and guarding apostrophe."""
    if value is None:
        return ""
    text = msgspec.json.encode(value, enc_hook=str).decode() if isinstance(value, list | dict) else str(value)
    text = text.strip().lstrip("'").strip().casefold()
    if text != "nan":
        with contextlib.suppress(ValueError):
            return float(text)
    return text


def _readable_rows_of(path: Path) -> Iterator[Row]:
    """Yield the rows of a new export, or none if it is a report or a workbook."""
    with contextlib.suppress(*_READ_ERRORS):
        yield from _rows_of(path, checks_style=False)


def _rows_of(path: Path, checks_style: bool = True) -> Iterator[Row]:
    """Yield the rows of a file, and raise ValueError where it is not in the style of our writers."""
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(PARQUET_MAGIC):
        return _parquet_rows(path)
    if start.startswith(ARROW_FILE_MAGIC):
        return _arrow_rows(path)
    if start.startswith(codecs.BOM_UTF8):
        return _csv_rows(path, checks_style)
    return _json_rows(path, checks_style)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file)
        if table.num_row_groups and table.metadata.row_group(0).column(0).compression != "ZSTD":
            raise ValueError("another program has saved it")
        yield from as_rows(pa.Table.from_batches([batch]) for batch in table.iter_batches(4096))


def _arrow_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from as_rows(pa.Table.from_batches([batch]) for batch in batches)


def _csv_rows(path: Path, checks_style: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    with path.open(encoding="utf-8-sig", newline="") as file:
        texts = _csv_row_texts(file)
        columns = next(csv.reader([next(texts, "")]))
        for text in texts:
            if checks_style and not _CSV_ROW.fullmatch(text):
                raise ValueError("another program has saved it")
            yield dict(zip(columns, next(csv.reader([text])), strict=True))


def _csv_row_texts(lines: Iterator[str]) -> Iterator[str]:
    """Join the lines of each row, whose quoted cells may hold line breaks."""
    pending: list[str] = []
    num_quotes = 0
    for line in lines:
        pending.append(line)
        num_quotes += line.count('"')
        if num_quotes % 2 == 0:
            yield "".join(pending)
            pending = []
    if pending:
        raise ValueError("a quote is not closed")


def _json_rows(path: Path, checks_style: bool) -> Iterator[Row]:
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    columns = None
    with path.open("rb") as file:
        for line in file:
            row = decode(line)
            columns = columns or list(row)
            is_compact = msgspec.json.format(line, indent=-1) + b"\n" == line
            if checks_style and not (is_compact and list(row) == columns):
                raise ValueError("another program has saved it")
            yield row
