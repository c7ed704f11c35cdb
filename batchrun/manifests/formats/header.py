"""Finds a table's header among its first rows, and names its columns."""

from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from statistics import multimode

from batchrun.core.errors import Refusal
from batchrun.manifests.record import Hints, folded

_MOST_FULL_TITLE_ROWS = 2
# What Qualtrics has in its second row, under these names.
_QUALTRICS_LABELS = {"ResponseId": "Response ID", "StartDate": "Start Date", "V1": "ResponseID"}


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


def refuse_records_above(path: Path, opening: list[list[str]], header_at: int) -> None:
    """Refuse a table whose supposed titles look like records, since those would be lost."""
    if header_at <= _MOST_FULL_TITLE_ROWS:
        return
    width = sum(map(bool, opening[header_at]))
    rows_above = opening[header_at - _MOST_FULL_TITLE_ROWS - 1 : header_at]
    if all(sum(map(bool, row)) >= width and not row[0].startswith("#") for row in rows_above):
        raise Refusal(
            f"manifest {path} has full rows above its header, which seems to be row {header_at + 1} "
            f"({', '.join(opening[header_at])[:100]}); remove them if they are titles, or, if the header is missing, "
            "name the columns with --columns A,B"
        )


def num_label_rows(opening: list[list[str]], header_at: int) -> int:
    """Count the rows under the header in which a survey tool describes the columns again."""
    if header_at < 0:
        return 0
    rows_below = opening[header_at + 1 : header_at + 3]
    for count, row in enumerate(rows_below, 1):
        if any(row) and all(cell.startswith('{"ImportId":') for cell in row if cell):
            return count
    if not rows_below:
        return 0
    labels = dict(zip(opening[header_at], rows_below[0], strict=False))
    is_qualtrics = any(labels.get(name) == label for name, label in _QUALTRICS_LABELS.items())
    is_survey_monkey = labels.get("Respondent ID") == "" and labels.get("Collector ID") == ""
    return 1 if is_qualtrics or is_survey_monkey else 0


def column_names(path: Path, header: list[str], hints: Hints) -> list[str]:
    """Return a name of its own for each column that has one. Two called Labels become `Labels 1` and `Labels 2`."""
    names = [cell.strip() for cell in header]
    counts = Counter(map(folded, filter(None, names)))
    ambiguous = [name for name, count in counts.items() if count > 1 and (name in hints.sought or name in hints.used)]
    if ambiguous:
        raise Refusal(f"manifest {path} has two columns named '{ambiguous[0]}'; rename one")
    repeated = {name for name, count in Counter(names).items() if name and count > 1}
    if repeated and not hints.is_manifest:  # Any column of a gold file may hold labels.
        raise Refusal(f"{path} has two columns named '{min(repeated)}'; rename one")
    numbers = Counter[str]()
    for at, name in enumerate(names):
        if name in repeated:
            numbers[name] += 1
            names[at] = unused_name(f"{name} {numbers[name]}", names)
    return names


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name
