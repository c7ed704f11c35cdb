"""How a CSV or TSV file separates its cells, and how it quotes them."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

# A quotation mark inside quotes is written as "", or as \" (Spark's style). "none" is for files without quoting.
Quoting = Literal["doubled", "backslash", "none"]

_ESCAPE = re.compile(r'\\(["\\])')
# The `closing` group is empty if the cell continues on the next line.
_QUOTED_CELL = r'(?P<opening> *")(?P<text>(?:[^"\\]|\\.|"")*+)(?P<closing>"?)'


class Dialect(NamedTuple):
    """The delimiter and the quoting of one file."""

    delimiter: str | None  # This is None for plain text, in which each whole line is one cell.
    quoting: Quoting = "doubled"

    def rows(self, lines: Iterable[str], keeps_spaces: bool = False, is_strict: bool = True) -> Iterator[list[str]]:
        """Return an iterator over each row's cells. It never reads ahead in `lines`, so callers can track offsets.

        `keeps_spaces` keeps the spaces at the start of a cell. With `is_strict`, broken quotes raise csv.Error.
        """
        if self.delimiter is None:
            return ([line.rstrip("\r\n")] for line in lines)
        if self.quoting == "backslash":
            lines = _with_doubled_quotes(lines, self.delimiter)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            strict=is_strict,
            # Without skipping the space, `a, "b, c"` would have three cells rather than two.
            skipinitialspace=self.delimiter != "\t" and not keeps_spaces,
        )


def _with_doubled_quotes(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Yield the lines with backslash escapes rewritten as standard CSV has them.

    The csv module's own `escapechar` would also drop the backslashes of a path like C:\\new.
    """
    unquoted_cell = f"[^{re.escape(delimiter)}]+"
    cell_pattern = re.compile(f"{_QUOTED_CELL}|{unquoted_cell}", re.DOTALL)
    is_in_quotes = False  # Whether the last cell seen opened a quote and has not closed it.

    def rewrite_cell(cell: re.Match[str]) -> str:
        nonlocal is_in_quotes
        if not cell["opening"]:
            is_in_quotes = False
            return cell[0].replace('\\"', '"')
        is_in_quotes = not cell["closing"]
        text = _ESCAPE.sub(_rewrite_escape, cell["text"])
        return cell["opening"] + text + cell["closing"]

    for line in lines:
        if is_in_quotes:
            # The line continues a quoted cell. Prepend a quote so that the pattern sees one, and then remove it.
            yield cell_pattern.sub(rewrite_cell, f'"{line}')[1:]
        else:
            yield cell_pattern.sub(rewrite_cell, line)


def _rewrite_escape(escape: re.Match[str]) -> str:
    return '""' if escape[1] == '"' else "\\"
