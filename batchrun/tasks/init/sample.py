"""Reads a table's first rows, from which `batchrun init` guesses a task. `sample_of` is the entry point.

Most of the work is to tell whether the first line is a header or data. If it is data, the columns get made-up names.
A "manifest" is a job's input file, and a `ParseOptions` holds the options for parsing it, such as its encoding.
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
from batchrun.manifests.parser import ParseOptions
from batchrun.manifests.record import Fields, Notation, folded
from batchrun.tasks.cells import readings_of
from batchrun.tasks.init.roles import Columns, classes_among, is_prose, name_of
from batchrun.tasks.templates import Expression

_SAMPLE_ROWS = 1000
# A column name counts as a sentence, and so probably as data, if it reaches either of these lengths.
_SENTENCE_WORDS = 4
_SENTENCE_CHARACTERS = 40
_ROWS_PER_LABEL = 4  # In a column of labels, each value occurs at least this many times on average.
_MIN_ROWS_FOR_LABELS = 10
# In a survey export, the column names are themselves sentences like these.
_SURVEY_QUESTION = re.compile(r"\?|:$|^(Please|Describe|Select|Rate|Tell us)\b")
# These words have a meaning of their own in a template, so a column of such a name must be written as row['loop'].
_JINJA_WORDS = ("row", "true", "false", "none", "self", "loop")
_COMMON_COLUMN_NAMES = {"id", "text", "question", "prompt", "document", "sentence", "review", "comment", "body"}
_COMMON_COLUMN_NAMES |= {"title", "content", "message", "name", "category", "class", "sentiment", *GOLD_FIELDS}


@dataclass(frozen=True)
class Table:
    """The table to guess a task for."""

    path: Path  # This is the first input file, as the user named it.
    reading: ParseOptions
    open: Callable[[ParseOptions], Manifest]  # This opens the input with the given parsing options.

    def with_header(self, header: str) -> "Table":
        """Return a copy that uses these comma-separated column names, and treats the file's first line as data."""
        return replace(self, reading=replace(self.reading, header=header))


@dataclass(frozen=True)
class Sample:
    """The first rows of a table, together with the parsing options that were found to suit it."""

    table: Table
    manifest: Manifest
    rows: list[Fields]
    num_unreadable: int  # The number of sampled records that could not be parsed. They are not in `rows`.
    is_grid: bool  # Whether the file is CSV or a spreadsheet, where the first line normally names the columns.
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
        return _checked(_read(table.with_header("text")))  # Each line is one text.
    sample = _read(table)
    if sample.is_grid and sample.rows and _header_votes(sample.rows) < 0:
        # The first line was parsed as a header but is really data, so turn the column names back into a row.
        first_line = {name: name for name in sample.rows[0]}
        return _sample_without_header(table, [first_line, *sample.rows])
    return _checked(sample)


def _sample_of_tab_separated(table: Table, num_columns: int) -> Sample:
    """Read all lines as data, under the names 0, 1, 2 and so on, and then judge whether the first is a header."""
    # Naming the columns fixes their number, so the reader cannot mistake a comma in the first line for the delimiter.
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
            # Leave out the "implied" columns that the reader adds itself, which only a folder of documents has.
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
    """Return the number of tab-separated columns in the first lines, or 1 if it varies from line to line."""
    path = table.open(table.reading).paths[0]
    if not path.is_file():
        return 1
    with TextFile(path, table.reading.encoding).open_text(newline=None) as text:
        widths = {line.count("\t") + 1 for line in islice(text, _SAMPLE_ROWS) if line.strip()}
    return widths.pop() if len(widths) == 1 else 1


def _is_table(table: Table) -> bool:
    """Return whether a .txt file is a table. Otherwise each line is a single text, even if it contains commas."""
    try:
        sample = _read(table)
    except Refusal:
        return False
    if not sample.is_grid or not sample.rows:
        return len(sample.rows) > sample.num_unreadable
    names = list(sample.rows[0])
    if all(folded(name) in _COMMON_COLUMN_NAMES for name in names):
        return True
    if len(names) < 2 or sample.num_unreadable:
        return False
    if _header_votes(sample.rows) > 0 and not any(_is_sentence(name) for name in names):
        return True
    # Without a header, the delimiter could just be punctuation. Trust it only if every row fills every column, and one
    # column looks like labels.
    columns = []
    for name in names:
        columns.append([row.get(name) for row in sample.rows])
    is_full = all(None not in cells for cells in columns)
    return is_full and any(map(_repeat_like_labels, columns))


