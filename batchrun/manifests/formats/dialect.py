"""How a CSV or TSV file parts its cells, and how it quotes them."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

# How a quotation mark is written inside quotes: as "", or as \" like Spark does. "none" is for files without quoting.
Quoting = Literal["doubled", "backslash", "none"]

_ESCAPE = re.compile(r'\\(["\\])')


class Dialect(NamedTuple):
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
    """Rewrite the escapes. The csv module's own option would also drop the backslashes of a path like C:\\new."""
    separator = re.escape(delimiter)
    cell = re.compile(rf'(?P<opening> *")(?P<text>(?:[^"\\]|\\.|"")*+)(?P<closing>"?)|[^{separator}]+', re.DOTALL)
    is_in_quotes = False

    def rewritten(match: re.Match[str]) -> str:
        nonlocal is_in_quotes
        is_in_quotes = bool(match["opening"]) and not match["closing"]
        if not match["opening"]:
            return match[0].replace('\\"', '"')
        text = _ESCAPE.sub(lambda escape: '""' if escape[1] == '"' else "\\", match["text"])
        return match["opening"] + text + match["closing"]

    for line in lines:
        if is_in_quotes:  # The line goes on with a cell, so it is read as if it opened one.
            yield cell.sub(rewritten, f'"{line}')[1:]
        else:
            yield cell.sub(rewritten, line)
