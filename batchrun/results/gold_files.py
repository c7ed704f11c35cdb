"""Reads the files of --gold-file, and finds the record of the manifest that each of their rows is about.

A gold file is a finished review, a file of ids and labels, or a plain file of texts and labels.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from batchrun.core.cells import unguarded
from batchrun.core.errors import Refusal, RowError
from batchrun.core.values import parsed_list
from batchrun.io.schema import Row
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.manifests.content import REVIEW_CONTENT, Mention, by_folded_name
from batchrun.manifests.formats import open_reader
from batchrun.manifests.formats.delimited import DelimitedRows
from batchrun.manifests.formats.header import MissingHeader
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Hints
from batchrun.quality.gold import REVIEW_EQUAL, REVIEW_ID, SOURCE_FILE
from batchrun.results.following import Followed, follow, shown_columns_of

_TEXT_COLUMNS = ("text", "document")  # Either may stand for the one column that the model is shown.


def read_gold_files(paths: Sequence[Path], job: Job) -> dict[str, list[Row]]:
    """Read the gold files, and group their rows by the id that the matching record has in the job's manifest now.

    The rows of each id stay in the order in which they were read.
    """
    shown_columns = shown_columns_of(job)
    rows_by_id: dict[str, list[Row]] = {}
    for path in matching_files(paths, must_read_all=True):
        mentions = list(_mentions_in(path, shown_columns))
        # A review and a plain file are matched by content. Any other is matched by id, if the manifest has ids.
        has_own_ids = all("id" in mention.cells and REVIEW_ID not in mention.cells for mention in mentions)
        matches = follow(job, mentions, f"--gold-file {path}", uses_manifest_ids=has_own_ids)
        if has_own_ids and shown_columns and all(mention.cells.keys() >= set(shown_columns) for mention in mentions):
            matches = _by_text_if_ids_differ(matches, follow(job, mentions, f"--gold-file {path}"))
        if mentions and not any(matches):
            raise Refusal(f"--gold-file {path} has none of the manifest's texts; label rows of the table itself")
        for mention, match in zip(mentions, matches, strict=True):
            # An unmatched label gets an id that no row has, so that the warning about unused ids counts and shows it.
            request_id = match.id if match else f"{mention.id}, whose text has changed, gone or been left out"
            rows_by_id.setdefault(request_id, []).append(mention.cells | {SOURCE_FILE: str(path)})
    return rows_by_id


def _by_text_if_ids_differ(by_id: list[Followed | None], by_text: list[Followed | None]) -> list[Followed | None]:
    """Return the matches by text if most of them have other ids, since the file then has ids of its own."""
    agreements = [first.id == second.id for first, second in zip(by_id, by_text, strict=True) if first and second]
    return by_text if 2 * sum(agreements) < len(agreements) else by_id


def _mentions_in(path: Path, shown_columns: tuple[str, ...]) -> Iterator[Mention]:
    """Yield the rows of a gold file. Refuse one that cannot be read, or that has neither an id nor the row's text."""
    hints = Hints(
        sought=(REVIEW_ID, "id", *_TEXT_COLUMNS, *shown_columns),  # The header is the first row with one of these.
        as_json=(),
        names_classes=True,  # Read a Hugging Face ClassLabel as its name, not its number.
        encoding=None,
        columns=[],
        table=None,
        warn=console.warn,
        layouts={},
    )
    try:
        reader = open_reader(path, hints)
    except MissingHeader as error:
        raise _unidentified(str(path), shown_columns) from error
    for (line, _), record in reader.read_all():
        place = f"{path}, {reader.unit} {line}"
        if isinstance(record, RowError):
            raise Refusal(record.describe(place))
        row = by_folded_name(record)  # Trim and lower-case the column names.
        if isinstance(reader, DelimitedRows):
            # Remove the apostrophe that our CSV export adds to stop a spreadsheet from running a cell as a formula.
            row = {name: unguarded(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
        row = _with_text_as_shown(row, shown_columns)
        request_id = row.get(REVIEW_ID, row.get("id"))
        if request_id is None:
            if not shown_columns or not row.keys() >= set(shown_columns):
                raise _unidentified(place, shown_columns)
            row.pop("id", None)
            request_id = place
        yield Mention(str(request_id), row, row.get(REVIEW_CONTENT))
        equal_ids = parsed_list(row.get(REVIEW_EQUAL) or [])
        if type(equal_ids) is not list:
            raise Refusal(f"{place} has lost the list in its {REVIEW_EQUAL}; keep that column as it was exported")
        for equal_id in equal_ids:
            yield Mention(str(equal_id), row, row.get(REVIEW_CONTENT))


def _with_text_as_shown(row: Row, shown_columns: tuple[str, ...]) -> Row:
    """Return the row with its text under the name that the manifest has for it, if the model is shown one column."""
    text_column = next((name for name in _TEXT_COLUMNS if name in row), None)
    if text_column and len(shown_columns) == 1 and shown_columns[0] not in row:
        return row | {shown_columns[0]: row[text_column]}
    return row


def _unidentified(place: str, shown_columns: tuple[str, ...]) -> Refusal:
    texts = f", or the text that the model is shown, as '{', '.join(shown_columns)}'" if shown_columns else ""
    return Refusal(f"--gold-file {place} needs a column 'id'{texts}; add or rename one")
