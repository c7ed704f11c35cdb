"""A table's first rows, read with names for its columns if it has no header."""

import keyword
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import GOLD_FIELDS
from batchrun.manifests.formats.grid import Grid
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading
from batchrun.manifests.record import Fields, Notation, folded
from batchrun.tasks.cells import readings_of
from batchrun.tasks.init.roles import Columns, classes_among, is_prose, name_of
from batchrun.tasks.templates import Expression

_ROWS = 1000
_SURVEY_QUESTION = re.compile(r"\?|:$|^(Please|Describe|Select|Rate|Tell us)\b")  # A form's header has these.
_JINJA_WORDS = ("row", "true", "false", "none", "self", "loop")
_USUAL_NAMES = {"id", "text", "question", "prompt", "document", "sentence", "review", "comment", "body", "title"}
_USUAL_NAMES |= {"content", "message", "name", "category", "class", "sentiment", *GOLD_FIELDS}


@dataclass(frozen=True)
class Table:
    """The table to guess a task for."""

    path: Path  # The first manifest, as the user named it.
    reading: Reading
    open: Callable[[Reading], Manifest]

    def with_header(self, header: str) -> "Table":
        """Return the table read with these names, joined by commas, for its columns. Its first line is then data."""
        return replace(self, reading=replace(self.reading, header=header))


