"""Reads CSV and TSV as spreadsheets save them."""

import contextlib
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from statistics import multimode
from typing import Any, NamedTuple

from batchrun.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats.jsonl import picked
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile
from batchrun.manifests.record import Fields, Hints, Place, Record, folded

_SUFFIXES = {".csv", ".tsv", ".tab"}
_DELIMITERS = ",;\t|"
_OPENING_ROWS = 100
_UNDECODED = re.compile("[\ud800-\udfff]")


def is_delimited(file: TextFile) -> bool:
    if _SUFFIXES.isdisjoint(suffix.lower() for suffix in file.path.suffixes):
        return bool(file.opening.strip()) and not re.search(r"[{\[]\s*[\"{}\]]|^\s*[{\[]", file.opening)
    return not re.match(r'\s*(\[\s*)?\{\s*"', file.opening)


def _is_mostly_not_utf8(file: TextFile) -> bool:
    """Of what is not ASCII, since a stray byte must spoil just its row."""
    broken = special = 0
    with file.open_text() as text:
        while chunk := text.read(1 << 22):
            if not chunk.isascii():
                broken += len(_UNDECODED.findall(chunk))
                special += len(chunk) - len(chunk.encode("ascii", "ignore"))
    return 2 * broken > special


class _Header(NamedTuple):
    delimiter: str
    row: int  # From 0, counting empty ones.
    cells: list[str]


class DelimitedRows:
    """Cells stay text, so an id like 007 keeps its zeros. An empty cell is an absent field."""

    unit = "line"

    def __init__(self, file: TextFile, hints: Hints) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        self._file, self._warn = file, hints.warn
        if file.encoding == "utf-8" and not file.is_declared and _is_mostly_not_utf8(file):
            file.encoding = "cp1252"
            self._warn(f"{file.path.name}: it is not UTF-8, and is read as Windows-1252; --encoding names another")
        self._header = self._find_header(hints.sought)
        self._names = [cell.strip() for cell in self._header.cells]
        if repeated := [name for name, count in Counter(map(folded, self._names)).items() if name and count > 1]:
            raise Refusal(f"manifest {file.path} has two columns named '{repeated[0]}'; rename one")
        self._converted = [name for name in self._names if folded(name) in hints.as_json]
        self._has_quotes = self._header.delimiter != "\t" or len(self._names) == 1 or self._uses_quotes()

    def read_all(self) -> Iterator[Record]:
        return ((place, self._fields(cells)) for place, cells in self._data())

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        return ((place, self._fields(cells)) for place, cells in picked(self._data(), places))

    def _find_header(self, sought: Collection[str]) -> _Header:
        found, widest = list[tuple[int, int, int, _Header]](), list[str]()
        for delimiter in _DELIMITERS:
            rows: list[list[str]] = []
            with self._file.open_text(None) as text, contextlib.suppress(csv.Error):
                rows += islice(csv.reader(text, delimiter=delimiter, skipinitialspace=delimiter != "\t"), _OPENING_ROWS)
            widths = [sum(map(bool, row)) for row in rows]
            usual = max(multimode(filter(None, widths)), default=0)
            full = [at for at, width in enumerate(widths) if width >= usual]
            widest = max(widest, rows[full[0]] if full else [], key=len)
            named = [at for at, row in enumerate(rows) if any(folded(cell) in sought for cell in row)]
            if named:  # A title that happens to be such a name is narrower than the rows.
                at = next((at for at in named if widths[at] >= min(usual, 2)), named[0])
                overflowing = sum(len(row) > len(rows[at]) for row in rows[at:])
                found.append((-widths[at], overflowing, len(found), _Header(delimiter, at, rows[at])))
        if not found:
            if not widest:
                raise Refusal(f"manifest {self._file.path} has no requests")
            wanted = f"'{min(sought)}'" if len(sought) <= 2 else "'prompt' or 'question'"
            raise Refusal(
                f"manifest {self._file.path} is not JSON, and as a table it has no column {wanted}, only "
                f"{', '.join(widest)[:200]}; for a table of texts, give --questions FILE and --document-field NAME"
            )
        return min(found)[-1]

    def _uses_quotes(self) -> bool:
        """Much TSV has no quoting at all. Taking its quotation marks for such would swallow rows."""
        with self._file.open_text(None) as text:
            tabs = Counter(line.count("\t") for line in islice(text, self._header.row, None) if line.strip())
        try:
            return len(tabs) > 1 or sum(any(cells) for _, cells in self._rows(True)) >= tabs.total()
        except Refusal:
            return False

    def _rows(self, has_quotes: bool) -> Iterator[tuple[int, list[str]]]:
        """Each row with its first line."""
        delimiter, line = self._header.delimiter, 1
        with self._file.open_text(None) as text:
            quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
            rows = csv.reader(
                text, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter != "\t"
            )
            try:
                for cells in rows:
                    yield line, cells
                    line = rows.line_num + 1
            except csv.Error as error:
                raise Refusal(
                    f"manifest {self._file.path}, line {line}: a quoted cell is not closed properly ({error}), which "
                    'hides where the next row starts; inside quotes, write " as ""'
                ) from error

    def _data(self) -> Iterator[tuple[Place, list[str]]]:
        for number, (line, cells) in enumerate(self._rows(self._has_quotes)):
            if number == self._header.row or not any(map(str.strip, cells)):
                continue
            if number > self._header.row and (cells != self._header.cells or len(cells) == 1):
                yield (line, line), cells
            else:
                what = "stands above the header" if number < self._header.row else "repeats the header"
                self._warn(f"{self._file.path.name}, line {line}: a row that {what} is left out")

    def _fields(self, cells: list[str]) -> Fields | RowError:
        names = self._names
        if any(map(str.strip, cells[len(names) :])):
            problem = (
                f"it has {len(cells)} cells under a header of {len(names)}; put quotes around text with a delimiter"
            )
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        if not all(map(str.isascii, cells)) and any(map(_UNDECODED.search, cells)):
            return RowError(
                ErrorCode.UNREADABLE_LINE, None, f"it is not valid {self._file.encoding}; save the file as UTF-8"
            )
        fields: Fields = {
            name or f"column {at + 1}": cell.strip() or None
            for at, (name, cell) in enumerate(zip(names, cells + [""] * len(names), strict=False))
            if name or cell.strip()
        }
        for name in self._converted:
            with contextlib.suppress(TypeError, ValueError, RecursionError):  # Its own check says what is wrong.
                cell = fields[name]
                if folded(name) != "stop" or str(cell).startswith("["):
                    fields[name] = json.loads(folded(cell) if folded(cell) in ("true", "false") else cell)
        return fields
