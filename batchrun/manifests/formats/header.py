"""Finds the header of a CSV file or a sheet among its first rows, and names its columns.

Those first rows are called the table's "opening". Rows are indexed from 0. The header's index is -1 if the file has no
header and --columns gives the names. `sought` holds the lower-case names of the columns that the job reads.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from statistics import multimode

from batchrun.core.errors import Refusal
from batchrun.manifests.record import Hints, folded

_MAX_FULL_TITLE_ROWS = 2  # More rows than this, just above the header and as wide as it, are probably records.
_MAX_LABEL_ROWS = 2
# A Qualtrics export has these labels in its second row, keyed here by the column's name in the first row.
_QUALTRICS_LABELS = {"ResponseId": "Response ID", "StartDate": "Start Date", "V1": "ResponseID"}


class MissingHeader(Refusal):
    """A table has none of the columns that were sought."""


def header_row(rows: list[list[str]], sought: Collection[str]) -> int | None:
    """Return the index of the header, or None if there is none.

    The header is the first row that has one of the `sought` names. If `sought` is empty, it is the first row with at
    least the most common number of filled cells.
    """
    widths = [_num_filled(row) for row in rows]
    commonest_widths = multimode(width for width in widths if width > 0)
    usual_width = max(commonest_widths, default=0)
    if not sought:
        min_width = max(usual_width, 1)
        return next((index for index, width in enumerate(widths) if width >= min_width), None)

    candidates = [index for index, row in enumerate(rows) if any(folded(cell) in sought for cell in row)]
    if not candidates:
        return None
    # A title can happen to equal a sought name, but it fills only one cell. So prefer a row with at least two filled
    # cells, unless the table has only one column.
    min_width = min(usual_width, 2)
    return next((index for index in candidates if widths[index] >= min_width), candidates[0])


def _num_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def no_header(path: Path, openings: Iterable[list[list[str]]], hints: Hints) -> Refusal:
    """Return the error for a file that lacks the job's columns. `openings` has one item per delimiter or sheet."""
    likely_headers = []
    for opening in openings:
        header_index = header_row(opening, sought=())
        if header_index is not None:
            likely_headers.append(opening[header_index])
    if not likely_headers:
        return Refusal(f"manifest {path} has no requests")

    # A table of ready-made requests has JSON columns. A user's own table, read through a task, does not.
    expects_requests = bool(hints.as_json)
    # Many alternative columns can hold a request's input, so the message names just the two usual ones.
    any_field_would_do = expects_requests and len(hints.sought) > 2
    wanted = "'prompt' or 'question'" if any_field_would_do else f"'{min(hints.sought)}'"
    widest_header = max(likely_headers, key=len)
    present = ", ".join(widest_header)
    remedy = "if that is a row and the header is missing, name the columns with --columns A,B"
    if expects_requests:
        remedy = f"for a table of texts, give --task FILE, which `batchrun init` writes, or --questions; {remedy}"
    return MissingHeader(f"manifest {path} as a table has no column {wanted}, only {present[:200]}; {remedy}")


def refuse_records_above(path: Path, opening: list[list[str]], header_at: int) -> None:
    """Refuse a table if the rows above its header look like records rather than titles, since they would be lost."""
    if header_at <= _MAX_FULL_TITLE_ROWS:
        return
    header = opening[header_at]
    rows_above = opening[header_at - _MAX_FULL_TITLE_ROWS - 1 : header_at]
    for row in rows_above:
        is_title_or_comment = _num_filled(row) < _num_filled(header) or row[0].startswith("#")
        if is_title_or_comment:
            return
    raise Refusal(
        f"manifest {path} has full rows above its header, which seems to be row {header_at + 1} "
        f"({', '.join(header)[:100]}); remove them if they are titles, or, if the header is missing, "
        "name the columns with --columns A,B"
    )


def num_label_rows(opening: list[list[str]], header_at: int) -> int:
    """Count the rows under the header in which a survey tool describes the columns again."""
    if header_at < 0:
        return 0
    rows_below = opening[header_at + 1 : header_at + 1 + _MAX_LABEL_ROWS]
    if not rows_below:
        return 0
    # Qualtrics may end its label rows with one in which every cell is like {"ImportId": ...}.
    for count, row in enumerate(rows_below, 1):
        if any(row) and all(cell.startswith('{"ImportId":') for cell in row if cell):
            return count
    labels = dict(zip(opening[header_at], rows_below[0], strict=False))
    is_qualtrics = any(labels.get(name) == label for name, label in _QUALTRICS_LABELS.items())
    # SurveyMonkey's second row is blank under its id columns, which a real response always fills.
    is_survey_monkey = labels.get("Respondent ID") == "" and labels.get("Collector ID") == ""
    return 1 if is_qualtrics or is_survey_monkey else 0


def column_names(path: Path, header: list[str], hints: Hints) -> list[str]:
    """Return a distinct name for each column that has one. Two called Labels become `Labels 1` and `Labels 2`."""
    names = [cell.strip() for cell in header]
    _refuse_ambiguous_columns(path, names, hints)
    repeated = {name for name, count in Counter(names).items() if name and count > 1}
    if repeated and not hints.is_manifest:  # In a file of gold labels, any column may be needed.
        raise Refusal(f"{path} has two columns named '{min(repeated)}'; rename one")
    times_seen = Counter[str]()
    for index, name in enumerate(names):
        if name in repeated:
            times_seen[name] += 1
            names[index] = unused_name(f"{name} {times_seen[name]}", names)
    return names


def _refuse_ambiguous_columns(path: Path, names: list[str], hints: Hints) -> None:
    """Refuse a table in which two columns share a name that the job reads, whatever their case."""
    counts = Counter(folded(name) for name in names if name)
    for name, count in counts.items():
        if count > 1 and (name in hints.sought or name in hints.used):
            raise Refusal(f"manifest {path} has two columns named '{name}'; rename one")


def unused_name(name: str, taken: Collection[str]) -> str:
    """Return the name, with underscores appended until it is not in `taken`."""
    while name in taken:
        name += "_"
    return name
