"""What CSV files and spreadsheets have in common: rows of cells under a header, with titles and gaps around them."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from statistics import multimode

from batchrun import values
from batchrun.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.record import Fields, Hints, Place, Reader, Record, folded, picked

OPENING_ROWS = 100


def header_row(rows: list[list[str]], sought: Collection[str]) -> int | None:
    """The first that has one of these names. If none is sought, the first that is as wide as most."""
    widths = [sum(map(bool, row)) for row in rows]
    usual = max(multimode(filter(None, widths)), default=0)
    if not sought:
        return next((at for at, width in enumerate(widths) if width >= max(usual, 1)), None)
    named = [at for at, row in enumerate(rows) if any(folded(cell) in sought for cell in row)]
    # A title that happens to be such a name is narrower than the rows.
    return next((at for at in named if widths[at] >= min(usual, 2)), named[0] if named else None)


def no_header(path: Path, openings: Iterable[list[list[str]]], hints: Hints) -> Refusal:
    firsts = (rows[at] for rows in openings if (at := header_row(rows, ())) is not None)
    if not (widest := max(firsts, key=len, default=None)):
        return Refusal(f"manifest {path} has no requests")
    wanted = f"'{min(hints.sought)}'" if len(hints.sought) <= 2 or not hints.as_json else "'prompt' or 'question'"
    remedy = "for a table of texts, give --task FILE, which `batchrun init` writes, or --questions; " * bool(
        hints.as_json
    )
    return Refusal(
        f"manifest {path} as a table has no column {wanted}, only {', '.join(widest)[:200]}; {remedy}if that is a row "
        "and the header is missing, name the columns with --columns A,B"
    )


class Grid(Reader, ABC):
    """Cells stay text, so an id like 007 keeps its zeros. An empty cell is an absent field."""

    def __init__(self, path: Path, header_at: int, header: list[str], hints: Hints) -> None:
        """`header_at` counts rows from 0, and is -1 if the file has no header."""
        self._path, self._header_at, self._header, self._warn = path, header_at, header, hints.warn
        self._names = [cell.strip() for cell in header]
        if repeated := [name for name, count in Counter(map(folded, self._names)).items() if name and count > 1]:
            raise Refusal(f"manifest {path} has two columns named '{repeated[0]}'; rename one")
        self._converted = [name for name in self._names if folded(name) in hints.as_json]
        self._is_plain = self.plain_names is not None

    @abstractmethod
    def rows(self) -> Iterator[tuple[Place, list[str]]]: ...

    @property
    def plain_names(self) -> list[str] | None:
        """Its columns, if each has a name and holds only text."""
        return self._names if all(self._names) and not self._converted else None

    def read_all(self) -> Iterator[Record]:
        return ((place, self.fields(cells)) for place, cells in self.data())

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        return ((place, self.fields(cells)) for place, cells in picked(self.data(), places))

    def data(self) -> Iterator[tuple[Place, list[str]]]:
        for number, (place, cells) in enumerate(self.rows()):
            if number == self._header_at or not any(map(str.strip, cells)):
                continue
            if number > self._header_at and (cells != self._header or len(cells) == 1):
                yield place, cells
            else:
                what = "stands above the header" if number < self._header_at else "repeats the header"
                self._warn(f"{self._path.name}, {self.unit} {place[0]}: a row that {what} is left out")

    def fields(self, cells: list[str]) -> Fields | RowError:
        names = self._names
        if len(cells) == len(names) and self._is_plain:
            return {name: cell.strip() or None for name, cell in zip(names, cells, strict=True)}
        if any(map(str.strip, cells[len(names) :])):
            problem = (
                f"it has {len(cells)} cells under a header of {len(names)}; put quotes around text with a delimiter"
            )
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        fields: Fields = {
            name or f"column {at + 1}": cell.strip() or None
            for at, (name, cell) in enumerate(zip(names, cells + [""] * len(names), strict=False))
            if name or cell.strip()
        }
        for name in self._converted:
            with contextlib.suppress(TypeError, ValueError, RecursionError):  # Its own check says what is wrong.
                cell = fields[name]
                if str(cell).startswith("["):
                    fields[name] = values.parsed_list(cell)
                elif folded(name) != "stop":
                    fields[name] = json.loads(folded(cell) if folded(cell) in ("true", "false") else cell)
        return fields
