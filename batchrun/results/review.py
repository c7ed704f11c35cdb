"""Draws the rows that a person should label, for `export --review`. `gold_files.py` reads those labels back.

A review is a selection of rows from the wide table, which has one row per record of the manifest (the job's input
file), with extra columns for its answers. A decision is an answer chosen among options, and a gold value is a row's
known right answer. A record's content is the cells that the model is shown.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchrun.core.errors import Refusal, RowError
from batchrun.io.keys import keys_for, look_up
from batchrun.io.schema import Row
from batchrun.manifests.content import REVIEW_CONTENT, by_folded_name, content_digest, shown_names
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.record import folded
from batchrun.quality import sampling
from batchrun.quality.gold import REVIEW_EQUAL, REVIEW_ID, REVIEW_POOL, REVIEW_PROBABILITY, GoldReader, reviewed_column
from batchrun.results.wide import WideTable
from batchrun.tasks.task import THE_TASK, Task

_HASH_DIGITS = 24  # A hash is held in memory for every record, so keep only enough digits to tell requests apart.
_MAX_DRAWS_PER_ROW = 10  # This bounds the lists of equal records in a table that is nearly all repeats.
_PROBABILITY_DIGITS = 6  # A spreadsheet keeps this many significant digits as they are.


@dataclass(slots=True)
class _Record:
    """The decisions of one record that have no gold value."""

    question_id: str | None = None  # That of any one of them.
    total_doubt: float = 0.0  # The sum of the model's chances of being wrong.
    num_decisions: int = 0
    requests_digest: int = 0  # Records with equal requests have the same one.


class _Candidate(NamedTuple):
    """A record that has been drawn."""

    id: str
    question_id: str | None
    probability: float  # Its chance of being drawn.
    equal_ids: list[str]  # The records that were drawn too and have the same requests, so that one label serves all.


def review_table(
    wide: WideTable, index: ManifestIndex, rows: Iterable[Row], gold: GoldReader, count: int, answered_share: float
) -> pa.Table:
    """Return up to `count` records that have a decision without a gold value, drawn at random and in random order.

    The table gets empty columns for the reviewer's labels. It also gets each record's id and a digest of its content,
    so that the labels can be matched to their records when the file is read back, and the figures of the draw.
    `answered_share` is below 1 if the rows are themselves a random part of the table.
    """
    records, label_columns = _unlabelled_records(rows, gold)
    candidates = _draw(records, count)
    # Find each candidate's row in the wide table. A key is a digest of an id and a question id, and `look_up` gives -1
    # for the manifest's requests that were not chosen.
    keys = keys_for((candidate.id, candidate.question_id) for candidate in candidates)
    is_chosen = look_up(np.sort(keys), index.entries["key"]) >= 0
    chosen_entries = index.entries[is_chosen]
    position_by_key = dict(zip(chosen_entries["key"].tolist(), chosen_entries["position"].tolist(), strict=True))
    row_indices = np.array([position_by_key[key] - 1 for key in keys.tolist()])  # Positions count from 1.
    table = _take_rows(wide, row_indices)

    # If the manifest is itself a review file, it has these columns already, so drop them before adding them.
    added_columns = {REVIEW_ID, REVIEW_CONTENT, REVIEW_PROBABILITY, REVIEW_POOL, REVIEW_EQUAL, *label_columns}
    table = table.drop_columns([name for name in table.schema.names if name in added_columns])
    for name in sorted(label_columns):
        table = table.append_column(name, pa.nulls(len(table), pa.string()))
    digests = _content_digests(index, is_chosen)
    table = table.append_column(REVIEW_ID, pa.array([candidate.id for candidate in candidates]))
    table = table.append_column(REVIEW_CONTENT, pa.array([digests[candidate.id] for candidate in candidates]))
    probabilities = [
        float(f"{candidate.probability * answered_share:.{_PROBABILITY_DIGITS}g}") for candidate in candidates
    ]
    table = table.append_column(REVIEW_PROBABILITY, pa.array(probabilities))
    table = table.append_column(REVIEW_POOL, pa.repeat(round(len(records) / answered_share), len(table)))
    if not any(candidate.equal_ids for candidate in candidates):
        return table
    equal_ids = [json.dumps(candidate.equal_ids) if candidate.equal_ids else None for candidate in candidates]
    return table.append_column(REVIEW_EQUAL, pa.array(equal_ids))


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


def _unlabelled_records(rows: Iterable[Row], gold: GoldReader) -> tuple[dict[str, _Record], set[str]]:
    """Return the records with unlabelled decisions by id, and the names of the columns for the reviewer's labels."""
    records: dict[str, _Record] = defaultdict(_Record)
    label_columns = set()
    for row in rows:
        if row["status"] != "ok" or row["kind"] != "decision":
            continue
        label_columns.add(reviewed_column(row["question_id"]))
        if gold.has_value(row):
            continue
        record = records[row["id"]]
        record.question_id = row["question_id"]
        record.total_doubt += max(1 - row["confidence"], 0)
        record.num_decisions += 1
        record.requests_digest += int(row["request_hash"][:_HASH_DIGITS], 16)  # A sum does not depend on the order.
    if not records:
        raise Refusal(
            "there is nothing to review: no decision is without a gold value. If a column like 'label' or 'answer' "
            "holds something else, name the right one with --gold QUESTION=FIELD"
        )
    return records, label_columns


def _draw(records: dict[str, _Record], count: int) -> list[_Candidate]:
    """Draw records until `count` of them are distinct, and return one of each set of equal ones."""
    request_ids = sorted(records)
    doubts = np.array(
        [records[request_id].total_doubt / records[request_id].num_decisions for request_id in request_ids]
    )
    seed = sum(record.requests_digest for record in records.values())  # So the same command draws the same review.
    max_draws = min(_MAX_DRAWS_PER_ROW * count, len(records))
    candidates: dict[int, _Candidate] = {}
    num_draws = 0
    while len(candidates) < count and num_draws < max_draws:
        num_draws = min(num_draws + count - len(candidates), max_draws)
        probabilities = sampling.draw_probabilities(doubts, num_draws)
        candidates = {}
        for index in sampling.draw(probabilities, np.random.default_rng([seed, num_draws])).tolist():
            request_id = request_ids[index]
            record = records[request_id]
            if record.requests_digest in candidates:
                candidates[record.requests_digest].equal_ids.append(request_id)
            else:
                candidates[record.requests_digest] = _Candidate(
                    request_id, record.question_id, probabilities[index], []
                )
    # Shuffle again, since a record with many equals tends to come up early, and any start of the list must be a sample.
    distinct = list(candidates.values())
    return [distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))[:count]]


def _content_digests(index: ManifestIndex, is_chosen: np.ndarray) -> dict[str, str]:
    """Map each chosen record's id to a digest of its content. `is_chosen` is a mask over the index's requests."""
    digests = {}
    for record, parsed in index.records(is_chosen):
        if not isinstance(record, RowError):
            names = shown_names(index.manifest, record, parsed)
            digests[parsed.requests[0].id] = content_digest(by_folded_name(record), names)
    return digests


def gold_columns_of(task: Task | None) -> dict[str | None, set[str]]:
    """Return, by question id, the lower-case names of the columns from which a task takes its gold values."""
    questions = task.questions.items() if task else ()
    sources = {name or None: question.gold for name, question in questions if question.gold is not None}
    if not sources:
        return {}
    from batchrun.tasks.templates import Expression  # Imported late, because it loads jinja2.

    # "gold" and THE_TASK name an expression in error messages.
    return {name: set(map(folded, Expression("gold", source, THE_TASK).columns)) for name, source in sources.items()}
