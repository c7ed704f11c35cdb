"""Replaces some of one job's answers with another's, as when a larger model has redone the low-confidence rows.

An "output" is a job's results folder. The output "below" (`under`) is the one being exported, and the output "on top"
(`over`) supplies the replacements. Rows are matched by their input text where possible, so their ids may differ.

A manifest is a job's input file. Each of its records makes one request per question, and each request has a result row.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.core.requests import Request
from batchrun.io.export import as_rows, in_stored_order
from batchrun.io.keys import keys_for
from batchrun.io.schema import Row
from batchrun.jobs import console, records
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.jobs.plan import accepted_by_last_run
from batchrun.manifests.content import Mention, by_folded_name
from batchrun.manifests.hashes import known_hashes
from batchrun.manifests.manifest import Manifest
from batchrun.results.following import Followed, follow
from batchrun.results.results import Results, RowKey

_REMEDY = "the two jobs need the same rows, and the same names for their questions"


class _Answered(NamedTuple):
    """A manifest record of the job on top, with the result rows that answer it."""

    mention: Mention  # The record's id and cells, which are used to find it in the manifest below.
    rows: list[Row]


class _Answer(NamedTuple):
    """A result row of the output on top, and the request below that it answers."""

    row: Row
    request_below: Request | None  # It is None if the rows were matched only by id, not by content.


class Overlay:
    """The answers of the output `over`, ready to replace those of the output `under`.

    A row on top that is an error or is out of date replaces nothing.
    """

    def __init__(self, under: Results, over: Results, is_calibrated: bool, job: Job | None = None) -> None:
        """Match each answer to a row below, or raise. `job` defaults to the job of `under`'s latest run."""
        self._under_name, self._over_name = _distinct_names(under.folder.path, over.folder.path)
        answered = _answered_records(over, is_calibrated)
        job = job or records.last_job(under.folder, {})
        if job is None:
            raise Refusal(f"{under.folder.path} has no record of its run; give --manifest, with --wide")

        # For each record on top, find the matching record below, or None if there is none.
        matches = follow(job, [record.mention for record in answered], f"--overlay {over.folder.path}")
        self._answers: dict[RowKey, _Answer] = {}
        for record, match in zip(answered, matches, strict=True):
            for row in record.rows:
                self._add(row, match)
        self.question_ids = {question_id for _, question_id in self._answers}

        # An answer that was matched by its id alone needs a stored row with that id.
        are_stored, _ = under.stored.find(keys_for(self._answers))
        for answer, is_stored in zip(self._answers.values(), are_stored, strict=True):
            if not is_stored and answer.request_below is None:
                raise self._no_row_below(answer.row)

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the rows from below with their answers replaced. A new column, `answered_by`, names each source."""
        schema = table.schema.append(pa.field("answered_by", pa.string()))
        rows = [self._overlaid_row(row) for row in table.to_pylist()]
        return pa.Table.from_pylist(rows, schema)

    def _add(self, row: Row, match: Followed | None) -> None:
        """Store an answer under the id and question id that its request has in the output below."""
        if match is None:
            raise self._no_row_below(row)
        request_below = None
        if match.parsed is not None:
            matching = [request for request in match.parsed.requests if request.question_id == row["question_id"]]
            if not matching:
                raise self._no_row_below(row)
            request_below = matching[0]
        self._answers[match.id, row["question_id"]] = _Answer(row, request_below)

    def _no_row_below(self, row: Row) -> Refusal:
        question = "" if row["question_id"] is None else f", question {row['question_id']}"
        return Refusal(
            f"{self._over_name} answers id {row['id']}{question}, which {self._under_name} does not have; {_REMEDY}"
        )

    def _overlaid_row(self, row: Row) -> Row:
        """Return the answer on top, with the id and metadata of `row`, which is from the output below.

        Keep `row`'s own answer if there is none on top, or if its request has changed since it was answered.
        """
        answer = self._answers.get((row["id"], row["question_id"]))
        if answer is None:
            return row | {"answered_by": self._under_name}
        if answer.request_below is None:
            self._check_same_cells(row, answer.row)
        elif row["request_hash"] not in known_hashes(answer.request_below):  # The row below is stale.
            return row | {"answered_by": self._under_name}
        if row["kind"] != answer.row["kind"]:
            raise Refusal(f"id {row['id']} is a {row['kind']} in {self._under_name}, and not in {self._over_name}")
        return answer.row | {"id": row["id"], "metadata": row["metadata"], "answered_by": self._over_name}

    def _check_same_cells(self, row_below: Row, row_on_top: Row) -> None:
        """Raise if two rows with the same id are different records, judging by the text fields that both have."""
        cells_below = json.loads(row_below["metadata"])
        cells_on_top = json.loads(row_on_top["metadata"])
        for name in cells_below.keys() & cells_on_top.keys():
            are_texts = isinstance(cells_below[name], str) and isinstance(cells_on_top[name], str)
            is_internal = name.startswith("_")  # batchrun adds such fields itself, like "_gold".
            if are_texts and not is_internal and cells_below[name] != cells_on_top[name]:
                raise Refusal(
                    f"id {row_below['id']} has another '{name}' in {self._over_name}, so it is another row; {_REMEDY}"
                )


def _distinct_names(under: Path, over: Path) -> tuple[str, str]:
    """Return what to call the two outputs: their folders' names, or their whole paths if those are the same."""
    under = under.resolve()
    over = over.resolve()
    if under == over:
        raise Refusal("--overlay is the output itself; name the other one")
    if under.name == over.name:
        return str(under), str(over)
    return under.name, over.name


