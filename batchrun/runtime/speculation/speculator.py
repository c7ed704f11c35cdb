"""Speculative decoding: proposes draft tokens for the running generations, and verifies them after the forward pass.

Terms used in this file:
- A "draft" is a small tree of tokens that may come next (`draft.py`). The drafter fills it, and the pacer decides
  whether drafting is worth its time and how large a draft may be (`pacing.py`).
- A "branch" is one generation of a query, and `branch.path` is its sequence in the scheduler (`answers/tasks.py`).
- A "step" is one forward pass, and a "row" is the hidden state or the logits of one token in it.
- A "batch slot" is a running sequence's index in the batch. Any other "slot" holds one token in the KV cache.

Verification walks down the tree. At each node a token is sampled just as it would be without a draft, from that node's
logits and with the request's own random numbers. The walk continues only if a child holds that token. So the output
distribution is unchanged, and stop conditions, penalties and constraints need no special handling.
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
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.scheduling.scheduler import Moves
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft, Drafter
from batchrun.runtime.speculation.pacing import Pacer
from batchrun.runtime.transfers import take_rows

_NO_ROW = -1


class _Trace:
    """Writes the --speculation-trace file, which has one line of JSON for each verified draft."""

    def __init__(self, path: Path) -> None:
        self._lines: list[str] = []
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise Refusal(f"cannot write --speculation-trace {path}: {error.strerror}") from error

    def add(self, branch: Branch, draft: Draft, correction: int | None) -> None:
        """Buffer a draft's line. `correction` is the sampled token that matched no draft token, if there was one."""
        request_id, question_id = branch.task.key
        record = {
            "drafts": [node.token for node in draft.nodes],
            "parents": [node.parent for node in draft.nodes],
            "accepted": len(draft.accepted),
            "path": draft.accepted,
            "correction": correction,
            "id": request_id,
            "question_id": question_id,
        }
        self._lines.append(json.dumps(record) + "\n")

    def flush(self) -> None:
        """Append the new lines in one write, since other workers append to the same file."""
        if self._lines:
            os.write(self._file.fileno(), "".join(self._lines).encode())
            self._lines.clear()


