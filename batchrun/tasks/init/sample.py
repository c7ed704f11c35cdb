"""Reads a table's first rows, from which `batchrun init` guesses a task. `sample_of` is the entry point.

Most of the work is to tell whether the first line is a header or data. If it is data, the columns get made-up names.
"""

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

_SAMPLE_ROWS = 1000
# A name is a sentence from this length on.
_SENTENCE_WORDS = 4
_SENTENCE_CHARACTERS = 40
_ROWS_PER_LABEL = 4  # In a column of labels, each comes this often on average.
_MIN_ROWS_FOR_LABELS = 10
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
    """What the first rows hold, and the table as it is rightly read."""

    table: Table
    manifest: Manifest
    rows: list[Fields]
    num_unreadable: int
    is_grid: bool  # Whether it is CSV or a sheet, whose first line was taken for the header.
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
        for _source, _line, _position, record in self.manifest.records():
            try:
                value = None if isinstance(record, RowError) else expression(record, Notation.PLAIN)
            except RowError:  # The row lacks the column.
                continue
            if value not in (None, ""):
                yield value


def sample_of(table: Table) -> Sample:
    """Read the first rows. If the first line is data, the sample's table has names made up for its columns."""
    if table.reading.header:
        return _checked(_read(table))
    suffixes = {suffix.lower() for suffix in table.path.suffixes}
    num_columns = _num_tab_columns(table) if suffixes & {".txt", ".tsv", ".tab"} else 1
    if num_columns > 1:
        return _sample_of_tab_separated(table, num_columns)
    if ".txt" in suffixes and not _is_table(table):
        return _checked(_read(table.with_header("text")))
    sample = _read(table)
    if sample.is_grid and sample.rows and _header_votes(sample.rows) < 0:
        first_line = {name: name for name in sample.rows[0]}
        return _sample_without_header(table, [first_line, *sample.rows])
    return _checked(sample)


def _sample_of_tab_separated(table: Table, num_columns: int) -> Sample:
    """Read all lines as data, under the names 0, 1, 2 and so on, and then judge whether the first is a header."""
    # With the width given, the reader cannot take a comma in the first text for the delimiter.
    numbered = table.with_header(",".join(map(str, range(num_columns))))
    lines = _checked(_read(numbered)).rows
    first_line = lines[0]
    names = {number: cell or number for number, cell in first_line.items()}
    rows_under_header = []
    for line in lines[1:]:
        rows_under_header.append({name: line[number] for number, name in names.items()})
    if rows_under_header and _header_votes(rows_under_header) >= 0:
        return _checked(_read(table))
    return _sample_without_header(table, lines)


def _sample_without_header(table: Table, lines: list[Fields]) -> Sample:
    header = ",".join(_made_up_names(lines))
    return _checked(_read(table.with_header(header)))


def _read(table: Table) -> Sample:
    manifest = table.open(replace(table.reading, any_columns=True))
    reader, source = manifest.open(0)
    records = [record for _, record in islice(reader.read_all(), _SAMPLE_ROWS)]
    rows = []
    for record in records:
        if not isinstance(record, RowError):
            rows.append({name: value for name, value in record.items() if name not in source.implied})
    return Sample(
        table,
        manifest,
        rows,
        num_unreadable=len(records) - len(rows),
        is_grid=isinstance(reader, Grid),
        is_folder_of_documents=bool(source.implied),
    )


def _checked(sample: Sample) -> Sample:
    """Return the sample, or refuse it if it has no rows."""
    if not sample.rows:
        raise Refusal(f"manifest {sample.manifest.name} has no row that can be read")
    return sample


def _num_tab_columns(table: Table) -> int:
    """Return how many columns the first lines have between tabs, or 1 if they differ in that."""
    path = table.open(table.reading).paths[0]
    if not path.is_file():
        return 1
    with TextFile(path, table.reading.encoding).open_text(newline=None) as text:
        widths = {line.count("\t") + 1 for line in islice(text, _SAMPLE_ROWS) if line.strip()}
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
    columns = []
    for name in names:
        columns.append([row.get(name) for row in sample.rows])
    is_full = all(None not in cells for cells in columns)
    return is_full and any(map(_recur, columns))


