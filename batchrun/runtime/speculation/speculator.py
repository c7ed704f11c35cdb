"""Puts drafts under the running generations, and walks each one's tree once the step has run.

At each node the token is drawn just as it would be without a draft, from that node's logits and with the request's own
random numbers, and the walk goes on only if a child holds that token. So a child is accepted with exactly its
probability, and stops, penalties and constraints need no rule of their own.
"""

import json
import os
import time
from pathlib import Path

from batchrun.errors import Refusal
from batchrun.runtime.models.network import Cache
from batchrun.runtime.speculation.draft import Drafter
from batchrun.runtime.speculation.pacing import Pacer
from batchrun.runtime.step import Step
from batchrun.runtime.tasks import Branch
from batchrun.runtime.tasks import Path as TreePath
from batchrun.runtime.tree import ROOT


class Speculator:
    def __init__(self, name: str, drafter: Drafter, pacer: Pacer, trace: Path | None) -> None:
        self.name, self.drafter, self.pacer = name, drafter, pacer
        self._trace, self._lines = None, list[str]()
        self._moves: list[tuple[int, int]] = []
        self._batch = self._tokens = 0
        self._is_drafting = False
        self._started = self._drafted = 0.0
        if trace is not None:
            try:
                trace.parent.mkdir(parents=True, exist_ok=True)
                self._trace = trace.open("ab", buffering=0)
            except OSError as error:
                raise Refusal(f"cannot write --speculation-trace {trace}: {error.strerror}") from error

    def begin_step(self, batch: int) -> bool:
        """Whether this one will have drafts. `batch` is the number of sequences that decode."""
        self._batch, self._tokens, self._moves = batch, batch, []
        self._is_drafting = self.pacer.wants_drafts(batch)
        self._started = self._drafted = time.perf_counter()
        if not self._is_drafting:
            self.drafter.fill({})
        return self._is_drafting

    def propose(self, paths: list[TreePath], mark: int) -> None:
        """A draft lies in slots that its generation has reserved and not yet used. A guided one gets none."""
        rooms = {x.task: min(x.task.room, len(x.tail.spare_slots)) for x in paths if x.tail and len(x.task.paths) == 1}
        drafts = {branch: self.pacer.new_draft(self._batch, room) for branch, room in rooms.items() if room}
        self.drafter.fill(drafts)
        for branch, draft in drafts.items():
            draft.trim()
            if draft.nodes:
                branch.draft, branch.accepted = draft, []
                branch.paths[0].guesses = [(node.token | mark, node.parent) for node in draft.nodes]
        self._drafted = time.perf_counter()

    def follow(self, branch: Branch, token: int, goes_on: bool) -> int | None:
        """The node that holds the token just drawn, whose logits are to be read next. None ends the walk."""
        draft, accepted, path, task = branch.draft, branch.accepted, branch.paths[0], branch.task
        assert draft is not None and path.tail is not None
        node = draft.child(accepted[-1] if accepted else ROOT, token)
        if node is not None:
            accepted.append(node)
            if goes_on:
                self._tokens += 1
                return node
        kept = accepted[:-1] if node is not None else accepted  # A last token is never fed back.
        self._moves += path.tail.adopt(kept, [path.guesses[index][0] for index in kept])
        branch.draft, branch.room, path.guesses = None, branch.room - len(kept), []
        task.drafted_tokens += len(draft.nodes)
        task.accepted_tokens += len(accepted)
        self.pacer.note_verdict(draft, accepted)
        if self._trace:
            tree = {"drafts": [each.token for each in draft.nodes], "parents": [each.parent for each in draft.nodes]}
            verdict = {"accepted": len(accepted), "path": accepted, "correction": token if node is None else None}
            self._lines.append(json.dumps(tree | verdict | {"id": task.key[0], "question_id": task.key[1]}))
        return None

    def settle(self, cache: Cache) -> None:
        """Moves accepted nodes to the slots that their positions call for."""
        if self._moves:
            cache.move(*map(list, zip(*self._moves, strict=True)))
            self._moves = []

    def end_step(self, step: Step, decoded_rows: int) -> None:
        now, rows = time.perf_counter(), len(step.slots)
        if rows > decoded_rows:
            self.pacer.note_prefill(rows, now - self._drafted)
        elif self._batch:
            self.pacer.note_step(self._batch, rows, now - self._drafted)
            if self._is_drafting:
                self.pacer.note_gain(self._batch, self._tokens, now - self._started)
        if self._trace and self._lines:  # In one write, since other workers append to the same file.
            os.write(self._trace.fileno(), "".join(f"{line}\n" for line in self._lines).encode())
            self._lines.clear()
