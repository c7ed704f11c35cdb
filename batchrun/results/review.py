"""Picks the rows that a person should label for `export --review`, and reads those labels back for --gold-file.

A review is a selection of rows from the wide table, which has one row per record of the manifest (the job's input
file), with extra columns for its answers. A decision is an answer chosen among options, and a gold value is a row's
known right answer. A record's content is the cells that the model is shown.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchrun.core.cells import unguarded
from batchrun.core.errors import Refusal, RowError
from batchrun.io.keys import keys_for, look_up
from batchrun.io.schema import Row
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.manifests.content import REVIEW_CONTENT, Mention, by_folded_name, content_digest, shown_names
from batchrun.manifests.formats import open_reader
from batchrun.manifests.formats.delimited import DelimitedRows
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Hints, folded
from batchrun.quality.gold import REVIEW_ID, SOURCE_FILE, GoldReader, reviewed_column
from batchrun.results.following import follow
from batchrun.results.wide import WideTable
from batchrun.tasks.task import THE_TASK, Task

# A hash is held in memory for every request, so keep only enough characters to tell requests apart.
_HASH_PREFIX_LENGTH = 24


class _Candidate(NamedTuple):
    """A decision that a person might review."""

    confidence: float
    id: str
    question_id: str | None


def review_table(wide: WideTable, index: ManifestIndex, rows: Iterable[Row], gold: GoldReader, count: int) -> pa.Table:
    """Return up to `count` records that have a decision without a gold value, the least confident first.

    The table gets empty columns for the reviewer's labels. It also gets each record's id and a digest of its content,
    so that the labels can be matched to their records when the file is read back.
    """
    candidates, label_columns = _least_confident(rows, gold, count)
    # Find each candidate's row in the wide table. A key is a digest of an id and a question id, and `look_up` gives -1
    # for the manifest's requests that were not chosen.
    keys = keys_for((candidate.id, candidate.question_id) for candidate in candidates)
    is_chosen = look_up(np.sort(keys), index.entries["key"]) >= 0
    chosen_entries = index.entries[is_chosen]
    position_by_key = dict(zip(chosen_entries["key"].tolist(), chosen_entries["position"].tolist(), strict=True))
    row_indices = np.array([position_by_key[key] - 1 for key in keys.tolist()])  # Positions count from 1.
    table = _take_rows(wide, row_indices)

    # If the manifest is itself a review file, it has these columns already, so drop them before adding them.
    added_columns = {REVIEW_ID, REVIEW_CONTENT, *label_columns}
    table = table.drop_columns([name for name in table.schema.names if name in added_columns])
    for name in sorted(label_columns):
        table = table.append_column(name, pa.nulls(len(table), pa.string()))
    digests = _content_digests(index, is_chosen)
    table = table.append_column(REVIEW_ID, pa.array([candidate.id for candidate in candidates]))
    return table.append_column(REVIEW_CONTENT, pa.array([digests[candidate.id] for candidate in candidates]))


def _take_rows(wide: WideTable, row_indices: np.ndarray) -> pa.Table:
    """Return the wide table's rows at `row_indices`, in that order, without loading the whole table at once."""
    selections = []
    start = 0
    for table in wide.tables():
        end = start + len(table)
        is_wanted = np.isin(np.arange(start, end), row_indices)
        selections.append(table.filter(pa.array(is_wanted)))
        start = end
    # The rows were collected in the table's order, so restore the requested order. A double argsort gives each index's
    # rank, which is that row's position among the collected rows: [7, 2, 5] gives [2, 0, 1].
    ranks = row_indices.argsort().argsort()
    return pa.concat_tables(selections).take(ranks)


