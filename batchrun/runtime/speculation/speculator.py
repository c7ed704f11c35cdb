"""Puts drafts under the running generations, and walks each one's tree once the step has run.

At each node the token is drawn just as it would be without a draft, from that node's logits and with the request's own
random numbers, and the walk goes on only if a child holds that token. So a child is accepted with exactly its
probability, and stops, penalties and constraints need no rule of their own.
"""

import json
import os
import time
from pathlib import Path

import numpy as np
from torch import Tensor

from batchrun.core.errors import Refusal
from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.speculation import Speculation, Take
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.network import Cache
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft, Drafter
from batchrun.runtime.speculation.pacing import Pacer
from batchrun.runtime.transfers import take_rows


class Speculator(Speculation):
    def __init__(self, name: str, drafter: Drafter, pacer: Pacer, trace: Path | None) -> None:
        self.name, self.drafter, self.pacer = name, drafter, pacer
        self._trace, self._lines = None, list[str]()
        self._moves: list[tuple[int, int]] = []
        self._state_moves: list[tuple[int, int]] = []
        self._drafts: dict[Branch, Draft] = {}
        self._first_rows: dict[Branch, int] = {}  # Among the logits, of each draft's nodes.
        self._batch = self._rows = self._tokens = 0
        self._states: Tensor | None = None  # The rows that the newest tokens were drawn from.
        self._is_drafting = False
        self._started = self._drafted = 0.0
        if trace is not None:
            try:
                trace.parent.mkdir(parents=True, exist_ok=True)
                self._trace = trace.open("ab", buffering=0)
            except OSError as error:
                raise Refusal(f"cannot write --speculation-trace {trace}: {error.strerror}") from error

    def start(self, branches: Branches, cache: Cache) -> None:
        self._branches, self._cache = branches, cache
        self._state_rows = np.full(len(branches.scheduler.lanes.sequences), -1)
        self.drafter.start(branches.scheduler.cache.slots.capacity, cache)

    def begin_step(self) -> bool:
        batch = int(self._branches.scheduler.lanes.is_due.sum())
        self._batch, self._rows, self._tokens, self._moves = batch, batch, batch, []
        self._is_drafting = self.pacer.wants_drafts(batch)
        self._started = self._drafted = time.perf_counter()
        if not self._is_drafting:
            self.drafter.fill({})
        return self._is_drafting

    def add_branches(self) -> None:
        """A draft lies in slots that its generation has reserved and not yet used. A guided one gets none."""
        if not self._is_drafting:
            return
        scheduler, drafts = self._branches.scheduler, dict[Branch, Draft]()
        decoding = scheduler.lanes.sequences[scheduler.lanes.is_due]
        for path in decoding:
            if not path.task.path.companion and (room := scheduler.room_for_guesses(path, len(decoding))):
                self._branches.batch.sync(path.lane)
                row = self._state_rows[path.lane]
                draft = drafts[path.task] = self.pacer.new_draft(self._batch, room)
                draft.state = None if row < 0 or self._states is None else self._states[row]
        self.drafter.fill(drafts)
        self._rows, self._drafts = len(decoding), drafts
        for branch, draft in drafts.items():
            draft.trim()
            if draft.nodes:
                scheduler.guess(branch.path, [(x.token | self._branches.adapter_mark, x.parent) for x in draft.nodes])
                self._rows += len(draft.nodes)
        self._drafted = time.perf_counter()

    def rows_to_verify(self, rows: dict[Branch, int], first: int) -> list[int]:
        self._first_rows, nodes = {}, list[int]()
        for branch, row in rows.items():
            if branch.path.guesses:
                self._first_rows[branch] = first + len(nodes)
                nodes += range(row + 1, row + 1 + len(branch.path.guesses))
        return nodes

    def verify(self, lanes: np.ndarray, states: Tensor, logits: Tensor | None, take: Take) -> None:
        """Walks the drafts a level at a time."""
        self._states, self._state_rows[:], self._state_rows[lanes] = states, -1, np.arange(len(lanes))
        walking = list(self._first_rows)
        while rows := {x: self._first_rows[x] + node for x in walking if (node := self._follow(x)) is not None}:
            assert logits is not None
            walking, at = list(rows), np.array([each.path.lane for each in rows])
            self._state_rows[at] = [*rows.values()]
            take(at, take_rows(logits, [*rows.values()]))
        self._drafts, self._first_rows = {}, {}
        for moves, of_states in ((self._moves, False), (self._state_moves, True)):
            if moves:  # Accepted nodes go where their positions call for.
                self._cache.move(moves, of_states)
                moves.clear()

    def _follow(self, branch: Branch) -> int | None:
        """The node that holds the token just taken, whose logits are to be read next. None ends the walk."""
        draft, task, batch = self._drafts[branch], branch.task, self._branches.batch
        accepted = draft.accepted
        token = int(batch.newest[branch.path.lane])
        node = draft.child(accepted[-1] if accepted else ROOT, token)
        if node is not None:
            accepted.append(node)
            if batch.is_writing[branch.path.lane]:
                self._tokens += 1
                return node
        kept = accepted[:-1] if node is not None else accepted  # A last token is never fed back.
        moves, state_moves = self._branches.scheduler.accept(branch.path, kept)
        self._moves += moves
        self._state_moves += state_moves
        task.drafted_tokens += len(draft.nodes)
        task.accepted_tokens += len(accepted)
        self.pacer.note_verdict(draft, accepted)
        if self._trace:
            tree = {"drafts": [each.token for each in draft.nodes], "parents": [each.parent for each in draft.nodes]}
            verdict = {"accepted": len(accepted), "path": accepted, "correction": token if node is None else None}
            self._lines.append(json.dumps(tree | verdict | {"id": task.key[0], "question_id": task.key[1]}))
        return None

    def end_step(self, step: Step) -> None:
        now, rows = time.perf_counter(), len(step.slots)
        if rows > self._rows:
            self.pacer.note_prefill(rows, now - self._drafted)
        elif self._batch:
            self.pacer.note_step(self._batch, rows, now - self._drafted)
            if self._is_drafting:
                self.pacer.note_gain(self._batch, self._tokens, now - self._started, self._drafted - self._started)
        if self._trace and self._lines:  # In one write, since other workers append to the same file.
            os.write(self._trace.fileno(), "".join(f"{line}\n" for line in self._lines).encode())
            self._lines.clear()
