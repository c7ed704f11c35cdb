"""How a CSV or TSV file separates its cells, and how it quotes them."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

# How a quotation mark is written inside quotes: as "", or as \" like Spark does. "none" is for files without quoting.
Quoting = Literal["doubled", "backslash", "none"]

_ESCAPE = re.compile(r'\\(["\\])')
# The closing quote is absent if the cell goes on in the next line.
_QUOTED_CELL = r'(?P<opening> *")(?P<text>(?:[^"\\]|\\.|"")*+)(?P<closing>"?)'


class Dialect(NamedTuple):
    """The delimiter and the quoting of one file."""

    delimiter: str | None  # None if each line is one text.
    quoting: Quoting = "doubled"

    def rows(self, lines: Iterable[str], keeps_spaces: bool = False, is_strict: bool = True) -> Iterator[list[str]]:
        """Yield each row's cells, and take no line before it is needed. Broken quotes raise csv.Error."""
        if self.delimiter is None:
            return ([line.rstrip("\r\n")] for line in lines)
        if self.quoting == "backslash":
            lines = _with_doubled_quotes(lines, self.delimiter)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            strict=is_strict,
            skipinitialspace=self.delimiter != "\t" and not keeps_spaces,  # So that a, "b, c" has two cells.
        )


def _with_doubled_quotes(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Yield the lines with backslash escapes rewritten as standard CSV has them.

    The csv module's own `escapechar` would also drop the backslashes of a path like C:\\new.
    """
    unquoted_cell = f"[^{re.escape(delimiter)}]+"
    cell_pattern = re.compile(f"{_QUOTED_CELL}|{unquoted_cell}", re.DOTALL)
    is_in_quotes = False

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
            # The line goes on with a quoted cell. So a quote is put before it, and taken off again afterwards.
            yield cell_pattern.sub(rewrite_cell, f'"{line}')[1:]
        else:
            yield cell_pattern.sub(rewrite_cell, line)


def _rewrite_escape(escape: re.Match[str]) -> str:
    return '""' if escape[1] == '"' else "\\"