def _least_confident(rows: Iterable[Row], gold: GoldReader, count: int) -> tuple[list[_Candidate], set[str]]:
    """Return the `count` least confident unlabelled decisions, and the names of the columns for the reviewer's labels.

    At most one decision is chosen per record, and at most one among identical requests.
    """
    # Maps a request's hash to its least confident row, or to None once any row with that hash has a gold value.
    by_request: dict[str, _Candidate | None] = {}
    label_columns = set()
    for row in rows:
        if row["status"] != "ok" or row["kind"] != "decision":
            continue
        label_columns.add(reviewed_column(row["question_id"]))
        hash_prefix = row["request_hash"][:_HASH_PREFIX_LENGTH]
        candidate = _Candidate(row["confidence"], row["id"], row["question_id"])
        earlier = by_request.get(hash_prefix, candidate)
        if earlier is None or gold.has_value(row):
            by_request[hash_prefix] = None
        else:
            by_request[hash_prefix] = min(earlier, candidate, key=_review_order)

    unlabelled = (candidate for candidate in by_request.values() if candidate is not None)
    by_record: dict[str, _Candidate] = {}
    for candidate in sorted(unlabelled, key=_review_order):
        by_record.setdefault(candidate.id, candidate)
        if len(by_record) == count:
            break
    if not by_record:
        raise Refusal(
            "there is nothing to review: no decision is without a gold value. If a column like 'label' or 'answer' "
            "holds something else, name the right one with --gold QUESTION=FIELD"
        )
    return list(by_record.values()), label_columns


def _review_order(candidate: _Candidate) -> tuple[float, str]:
    return candidate.confidence, candidate.id


def _content_digests(index: ManifestIndex, is_chosen: np.ndarray) -> dict[str, str]:
    """Map each chosen record's id to a digest of its content. `is_chosen` is a mask over the index's requests."""
    digests = {}
    for record, parsed in index.records(is_chosen):
        if not isinstance(record, RowError):
            names = shown_names(index.manifest, record, parsed)
            digests[parsed.requests[0].id] = content_digest(by_folded_name(record), names)
    return digests


def gold_columns_of(task: Task | None) -> set[str]:
    """Return the lower-case names of the columns from which a task's questions take their gold values."""
    questions = task.questions.values() if task else ()
    sources = [question.gold for question in questions if question.gold is not None]
    if not sources:
        return set()
    from batchrun.tasks.templates import Expression  # Imported late, because it loads jinja2.

    columns: set[str] = set()
    for source in sources:
        expression = Expression("gold", source, THE_TASK)  # "gold" and THE_TASK name it in error messages.
        columns.update(folded(column) for column in expression.columns)
    return columns


def read_gold_files(paths: Sequence[Path], job: Job) -> dict[str, list[Row]]:
    """Read the gold files, and group their rows by the id that the matching record has in the job's manifest now.

    The rows of each id stay in the order in which they were read.
    """
    rows_by_id: dict[str, list[Row]] = {}
    for path in matching_files(paths, must_read_all=True):
        mentions = list(_mentions_in(path))
        is_review = any(REVIEW_ID in mention.cells for mention in mentions)
        # A review is matched by content. Other gold files are matched by id, if the manifest has an id column.
        matches = follow(job, mentions, f"--gold-file {path}", uses_manifest_ids=not is_review)
        for mention, match in zip(mentions, matches, strict=True):
            # An unmatched label gets an id that no row has, so that the warning about unused ids counts and shows it.
            request_id = match.id if match else f"{mention.id}, whose text has changed, gone or been left out"
            rows_by_id.setdefault(request_id, []).append(mention.cells | {SOURCE_FILE: str(path)})
    return rows_by_id


def _mentions_in(path: Path) -> Iterator[Mention]:
    """Yield the rows of a gold file. Refuse one that cannot be read, or that has no id."""
    hints = Hints(
        sought=(REVIEW_ID, "id"),  # The header is the first row that has one of these names.
        as_json=(),
        names_classes=True,  # Read a Hugging Face ClassLabel as its name, not its number.
        encoding=None,
        columns=[],
        table=None,
        warn=console.warn,
        layouts={},
    )
    reader = open_reader(path, hints)
    for (line, _), record in reader.read_all():
        if isinstance(record, RowError):
            raise Refusal(record.describe(f"{path}, {reader.unit} {line}"))
        row = by_folded_name(record)  # Trim and lower-case the column names.
        if isinstance(reader, DelimitedRows):
            # Remove the apostrophe that our CSV export adds to stop a spreadsheet from running a cell as a formula.
            row = {name: unguarded(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
        request_id = row.get(REVIEW_ID, row.get("id"))
        if request_id is None:
            raise Refusal(f"{path}, {reader.unit} {line} has no '{REVIEW_ID}' and no 'id'")
        yield Mention(str(request_id), row, row.get(REVIEW_CONTENT))