def _answered_records(over: Results, is_calibrated: bool) -> list[_Answered]:
    """Return the records of the output on top that have current answers without errors."""
    job = records.last_job(over.folder, {})
    # A fingerprint identifies the model and setup that produced a row. Keep only the rows that the latest run would
    # count as done. `on_mismatch` is the job's policy for rows from a different model.
    on_mismatch = job.on_mismatch if job else "refuse"
    accepted = accepted_by_last_run(over.folder, over.stored, on_mismatch)
    fingerprints = {name for name, is_accepted in zip(over.stored.fingerprints, accepted, strict=True) if is_accepted}
    tables = map(over.corrections(is_calibrated).apply, in_stored_order(over.folder, over.stored))
    rows = [row for row in as_rows(tables) if row["status"] == "ok" and row["fingerprint"] in fingerprints]
    try:
        manifest = open_manifest(job, warn=lambda warning: None) if job else None
    except JobError:
        manifest = None
    if manifest is None:  # The rows can only be matched by id. `follow` raises if the ids are unreliable.
        return [_Answered(Mention(row["id"], cells={}), [row]) for row in rows]
    return list(_with_current_answers(manifest, rows, over))


def _with_current_answers(manifest: Manifest, rows: list[Row], over: Results) -> Iterator[_Answered]:
    """Yield each record of the manifest that any of the rows answer, with those rows.

    The manifest may have been sorted since the run, which changes positional ids. So rows are found by request hash.
    """
    by_key_and_hash = {(row["id"], row["question_id"], row["request_hash"]): row for row in rows}
    by_hash = {row["request_hash"]: row for row in rows}
    unused_hashes = set(by_hash)
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        answers: list[Row] = []
        for request in manifest.parser.parse(source, line, position, record).requests:
            # `known_hashes` also yields the hashes that earlier releases would have stored for the request.
            request_hash = next((known for known in known_hashes(request) if known in by_hash), None)
            if request_hash is None:
                continue
            # Of several rows with the same request, prefer the one that has this id.
            row = by_key_and_hash.get((request.id, request.question_id, request_hash), by_hash[request_hash])
            answers.append(row | {"id": request.id, "question_id": request.question_id})
            unused_hashes.discard(request_hash)
        if answers:
            yield _Answered(Mention(answers[0]["id"], by_folded_name(record)), answers)
    if unused_hashes:
        console.say(
            f"{len(unused_hashes):,} answers of {over.folder.path} are stale, since its job no longer asks for them"
        )
