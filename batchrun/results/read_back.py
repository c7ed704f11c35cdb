"""Reads an exported file back in, and detects whether another program has saved it since. `untouched.py` uses this.

batchrun's writers have a recognisable style of compression, quoting and spacing, which a spreadsheet or a library does
not preserve when it saves the file again.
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
from batchrun.io.schema import Row
from batchrun.manifests.record import ARROW_FILE_MAGIC, PARQUET_MAGIC

READ_ERRORS = (ValueError, csv.Error, pa.ArrowException, OSError)

_MAGIC_BYTES = 8  # The number of leading bytes that are read to identify a file's format.
_BATCH_SIZE = 4096
_MAX_CELL_CHARACTERS = 1 << 30  # The csv module's default limit is too small for long documents.

# We quote all text and every empty cell, which spreadsheets and libraries do not when they save a file again.
# A cell is thus quoted text, a number, a boolean, or a float that is not finite. Quoted text is matched as adjacent
# quoted runs, because a quote inside it is doubled.
_CSV_CELL = r'(?:"[^"]*")+|[-+.0-9eE]+|True|False|nan|-?inf'
_CSV_ROW = re.compile(rf"(?:{_CSV_CELL})(?:,(?:{_CSV_CELL}))*\r\n")


def readable_rows_of(path: Path) -> Iterator[Row]:
    """Yield a file's rows without checking its style, and stop silently at the first read error.

    An HTML report or an Excel workbook therefore yields no rows.
    """
    with contextlib.suppress(*READ_ERRORS):
        yield from rows_of(path, checks_style=False)


def rows_of(path: Path, checks_style: bool = True) -> Iterator[Row]:
    """Return an iterator over a file's rows, which raises ValueError if the file is not in batchrun's style.

    `checks_style=False` turns that check off for CSV and JSON Lines.
    """
    with path.open("rb") as file:
        start = file.read(_MAGIC_BYTES)
    if start.startswith(PARQUET_MAGIC):
        return _parquet_rows(path)
    if start.startswith(ARROW_FILE_MAGIC):
        return _arrow_rows(path)
    if start.startswith(codecs.BOM_UTF8):  # Our CSV exports start with a byte order mark.
        return _csv_rows(path, checks_style)
    return _json_rows(path, checks_style)


def _parquet_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file, which we always compress with Zstandard."""
    import pyarrow.parquet

    with path.open("rb") as file:
        reader = pyarrow.parquet.ParquetFile(file)
        if reader.num_row_groups and reader.metadata.row_group(0).column(0).compression != "ZSTD":
            raise ValueError("another program has saved it")
        yield from as_rows(pa.Table.from_batches([batch]) for batch in reader.iter_batches(_BATCH_SIZE))


def _arrow_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from as_rows(pa.Table.from_batches([batch]) for batch in batches)


def _csv_rows(path: Path, checks_style: bool) -> Iterator[Row]:
    """Yield the rows of a CSV file. With `checks_style`, each must be quoted as ours are."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    with path.open(encoding="utf-8-sig", newline="") as file:
        texts = _csv_row_texts(file)
        columns = _csv_cells(next(texts, ""))
        for text in texts:
            if checks_style and not _CSV_ROW.fullmatch(text):
                raise ValueError("another program has saved it")
            yield dict(zip(columns, _csv_cells(text), strict=True))


def _csv_cells(row_text: str) -> list[str]:
    return next(csv.reader([row_text]))


def _csv_row_texts(lines: Iterator[str]) -> Iterator[str]:
    """Yield the raw text of each CSV row. A row spans several lines if a quoted cell has line breaks."""
    pending: list[str] = []
    num_quotes = 0
    for line in lines:
        pending.append(line)
        num_quotes += line.count('"')
        if num_quotes % 2 == 0:  # Every quoted cell is closed, so the row ends here.
            yield "".join(pending)
            pending = []
    if pending:
        raise ValueError("a quote is not closed")


def _json_rows(path: Path, checks_style: bool) -> Iterator[Row]:
    """Yield the rows of a JSON Lines file. With `checks_style`, each must be compact and have the first row's keys."""
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    columns = None
    with path.open("rb") as file:
        for line in file:
            row = decode(line)
            columns = columns or list(row)
            # `indent=-1` removes all whitespace between tokens.
            is_compact = msgspec.json.format(line, indent=-1) + b"\n" == line
            is_our_style = is_compact and list(row) == columns
            if checks_style and not is_our_style:
                raise ValueError("another program has saved it")
            yield row
