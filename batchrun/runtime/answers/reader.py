"""Turns a step's output rows into decisions and tokens: `read` launches the work, and `record` takes its results.

A row is the hidden state of one token whose logits are needed. A path is a sequence in the scheduler, and `path.task`
is its Branch: one prompt or sample of a query. A decision computes one reading from its path's rows, such as the
probabilities of its options. A generation samples its next token. A prompt with tokens to score has a row for each of
them, and those may arrive over several steps, so that no step outgrows its budget.

Classifier-free guidance runs two paths, or "streams", for one generation. The unguided one is the other's companion.
To escalate a path is to run it through the layers after the model's early exit (see `early_exit.py`).

Most rows belong to "plain" generations, which sample directly from their single row, without draft tokens or guidance.
These are handled as arrays, with no per-row Python code.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Probe
from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.early_exit import EarlyExit
from batchrun.runtime.answers.probes import LinearProbes
from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.answers.tasks import Branch, Path
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.kinds import implementation_of
from batchrun.runtime.kinds.kind import Reading, Readout, TokenScore
from batchrun.runtime.kinds.token_scores import score_tokens
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts import marks
from batchrun.runtime.sampling.sampler import Sampler
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import take_rows


@dataclass(slots=True)
class _Decisions:
    """Paths that are read in the same way, and all their rows."""

    paths: list[Path] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)


@dataclass
class _Routes:
    """A step's rows, grouped by how they are to be used. The rows of plain generations are not included."""

    # Keyed by the object that reads the rows: a linear probe, or else the implementation of the request's kind.
    decisions: dict[Any, _Decisions] = field(default_factory=lambda: defaultdict(_Decisions))
    scored: _Decisions = field(default_factory=_Decisions)  # The paths whose prompts have tokens to score.
    # Maps each generation that is neither plain nor guided to its row, such as one that has just finished its prompt.
    generating: dict[Branch, int] = field(default_factory=dict)
    guided: list[Branch] = field(default_factory=list)  # Generations whose two streams both have their rows.


@dataclass
class _Pending:
    """Work that has been launched on the device, and whose results the host has not collected yet."""

    at_exit: bool  # Whether the rows come from the model's early exit.
    decisions: list[tuple[list[Path], Readout]] = field(default_factory=list)
    # Each path with tokens to score, and the indices of those that were read. One function waits for all their scores.
    scored: list[tuple[Path, range]] = field(default_factory=list)
    wait_for_scores: Callable[[], list[TokenScore]] = list
    sampler: Sampler | None = None
    # For each sampled token, whether its path was extended before the host knew the token's value.
    is_ahead: np.ndarray = field(init=False)
    states: Tensor = field(init=False)  # The rows that were sampled from, followed by the rows of draft tokens.
    logits: Tensor | None = None  # The logits of `states`. They are kept only if there are draft tokens to verify.


