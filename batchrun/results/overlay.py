"""Lays one output's answers over another's, as when a larger model has taken the rows that needed review.

An answer goes to the row that has its text, whatever ids the two outputs give that row.
"""

import json
from collections.abc import Iterator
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
from batchrun.results.results import Results

_REMEDY = "the two jobs need the same rows, and the same names for their questions"


class _Answered(NamedTuple):
    """A record of the output on top, with its answers."""

    mention: Mention
    rows: list[Row]


class _Answer(NamedTuple):
    row: Row
    request_below: Request | None  # What the row below must answer. None if only their ids say that they match.


class Overlay:
    def __init__(self, under: Results, over: Results, is_calibrated: bool, job: Job | None = None) -> None:
        """An error or a stale answer on top leaves the one below as it is. `job` stands for the latest run's below."""
        paths = [results.folder.path.resolve() for results in (under, over)]
        if paths[0] == paths[1]:
            raise Refusal("--overlay is the output itself; name the other one")
        self._names = [str(path) if paths[0].name == paths[1].name else path.name for path in paths]
        answered = _answered_records(over, is_calibrated)
        job = job or records.last_job(under.folder, {})
        if job is None:
            raise Refusal(f"{under.folder.path} has no record of its run; give --manifest, with --wide")
        places = follow(job, [record.mention for record in answered], f"--overlay {over.folder.path}")
        self._answers: dict[tuple[str, str | None], _Answer] = {}
        for record, place in zip(answered, places, strict=True):
            for row in record.rows:
                self._add(row, place)
        self.question_ids = {question_id for _, question_id in self._answers}
        is_stored, _ = under.stored.find(keys_for(self._answers))
        for answer, is_found in zip(self._answers.values(), is_stored, strict=True):
            if not is_found and answer.request_below is None:
                raise self._stranger(answer.row)

    def applied(self, table: pa.Table) -> pa.Table:
        """With `answered_by`."""
        schema = table.schema.append(pa.field("answered_by", pa.string()))
        return pa.Table.from_pylist(list(map(self._applied, table.to_pylist())), schema)

    def _add(self, row: Row, place: Followed | None) -> None:
        if place is None:
            raise self._stranger(row)
        request_below = None
        if place.parsed is not None:
            matching = [request for request in place.parsed.requests if request.question_id == row["question_id"]]
            if not matching:
                raise self._stranger(row)
            request_below = matching[0]
        self._answers[place.id, row["question_id"]] = _Answer(row, request_below)

    def _stranger(self, row: Row) -> Refusal:
        question = "" if row["question_id"] is None else f", question {row['question_id']}"
        return Refusal(
            f"{self._names[1]} answers id {row['id']}{question}, which {self._names[0]} does not have; {_REMEDY}"
        )

    def _applied(self, row: Row) -> Row:
        answer = self._answers.get((row["id"], row["question_id"]))
        is_stale = answer and answer.request_below and row["request_hash"] not in known_hashes(answer.request_below)
        if answer is None or is_stale:
            return row | {"answered_by": self._names[0]}
        if answer.request_below is None:
            self._check_same_cells(row, answer.row)
        if row["kind"] != answer.row["kind"]:
            raise Refusal(f"id {row['id']} is a {row['kind']} in {self._names[0]}, and not in {self._names[1]}")
        return answer.row | {"id": row["id"], "metadata": row["metadata"], "answered_by": self._names[1]}

    def _check_same_cells(self, row: Row, other: Row) -> None:
        ours = json.loads(row["metadata"])
        theirs = json.loads(other["metadata"])
        for name in ours.keys() & theirs.keys():
            is_text = type(ours[name]) is type(theirs[name]) is str
            if is_text and not name.startswith("_") and ours[name] != theirs[name]:
                raise Refusal(
                    f"id {row['id']} has another '{name}' in {self._names[1]}, so it is another row; {_REMEDY}"
                )


def _answered_records(over: Results, is_calibrated: bool) -> list[_Answered]:
    job = records.last_job(over.folder, {})
    accepted = accepted_by_last_run(over.folder, over.stored, job.on_mismatch if job else "refuse")
    fingerprints = {name for name, is_accepted in zip(over.stored.fingerprints, accepted, strict=True) if is_accepted}
    tables = map(over.corrections(is_calibrated).applied, in_stored_order(over.folder, over.stored))
    rows = [row for row in as_rows(tables) if row["status"] == "ok" and row["fingerprint"] in fingerprints]
    try:
        manifest = open_manifest(job, warn=lambda warning: None) if job else None
    except JobError:
        manifest = None
    if manifest is None:  # Only the ids are left to go by, and `follow` refuses those that cannot be trusted.
        return [_Answered(Mention(row["id"], {}), [row]) for row in rows]
    return list(_with_current_answers(manifest, rows, over))


def _with_current_answers(manifest: Manifest, rows: list[Row], over: Results) -> Iterator[_Answered]:
    """The table may have been sorted since the run, so each request's row is found by its hash."""
    by_key = {(row["id"], row["question_id"], row["request_hash"]): row for row in rows}
    by_hash = {row["request_hash"]: row for row in rows}
    unused = set(by_hash)
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        answers: list[Row] = []
        for request in manifest.parser.parse(source, line, position, record).requests:
            request_hash = next((known for known in known_hashes(request) if known in by_hash), None)
            if request_hash is not None:
                row = by_key.get((request.id, request.question_id, request_hash), by_hash[request_hash])
                answers.append(row | {"id": request.id, "question_id": request.question_id})
                unused.discard(request_hash)
        if answers:
            yield _Answered(Mention(answers[0]["id"], by_folded_name(record)), answers)
    if unused:
        console.say(f"{len(unused):,} answers of {over.folder.path} are stale, since its job no longer asks for them")