@dataclass(frozen=True)
class Sample:
    """What the first rows hold, and the table that reads them rightly."""

    table: Table
    manifest: Manifest
    rows: list[Fields]
    num_unreadable: int
    is_grid: bool
    is_folder_of_documents: bool

    @property
    def num_rows(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> Columns:
        return _columns(self.rows)

    def all_values(self, column: str) -> Iterator[Any]:
        """Yield the column's values that are not empty, from the whole table."""
        expression = Expression("gold", column, "the task")
        for *_, record in self.manifest.records():
            try:
                value = None if isinstance(record, RowError) else expression(record, Notation.PLAIN)
            except RowError:  # The row lacks the column.
                continue
            if value not in (None, ""):
                yield value


def sample_of(table: Table) -> Sample:
    """Read the first rows. If the first line is data, the sample's table has a header."""
    if table.reading.header:
        return _checked(_read(table))
    suffixes = {suffix.lower() for suffix in table.path.suffixes}
    num_columns = _num_tab_columns(table) if suffixes & {".txt", ".tsv", ".tab"} else 1
    if num_columns > 1:
        # With the width given, the reader cannot take a comma in the first text for the delimiter.
        first, *others = _checked(_read(table.with_header(",".join(map(str, range(num_columns)))))).rows
        rows = [{first[at] or at: row[at] for at in first} for row in others]
        if rows and _header_votes(rows) >= 0:
            return _checked(_read(table))
        return _checked(_read(table.with_header(",".join(_made_up_names([first, *others], has_names=False)))))
    if ".txt" in suffixes and not _is_table(table):
        return _checked(_read(table.with_header("text")))
    sample = _read(table)
    if sample.is_grid and sample.rows and _header_votes(sample.rows) < 0:
        return _checked(_read(table.with_header(",".join(_made_up_names(sample.rows, has_names=True)))))
    return _checked(sample)


def _read(table: Table) -> Sample:
    manifest = table.open(replace(table.reading, any_columns=True))
    reader, source = manifest.open(0)
    records = [record for _, record in islice(reader.read_all(), _ROWS)]
    rows = [
        {name: value for name, value in record.items() if name not in source.implied}
        for record in records
        if not isinstance(record, RowError)
    ]
    return Sample(table, manifest, rows, len(records) - len(rows), isinstance(reader, Grid), bool(source.implied))


def _checked(sample: Sample) -> Sample:
    if not sample.rows:
        raise Refusal(f"manifest {sample.manifest.name} has no row that can be read")
    return sample


def _num_tab_columns(table: Table) -> int:
    """Return how many columns the first lines have between tabs, or 1 if they differ in that."""
    path = table.open(table.reading).paths[0]
    if not path.is_file():
        return 1
    with TextFile(path, table.reading.encoding).open_text(None) as text:
        widths = {line.count("\t") + 1 for line in islice(text, _ROWS) if line.strip()}
    return widths.pop() if len(widths) == 1 else 1


def _is_table(table: Table) -> bool:
    """Return whether a .txt file has a structure. Otherwise it has one text on each line, commas and all."""
    try:
        sample = _read(table)
    except Refusal:
        return False
    if not sample.is_grid or not sample.rows:
        return len(sample.rows) > sample.num_unreadable
    names = list(sample.rows[0])
    if all(folded(name) in _USUAL_NAMES for name in names):
        return True
    if len(names) < 2 or sample.num_unreadable:
        return False
    if _header_votes(sample.rows) > 0 and not any(_is_sentence(name) for name in names):
        return True
    # Without a header, only a column of labels beside the text shows that the delimiter is not the text's own.
    columns = [[row.get(name) for row in sample.rows] for name in names]
    is_full = all(None not in cells for cells in columns)
    return is_full and any(len(set(cells)) * 4 <= len(cells) for cells in columns)


def _is_sentence(text: str) -> bool:
    return len(text.split()) >= 4 or len(text) >= 40 or text.endswith((".", "!", "\u3002"))


def _has_value(text: Any) -> bool:
    return readings_of(text, Notation.PLAIN) is not None


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _header_votes(rows: list[Fields]) -> int:
    """Return more than 0 if the columns' names look like a header, and less if they look like one more row."""
    votes = 0
    for name in rows[0]:
        cells = [row[name] for row in rows if row.get(name) is not None]
        if folded(name) in _USUAL_NAMES and name not in cells:
            votes += 4
        elif name in cells:
            votes -= 3
        elif cells and all(map(_has_value, cells)):
            votes += -1 if _has_value(name) else 3
        elif cells and not is_prose(cells) and all(map(_has_digit, cells)) and not _has_digit(name):
            votes += 3
        elif "?" in name and cells and not any("?" in cell for cell in cells) and not is_prose(cells):
            votes += 2
        elif len(cells) >= 10 and len(set(cells)) * 4 <= len(cells):
            votes += 1  # The labels recur, and the name is not one of them.
        elif is_prose(cells) and re.fullmatch(r"[\w.-]{1,30}", name, re.ASCII):
            votes += 2
        elif is_prose(cells) and _is_sentence(name) and not _SURVEY_QUESTION.search(name):
            votes -= 2
    return votes


def _made_up_names(rows: list[Fields], has_names: bool) -> list[str]:
    """Call the longest column `text`, and the only one of labels `label`. `has_names` says that the keys are data."""
    if has_names:
        rows = [{name: name for name in rows[0]}, *rows]
    columns = [[row[name] for row in rows if row.get(name) is not None] for name in rows[0]]
    names = [f"column_{number}" for number in range(1, len(columns) + 1)]
    longest = max(range(len(columns)), key=lambda at: sum(map(len, columns[at])))
    names[longest] = "text"
    labelled = [at for at, cells in enumerate(columns) if at != longest and classes_among(cells)]
    if len(labelled) == 1:
        names[labelled[0]] = "label"
    return names


def _columns(rows: list[Fields], parent: str = "row") -> Columns:
    """An object's fields are columns too."""
    found: Columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        is_word = str(name).isidentifier() and not keyword.iskeyword(name) and name.lower() not in _JINJA_WORDS
        expression = f"{parent}.{name}".removeprefix("row.") if is_word else f"{parent}[{name!r}]"
        cells = [row[name] for row in rows if row.get(name) not in (None, "")]
        is_one_value = name_of(expression) in ("choices", "options", "image", *GOLD_FIELDS)
        if cells and not is_one_value and all(type(cell) is dict for cell in cells):
            found |= _columns(cells, expression)
        else:
            found[expression] = cells
    return found