class Reader:
    """Reads one step at a time. Each `read` must be recorded before the next."""

    def __init__(
        self,
        config: ModelConfig,
        network: Network,
        branches: Branches,
        *,
        probes: LinearProbes,
        speculation: Speculation,
        check_health: Callable[[], None],
    ) -> None:
        self._network = network
        self._branches = branches
        self._exit = EarlyExit(config, branches)
        self._probes = probes
        self._speculation = speculation
        self._check_health = check_health
        # For each batch slot, whether its generation is unguided and samples from the first stage: the layers up to the
        # early exit, or all layers if the model has none.
        self._is_plain = np.zeros(len(branches.scheduler.batch_slots.sequences), bool)
        self._pending: _Pending | None = None

    @property
    def unrecorded_tokens(self) -> Tensor | None:
        """The tokens that were sampled on the device but not yet recorded on the host, or None if there are none."""
        if self._pending and self._pending.sampler:
            return self._pending.sampler.tokens
        return None

    def forget(self) -> None:
        """Discard the results of a `read` that has not been recorded."""
        self._pending = None

    def read(self, step: Step, ready: list[Path], rows: Tensor, runs_ahead: bool) -> None:
        """Compute decisions and sample tokens from `rows`, the step's output for the paths in `ready`.

        With `runs_ahead`, this does not wait for the device. Generations are extended with placeholder tokens, and the
        caller must call `record` later.
        """
        batch = self._branches.batch
        at_exit = self._exit.ends_at_exit(step)
        is_plain = self._is_plain[step.batch_slots] & batch.is_writing[step.batch_slots]
        routes = self._route(_first_rows(ready, is_plain), rows, at_exit)
        partly_read = step.partly_read
        if partly_read and not (at_exit and self._exit.needs_more_layers(partly_read.task)):
            routes.scored.paths.append(partly_read)
            routes.scored.rows += range(len(rows) - len(partly_read.read_now), len(rows))

        pending = _Pending(at_exit)
        self._pending = pending
        for method, decisions in routes.decisions.items():
            if isinstance(method, Probe):
                readout = self._probes.read(method, decisions.paths)
            else:
                prompts = [path.task.prompt for path in decisions.paths]
                readout = method.read(self._network, prompts, take_rows(rows, decisions.rows), at_exit)
            pending.decisions.append((decisions.paths, readout))
        if routes.scored.paths:
            self._launch_scoring(pending, routes.scored, rows)

        if is_plain.any() or routes.generating or routes.guided:
            plain_batch_slots = step.batch_slots[is_plain]
            plain_rows = np.flatnonzero(is_plain)
            batch_slots = self._launch_sampling(pending, plain_batch_slots, plain_rows, routes, rows)
            batch.num_passes[batch_slots] += 1
            self._extend_ahead(pending, batch_slots, runs_ahead)
        if not runs_ahead:
            self.record()

    def record(self) -> None:
        """Wait for the results of the last `read` and pass them to the branches. Do nothing if already recorded."""
        pending = self._pending
        if pending is None:
            return
        self._pending = None
        for paths, wait in pending.decisions:
            for path, reading in zip(paths, wait(), strict=True):
                self._take_reading(path, reading, pending.at_exit)
        self._take_scores(pending)

        sampler = pending.sampler
        if sampler:
            is_not_escalated = self._take_tokens(sampler)
            self._speculation.verify(sampler.batch_slots, pending.states, pending.logits, self._sample_and_take)
            self._branches.advance(sampler.batch_slots[is_not_escalated], pending.is_ahead[is_not_escalated])

    def _take_reading(self, path: Path, reading: Reading, at_exit: bool) -> None:
        """End a branch with its reading or with an error, unless it is escalated."""
        branch = path.task
        if not reading.is_finite:
            self._branches.end(branch, self._not_finite_error(branch))
        elif not (at_exit and self._exit.escalate_if_needed(path, reading)):
            branch.reading = reading
            self._branches.end(branch)

    def _launch_scoring(self, pending: _Pending, scored: _Decisions, rows: Tensor) -> None:
        token_ids = []
        for path in scored.paths:
            token_ids += path.task.prompt.scored_ids[path.read_now.start : path.read_now.stop]
            pending.scored.append((path, path.read_now))
        with_ranks = any(path.task.prompt.num_likeliest is not None for path in scored.paths)
        pending.wait_for_scores = score_tokens(self._network, take_rows(rows, scored.rows), token_ids, with_ranks)

    def _take_scores(self, pending: _Pending) -> None:
        """Give each branch its tokens' scores, and end those that now have them all."""
        scores = iter(pending.wait_for_scores())
        for path, indices in pending.scored:
            token_scores = path.task.token_scores
            # After a preemption, the path starts again at its first token, and replaces the scores that it had.
            token_scores[indices.start :] = islice(scores, len(indices))
            if indices.stop == path.num_read:
                self._take_reading(path, Reading.of_scored_tokens(token_scores), pending.at_exit)

    def _route(self, first_rows: dict[Path, int], rows: Tensor, at_exit: bool) -> _Routes:
        """Group the paths by how their rows are used. Paths that need later layers are escalated instead."""
        routes = _Routes()
        depth = self._exit.depth(at_exit)
        for path, first_row in first_rows.items():
            if path.is_finished:  # It ended after this step was launched, so its row is unused.
                continue
            branch = path.task
            branch.task.executed_layers = max(branch.task.executed_layers, depth)
            if branch.generation:
                self._enter_batch(branch)
            if at_exit and self._exit.escalate_if_needed(path):
                continue
            if branch.path.companion:
                branch.rows[path] = rows[first_row]
                has_both_streams = len(branch.rows) == 2
                if has_both_streams:
                    routes.guided.append(branch)
            elif branch.generation:
                routes.generating[branch] = first_row
            elif branch.prompt.scored_ids:
                routes.scored.paths.append(path)
                routes.scored.rows += range(first_row, first_row + len(path.read_now))
            else:
                probe_or_kind = branch.prompt.head or implementation_of(branch.task.query)
                decisions = routes.decisions[probe_or_kind]
                decisions.paths.append(path)
                decisions.rows.append(first_row)
        return routes

    def _enter_batch(self, branch: Branch) -> None:
        """Add a generation to the sampler's batch, unless it is there already."""
        assert branch.generation is not None
        batch = self._branches.batch
        batch_slot = branch.path.batch_slot
        if not batch.is_writing[batch_slot]:
            batch.enter(batch_slot, branch.generation)
            self._exit.note_generation(branch)
            self._is_plain[batch_slot] = self._exit.samples_after_first_stage(branch) and not branch.path.companion

    def _launch_sampling(
        self, pending: _Pending, plain_batch_slots: np.ndarray, plain_rows: np.ndarray, routes: _Routes, rows: Tensor
    ) -> np.ndarray:
        """Launch the sampling of every generation's next token, and return their batch slots.

        All logits come from one matrix product. Its rows are the generations, then the companions, then draft tokens.
        """
        other_batch_slots = [branch.path.batch_slot for branch in (*routes.generating, *routes.guided)]
        batch_slots = np.append(plain_batch_slots, np.array(other_batch_slots, np.int64))
        unguided_rows = np.append(plain_rows, np.array(list(routes.generating.values()), np.int64))
        states = [take_rows(rows, unguided_rows)]
        for stream_index in (0, 1):  # Append the main stream of every guided generation, and then every companion.
            for branch in routes.guided:
                stream = branch.path.with_companion[stream_index]
                states.append(branch.rows.pop(stream)[None])

        num_sampled_rows = len(batch_slots) + len(routes.guided)  # Each guided generation has a second row.
        draft_rows = self._speculation.rows_to_verify(routes.generating, num_sampled_rows)
        if draft_rows:
            states.append(take_rows(rows, draft_rows))
        pending.states = torch.cat(states)
        logits = self._network.logits(pending.states)
        pending.logits = logits if draft_rows else None
        pending.sampler = Sampler(
            self._branches.batch,
            batch_slots,
            logits[:num_sampled_rows],
            self._network.head_kernels,
            with_confidence=pending.at_exit,
        )
        return batch_slots

    def _extend_ahead(self, pending: _Pending, batch_slots: np.ndarray, runs_ahead: bool) -> None:
        """Extend paths with placeholder tokens, so that the next step can start before sampling has finished.

        A placeholder is the token's index in the sampler's output, flagged with `marks.DRAWN`. The next forward pass
        looks up the real token on the device. Paths that are full, or that may yet be escalated, are not extended.
        """
        paths = self._branches.scheduler.batch_slots
        may_escalate = pending.at_exit & self._exit.may_escalate(batch_slots)
        has_room = paths.room[batch_slots] > 0
        pending.is_ahead = runs_ahead & has_room & ~may_escalate
        indices = np.flatnonzero(pending.is_ahead)
        if len(indices):
            placeholder_ids = indices | marks.DRAWN | self._branches.adapter_mark
            paths.extend(batch_slots[indices], placeholder_ids)

    def _sample_and_take(self, batch_slots: np.ndarray, logits: Tensor) -> None:
        self._take_tokens(Sampler(self._branches.batch, batch_slots, logits, self._network.head_kernels))

    def _take_tokens(self, sampler: Sampler) -> np.ndarray:
        """Give each generation its sampled token or an error. Return a mask that is False for those escalated."""
        batch = self._branches.batch
        batch_slots = sampler.batch_slots
        drawn = sampler.wait()
        is_unsure = self._exit.escalate_unsure(batch_slots, drawn)
        failed_batch_slots = batch_slots[~drawn.is_finite]
        for path in self._branches.scheduler.batch_slots.sequences[failed_batch_slots]:
            batch.fail(path.batch_slot, self._not_finite_error(path.task))

        is_accepted = drawn.is_finite & ~is_unsure
        batch.append(batch_slots[is_accepted], drawn.tokens[is_accepted])
        for row, count in drawn.num_sanitized.items():
            if is_accepted[row]:
                batch.generations[batch_slots[row]].num_sanitized += count
        for row, logprobs in drawn.logprobs.items():
            if is_accepted[row]:
                batch.generations[batch_slots[row]].logprobs += logprobs
        return ~is_unsure

    def _not_finite_error(self, branch: Branch) -> RowError:
        """Return the request's error for non-finite logits. If the model itself is broken, raise JobError instead."""
        self._check_health()
        problem = "the model's logits are not finite; check its weights, or try --precision fp32"
        return RowError(ErrorCode.NON_FINITE_LOGITS, branch.task.query.input_field, problem)


def _first_rows(ready: list[Path], is_plain: np.ndarray) -> dict[Path, int]:
    """Return the first output row of each path, except for the plain generations.

    The decoding paths come first in `ready`, with one row each, and `is_plain` has an entry for each of them.
    """
    first_rows = {ready[row]: row for row in np.flatnonzero(~is_plain).tolist()}
    num_decoding = len(is_plain)
    next_row = num_decoding
    for path in ready[num_decoding:]:
        first_rows[path] = next_row
        next_row += len(path.read_now) + len(path.draft_tokens)
    return first_rows