class Speculator(Speculation):
    """Implements the engine's speculation hooks.

    In each step the engine calls `begin_step`, `add_draft_tokens`, `rows_to_verify`, `verify` and `end_step`, in order.
    """

    def __init__(self, name: str | None, drafter: Drafter, pacer: Pacer, trace: Path | None) -> None:
        self.name = name
        self.drafter = drafter
        self.pacer = pacer
        self._trace = None if trace is None else _Trace(trace)

        # The drafts of the current step.
        self._is_drafting = False
        self._drafts: dict[Branch, Draft] = {}
        self._first_node_rows: dict[Branch, int] = {}  # Where each draft's nodes start among the logits.
        # Pending copies within the KV cache, which make the accepted tokens contiguous.
        self._slot_moves: Moves = []
        # Pending copies for recurrent layers, which make the last accepted token's state the sequence's own.
        self._state_moves: Moves = []
        # [rows, hidden]: the hidden states that the newest tokens were drawn from.
        self._hidden_states: Tensor | None = None

        # Measurements of the current step, which `end_step` reports to the pacer.
        self._batch_size = 0
        self._num_decoding_rows = 0  # This includes the rows of draft tokens.
        self._num_new_tokens = 0
        self._start_time = 0.0
        self._drafting_end_time = 0.0

    def start(self, branches: Branches, cache: KVCache) -> None:
        self._branches = branches
        self._cache = cache
        # For each batch slot, its row of `_hidden_states`.
        self._hidden_state_rows = np.full(len(branches.scheduler.batch_slots.sequences), _NO_ROW)
        self.drafter.start(branches.scheduler.cache.slots.capacity, cache)

    def begin_step(self) -> bool:
        """Return whether this step has drafts, in which case it needs every generation's newest token on the host."""
        self._batch_size = self._num_certain_rows()
        self._num_decoding_rows = self._batch_size
        self._num_new_tokens = self._batch_size
        self._slot_moves = []
        self._is_drafting = self.pacer.wants_drafts(self._batch_size)
        self._start_time = time.perf_counter()
        self._drafting_end_time = self._start_time
        if not self._is_drafting:
            self.drafter.fill({})  # An empty dict tells the drafter that speculation is paused.
        return self._is_drafting

    def add_draft_tokens(self) -> None:
        """Have the drafter fill a draft for each decoding generation, and hand the tokens to the scheduler."""
        if not self._is_drafting:
            return
        scheduler = self._branches.scheduler
        self._drafts = self._empty_drafts()
        self.drafter.fill(self._drafts)

        self._num_decoding_rows = self._num_certain_rows()
        # The scheduler's token ids have this bit set if they are computed with an adapter. It is 0 without one.
        adapter_mark = self._branches.adapter_mark
        for branch, draft in self._drafts.items():
            draft.trim()
            if draft.nodes:
                draft_tokens = [(node.token | adapter_mark, node.parent) for node in draft.nodes]
                scheduler.set_draft(branch.path, draft_tokens)
                self._num_decoding_rows += len(draft.nodes)
        self._drafting_end_time = time.perf_counter()

    def rows_to_verify(self, rows: dict[Branch, int], first: int) -> list[int]:
        """Return the step's output rows that belong to draft tokens, and so need logits.

        `rows` maps each generation to the row of its newest token, which its draft tokens directly follow. In the
        logits that are later passed to `verify`, the draft tokens' rows start at index `first`.
        """
        self._first_node_rows = {}
        node_rows: list[int] = []
        for branch, newest_token_row in rows.items():
            num_nodes = len(branch.path.draft_tokens)
            if num_nodes:
                self._first_node_rows[branch] = first + len(node_rows)
                node_rows.extend(range(newest_token_row + 1, newest_token_row + 1 + num_nodes))
        return node_rows

    def verify(self, batch_slots: np.ndarray, states: Tensor, logits: Tensor | None, take: Take) -> None:
        """Verify all drafts together, one tree level at a time.

        Each of `batch_slots` has already sampled one token from its row of `states`. `take` is a callback that samples
        the next token for the given batch slots, from one row of logits each.
        """
        self._hidden_states = states
        self._hidden_state_rows[:] = _NO_ROW
        self._hidden_state_rows[batch_slots] = np.arange(len(batch_slots))

        next_rows = self._advance(list(self._first_node_rows))
        while next_rows:
            assert logits is not None
            walking_batch_slots = np.array([branch.path.batch_slot for branch in next_rows])
            rows = list(next_rows.values())
            self._hidden_state_rows[walking_batch_slots] = rows
            take(walking_batch_slots, take_rows(logits, rows))
            next_rows = self._advance(list(next_rows))

        self._drafts = {}
        self._first_node_rows = {}
        if self._slot_moves:
            self._cache.move(self._slot_moves, of_states=False)
            self._slot_moves.clear()
        if self._state_moves:
            self._cache.move(self._state_moves, of_states=True)
            self._state_moves.clear()

    def end_step(self, step: Step) -> None:
        """Report the step's duration and its number of new tokens to the pacer, and flush the trace."""
        end_time = time.perf_counter()
        model_seconds = end_time - self._drafting_end_time
        num_rows = len(step.slots)
        includes_prefill = num_rows > self._num_decoding_rows
        if includes_prefill:
            self.pacer.note_prefill(num_rows, model_seconds)
        elif self._batch_size:
            self.pacer.note_step(self._batch_size, num_rows, model_seconds)
            if self._is_drafting:
                self.pacer.note_gain(
                    batch=self._batch_size,
                    tokens=self._num_new_tokens,
                    seconds=end_time - self._start_time,
                    drafter_seconds=self._drafting_end_time - self._start_time,
                )
        if self._trace:
            self._trace.flush()

    def _num_certain_rows(self) -> int:
        """Return how many generated tokens wait for this step: the newest of each sequence, and any forced ones."""
        scheduler = self._branches.scheduler
        return int(scheduler.batch_slots.needs_decode.sum()) + scheduler.num_appended_tokens

    def _empty_drafts(self) -> dict[Branch, Draft]:
        """Return an empty draft for each decoding generation that has spare KV cache slots for draft tokens."""
        scheduler = self._branches.scheduler
        decoding = scheduler.batch_slots.sequences[scheduler.batch_slots.needs_decode]
        drafts = {}
        for sequence in decoding:
            branch = sequence.task
            if branch.path.companion:  # A generation with classifier-free guidance gets no draft.
                continue
            room = scheduler.room_for_draft(sequence, num_speculating=len(decoding))
            if not room:
                continue
            # Flush the buffered tokens into the generation, so that the drafter sees all of them.
            self._branches.batch.sync(sequence.batch_slot)
            draft = self.pacer.new_draft(self._batch_size, room)
            row = self._hidden_state_rows[sequence.batch_slot]
            if row != _NO_ROW and self._hidden_states is not None:
                draft.hidden_state = self._hidden_states[row]
            drafts[branch] = draft
        return drafts

    def _advance(self, branches: list[Branch]) -> dict[Branch, int]:
        """Take each walk one level down. Return, for those that go on, the row of logits to draw from next."""
        next_rows = {}
        for branch in branches:
            node = self._follow_newest_token(branch)
            if node is not None:
                next_rows[branch] = self._first_node_rows[branch] + node
        return next_rows

    def _follow_newest_token(self, branch: Branch) -> int | None:
        """Accept and return the node that holds the token just drawn. Return None if the walk ends here."""
        draft = self._drafts[branch]
        batch = self._branches.batch
        batch_slot = branch.path.batch_slot
        token = int(batch.newest[batch_slot])
        parent = draft.accepted[-1] if draft.accepted else ROOT

        node = draft.child(parent, token)
        if node is None:
            self._end_walk(branch, kept_nodes=draft.accepted, correction=token)
            return None
        draft.accepted.append(node)
        if not batch.is_writing[batch_slot]:
            # A generation's last token is never fed back, so it stays out of the KV cache.
            self._end_walk(branch, kept_nodes=draft.accepted[:-1], correction=None)
            return None
        self._num_new_tokens += 1
        return node

    def _end_walk(self, branch: Branch, kept_nodes: list[int], correction: int | None) -> None:
        """Keep only `kept_nodes` in the KV cache, and record how many of the draft's tokens were accepted."""
        draft = self._drafts[branch]
        slot_moves, state_moves = self._branches.scheduler.accept(branch.path, kept_nodes)
        self._slot_moves += slot_moves
        self._state_moves += state_moves
        branch.task.drafted_tokens += len(draft.nodes)
        branch.task.accepted_tokens += len(draft.accepted)
        self.pacer.note_verdict(draft, draft.accepted)
        if self._trace:
            self._trace.add(branch, draft, correction)