def _is_sentence(text: str) -> bool:
    is_long = len(text.split()) >= _SENTENCE_WORDS or len(text) >= _SENTENCE_CHARACTERS
    return is_long or text.endswith((".", "!", "\N{IDEOGRAPHIC FULL STOP}"))


def _is_typed_value(text: Any) -> bool:
    """Return whether the text parses as a number, a date, a time or a boolean."""
    return readings_of(text, Notation.PLAIN) is not None


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _header_votes(rows: list[Fields]) -> int:
    """Score the first line: positive if it looks like a header, and negative if it looks like a row of data."""
    votes = 0
    for name in rows[0]:
        votes += _header_vote(name, _filled_cells(rows, name))
    return votes


def _filled_cells(rows: list[Fields], name: str) -> list[Any]:
    return [row[name] for row in rows if row.get(name) is not None]


def _header_vote(name: str, cells: list[Any]) -> int:
    """Score one column's name against its cells, from 4 (surely a header) down to -3 (surely data)."""
    if name in cells:  # A real header is unlikely to appear again as a value.
        return -3
    if folded(name) in _COMMON_COLUMN_NAMES:
        return 4
    if not cells:
        return 0
    if all(map(_is_typed_value, cells)):  # The cells are numbers or dates, which a header would not be.
        return -1 if _is_typed_value(name) else 3
    are_prose = is_prose(cells)
    # The cells are identifiers like "A17", and the name is not.
    if not are_prose and all(map(_has_digit, cells)) and not _has_digit(name):
        return 3
    # The name is a survey question, and the cells are short answers to it.
    if not are_prose and "?" in name and not any("?" in cell for cell in cells):
        return 2
    # The cells are labels, and the name is not one of them.
    if len(cells) >= _MIN_ROWS_FOR_LABELS and _repeat_like_labels(cells):
        return 1
    # The cells are prose, and the name is a single word of up to 30 characters.
    if are_prose and re.fullmatch(r"[\w.-]{1,30}", name, re.ASCII):
        return 2
    # The name is a sentence like the cells below it, and is not a survey question.
    if are_prose and _is_sentence(name) and not _SURVEY_QUESTION.search(name):
        return -2
    return 0


def _repeat_like_labels(cells: list[Any]) -> bool:
    """Return whether the cells repeat a few values, as labels do."""
    return len(set(cells)) * _ROWS_PER_LABEL <= len(cells)


def _made_up_names(rows: list[Fields]) -> list[str]:
    """Make up column names: `text` for the longest, `label` if exactly one other holds labels, and else `column_N`."""
    columns = [_filled_cells(rows, name) for name in rows[0]]
    names = [f"column_{number}" for number in range(1, len(columns) + 1)]
    total_lengths = [sum(map(len, cells)) for cells in columns]
    longest = total_lengths.index(max(total_lengths))
    names[longest] = "text"
    label_columns = [index for index, cells in enumerate(columns) if index != longest and classes_among(cells)]
    if len(label_columns) == 1:
        names[label_columns[0]] = "label"
    return names


def _columns(rows: list[Fields], parent: str = "row") -> Columns:
    """Return each column's non-empty cells, keyed by its Jinja expression. Nested objects are flattened: post.body."""
    columns: Columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        expression = _expression_for(parent, name)
        cells = [row[name] for row in rows if row.get(name) not in (None, "")]
        # An object under one of these names is a single value, such as a set of options, so it is not flattened.
        is_one_value = name_of(expression) in ("choices", "options", "image", *GOLD_FIELDS)
        if cells and not is_one_value and all(type(cell) is dict for cell in cells):
            columns |= _columns(cells, expression)
        else:
            columns[expression] = cells
    return columns


def _expression_for(parent: str, name: str) -> str:
    """Return the Jinja expression for a field of `parent`, such as text, post.body or row['Ticket text']."""
    is_word = str(name).isidentifier() and not keyword.iskeyword(name) and name.lower() not in _JINJA_WORDS
    if is_word:
        return f"{parent}.{name}".removeprefix("row.")
    return f"{parent}[{name!r}]"