def _is_sentence(text: str) -> bool:
    is_long = len(text.split()) >= _SENTENCE_WORDS or len(text) >= _SENTENCE_CHARACTERS
    return is_long or text.endswith((".", "!", "\N{IDEOGRAPHIC FULL STOP}"))


def _has_value(text: Any) -> bool:
    """Return whether the text spells a number, a date, a time or a truth value."""
    return readings_of(text, Notation.PLAIN) is not None


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _header_votes(rows: list[Fields]) -> int:
    """Return more than 0 if the columns' names look like a header, and less if they look like one more row."""
    votes = 0
    for name in rows[0]:
        votes += _header_vote(name, _filled_cells(rows, name))
    return votes


def _filled_cells(rows: list[Fields], name: str) -> list[Any]:
    return [row[name] for row in rows if row.get(name) is not None]


def _header_vote(name: str, cells: list[Any]) -> int:
    """Return how strongly one column speaks for a header (up to 4), or against one (down to -3)."""
    if name in cells:
        return -3
    if folded(name) in _USUAL_NAMES:
        return 4
    if not cells:
        return 0
    if all(map(_has_value, cells)):  # They are numbers or dates.
        return -1 if _has_value(name) else 3
    are_prose = is_prose(cells)
    if not are_prose and all(map(_has_digit, cells)) and not _has_digit(name):  # They are codes.
        return 3
    if not are_prose and "?" in name and not any("?" in cell for cell in cells):  # They answer a form's question.
        return 2
    if len(cells) >= _MIN_ROWS_FOR_LABELS and _recur(cells):  # They are labels, and the name is not one of them.
        return 1
    if are_prose and re.fullmatch(r"[\w.-]{1,30}", name, re.ASCII):  # The name is one short word.
        return 2
    if are_prose and _is_sentence(name) and not _SURVEY_QUESTION.search(name):
        return -2
    return 0


def _recur(cells: list[Any]) -> bool:
    """Return whether the cells repeat a few values, as labels do."""
    return len(set(cells)) * _ROWS_PER_LABEL <= len(cells)


def _made_up_names(rows: list[Fields]) -> list[str]:
    """Return names for the columns. The longest is called `text`, and the only one of labels `label`."""
    columns = [_filled_cells(rows, name) for name in rows[0]]
    names = [f"column_{number}" for number in range(1, len(columns) + 1)]
    total_lengths = [sum(map(len, cells)) for cells in columns]
    longest = total_lengths.index(max(total_lengths))
    names[longest] = "text"
    labelled = [index for index, cells in enumerate(columns) if index != longest and classes_among(cells)]
    if len(labelled) == 1:
        names[labelled[0]] = "label"
    return names


def _columns(rows: list[Fields], parent: str = "row") -> Columns:
    """Return the filled cells by the task's expression for their column. An object's fields are columns too."""
    columns: Columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        expression = _expression_for(parent, name)
        cells = [row[name] for row in rows if row.get(name) not in (None, "")]
        is_one_value = name_of(expression) in ("choices", "options", "image", *GOLD_FIELDS)
        if cells and not is_one_value and all(type(cell) is dict for cell in cells):
            columns |= _columns(cells, expression)
        else:
            columns[expression] = cells
    return columns


def _expression_for(parent: str, name: str) -> str:
    """Return how a task names a field of `parent`: like text, post.body or row['Ticket text']."""
    is_word = str(name).isidentifier() and not keyword.iskeyword(name) and name.lower() not in _JINJA_WORDS
    if is_word:
        return f"{parent}.{name}".removeprefix("row.")
    return f"{parent}[{name!r}]"
