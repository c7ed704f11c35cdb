"""Holds back each request whose question has an `if`, until the answers that it reads are there.

Those answers belong to earlier questions about the same record. They come from a worker, or from the output if they
were stored before. A request's "place" is its position in the manifest's index.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch, RequestRow
from batchrun.core.requests import KEY_TYPE, NOT_ASKED, Answer, Condition, Outcome, Query, key_digests
from batchrun.core.shards import Shard
from batchrun.io.folder import OutputFolder
from batchrun.io.keys import look_up
from batchrun.io.stored import StoredIndex, load_index
from batchrun.tasks.conditions import ANSWER_COLUMNS, holds, unanswered

_NOT_ASKED = Answer(prompt_tokens=0, reused_tokens=0, executed_layers=0, execution=None, status=NOT_ASKED)

_Key = tuple[str, str]  # A record's id, and a question's.
_Reply = dict[str, Any] | ErrorCode  # The values of ANSWER_COLUMNS, or why there are none.


class _Held(NamedTuple):
    place: int
    question_id: str | None
    condition: Condition
    row: RequestRow


@dataclass
class _Record:
    """A record that has requests with conditions, and the replies that those read."""

    held: list[_Held] = field(default_factory=list)  # These are in the order of the task's questions.
    replies: dict[str, _Reply] = field(default_factory=dict)  # By question id.


@dataclass
class Verdicts:
    """Requests whose conditions have just been decided."""

    to_ask: dict[int, RequestRow] = field(default_factory=dict)  # By place.
    to_store: dict[int, tuple[RequestRow, Outcome]] = field(default_factory=dict)  # These need no model.


class Conditions:
    """Decides the conditions of one pass over a shard's requests. Whatever this run has stored must be flushed."""

    def __init__(self, folder: OutputFolder, shard: Shard, later_keys: np.ndarray) -> None:
        """`later_keys` are the key digests of the requests that are answered only after this pass."""
        self._folder = folder
        self._shard = shard
        self._later_keys = np.sort(later_keys)
        self._records: dict[str, _Record] = {}  # By id.
        # The places of the requests that read an answer which is neither stored nor being computed. It is copied from
        # an equal request after this pass.
        self.postponed: list[int] = []

    def admit(self, places: Sequence[int], requests: RequestBatch) -> Verdicts:
        """Take all the requests of some records that are to be computed. Those without a condition are to be asked."""
        verdicts = Verdicts()
        coming = set(zip(requests.ids, requests.question_ids, strict=True))
        sought: dict[_Key, str] = {}  # The request hash of each answer that must come from the output.
        new_records: dict[str, _Record] = defaultdict(_Record)
        columns = zip(places, requests.ids, requests.question_ids, requests.templates, requests.rows(), strict=True)
        for place, record_id, question_id, template, row in columns:
            if isinstance(template, RowError) or template.condition is None:
                verdicts.to_ask[place] = row
                continue
            new_records[record_id].held.append(_Held(place, question_id, template.condition, row))
            for read_id, request_hash in template.condition.request_hashes.items():
                if (record_id, read_id) not in coming:
                    sought[record_id, read_id] = request_hash

        for (record_id, question_id), reply in self._stored_replies(sought).items():
            new_records[record_id].replies[question_id] = reply
            del sought[record_id, question_id]
        for record_id in {record_id for record_id, _ in sought}:
            self.postponed += [held.place for held in new_records.pop(record_id).held]
        self._records |= new_records
        for record_id in new_records:
            self._decide(record_id, verdicts)
        return verdicts

    def note(self, requests: RequestBatch, outcomes: OutcomeBatch) -> Verdicts:
        """Take the outcomes of requests that were asked, and decide the conditions that waited for them."""
        verdicts = Verdicts()
        for row, (record_id, question_id) in enumerate(zip(requests.ids, requests.question_ids, strict=True)):
            if record_id not in self._records:
                continue
            reply: _Reply = {name: outcomes.column(name)[row] for name in ANSWER_COLUMNS}
            if row in outcomes.errors:
                reply = outcomes.errors[row].code
            self._records[record_id].replies[question_id or ""] = reply
            self._decide(record_id, verdicts)
        return verdicts

    def keeping_documents(self, requests: RequestBatch) -> RequestBatch:
        """Return the requests, with a mark on those whose document a held request may yet need."""
        templates = [
            msgspec.structs.replace(template, keeps_document=True)
            if isinstance(template, Query) and record_id in self._records
            else template
            for record_id, template in zip(requests.ids, requests.templates, strict=True)
        ]
        return msgspec.structs.replace(requests, templates=templates)

    def _decide(self, record_id: str, verdicts: Verdicts) -> None:
        """Add to `verdicts` each held request of the record whose replies are all there."""
        record = self._records[record_id]
        still_held = []
        for held in record.held:
            if not held.condition.request_hashes.keys() <= record.replies.keys():
                still_held.append(held)
                continue
            outcome = _outcome_without_model(held.condition, record.replies)
            if outcome is None:
                verdicts.to_ask[held.place] = held.row
                continue
            verdicts.to_store[held.place] = (held.row, outcome)
            reply = outcome.code if isinstance(outcome, RowError) else dict.fromkeys(ANSWER_COLUMNS)
            record.replies[held.question_id or ""] = reply
        record.held = still_held
        if not still_held:
            del self._records[record_id]

    def _stored_replies(self, request_hashes: dict[_Key, str]) -> dict[_Key, _Reply]:
        """Return the replies that the output holds for these keys, if their requests had these hashes."""
        if not request_hashes:
            return {}
        keys = np.array(list(key_digests(request_hashes)), KEY_TYPE)
        is_stored, entries = self._stored.find(keys)
        is_stored &= look_up(self._later_keys, keys) < 0  # Such a row is out of date, as when the model has changed.
        columns = ["id", "question_id", "request_hash", "error_code", *ANSWER_COLUMNS]
        replies: dict[_Key, _Reply] = {}
        for _, table in self._stored.fetch(self._folder, entries[is_stored], columns):
            for row in table.to_pylist():
                key = (row["id"], row["question_id"])
                if row["request_hash"] == request_hashes[key]:
                    replies[key] = ErrorCode(row["error_code"]) if row["error_code"] else row
        return replies

    @cached_property
    def _stored(self) -> StoredIndex:
        # The run has dealt with damaged parts already, and other shards' rows may be missing.
        return load_index(self._folder, self._shard, on_damage=lambda damage: None)


def _outcome_without_model(condition: Condition, replies: dict[str, _Reply]) -> Outcome | None:
    """Return the outcome of a request that is not to be asked, or None if its condition holds."""
    answers = {}
    for question_id in condition.request_hashes:
        reply = replies[question_id]
        if isinstance(reply, ErrorCode):
            return unanswered(question_id, reply, remedy="fix that, and use --retry-errors")
        answers[question_id] = reply
    try:
        return None if holds(condition, answers) else _NOT_ASKED
    except RowError as error:
        return error
