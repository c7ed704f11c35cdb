"""Turns a step's rows into decisions and tokens: launches the work, and later records its results."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Head
from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.early_exit import EarlyExit
from batchrun.runtime.answers.heads import Heads
from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.answers.tasks import Branch, Path
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.kinds import KINDS
from batchrun.runtime.kinds.kind import Readout
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts import marks
from batchrun.runtime.sampling.sampler import Sampler
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import take_rows


@dataclass
class _Routes:
    """What each of a step's rows is read for, but for those that only decode."""

    deciding: dict[Any, tuple[list[Path], list[int]]] = field(default_factory=lambda: defaultdict(lambda: ([], [])))
    writing: dict[Branch, int] = field(default_factory=dict)
    guided: list[Branch] = field(default_factory=list)


@dataclass
class _Pending:
    """What a step will tell the host."""

    at_exit: bool
    decisions: list[tuple[list[Path], Readout]]
    sampler: Sampler | None = None
    is_ahead: np.ndarray = field(init=False)  # For each draw: its path was extended with it, unseen.
    states: Tensor = field(init=False)  # The rows that were drawn from, and then those that speculation verifies.
    logits: Tensor | None = None  # Of those rows, if it verifies any.


class Reader:
    def __init__(
        self,
        config: ModelConfig,
        network: Network,
        branches: Branches,
        heads: Heads,
        speculation: Speculation,
        check_health: Callable[[], None],
    ) -> None:
        self._network, self._branches, self._exit = network, branches, EarlyExit(config, branches)
        self._heads, self._speculation, self._check_health = heads, speculation, check_health
        # By lane: a generation that draws from its own row of the first stage.
        self._is_direct = np.zeros(len(branches.scheduler.lanes.sequences), bool)
        self._pending: _Pending | None = None

    @property
    def unrecorded_tokens(self) -> Tensor | None:
        """On the device."""
        return self._pending.sampler.tokens if self._pending and self._pending.sampler else None

    def forget(self) -> None:
        self._pending = None

    def read(self, step: Step, ready: list[Path], rows: Tensor, runs_ahead: bool) -> None:
        """With `runs_ahead` it only launches work, and extends generations with tokens that only the device knows."""
        batch, lanes, at_exit = self._branches.batch, self._branches.scheduler.lanes, self._exit.is_at(step)
        is_direct = self._is_direct[step.lanes] & batch.is_writing[step.lanes]
        places = {ready[row]: row for row in np.flatnonzero(~is_direct).tolist()}
        end = len(step.lanes)
        for path in ready[end:]:
            places[path], end = end, end + path.num_read + len(path.guesses)
        routes = self._route(places, rows, at_exit)

        pending = self._pending = _Pending(at_exit, [])
        for way, (paths, at) in routes.deciding.items():
            if isinstance(way, Head):
                readout = self._heads.read(way, paths)
            else:
                readout = way.read(self._network, [path.task.prompt for path in paths], take_rows(rows, at), at_exit)
            pending.decisions.append((paths, readout))
        if is_direct.any() or routes.writing or routes.guided:
            drawing = self._draw(pending, step.lanes[is_direct], np.flatnonzero(is_direct), routes, rows)
            batch.num_passes[drawing] += 1
            may_escalate = at_exit & self._exit.may_escalate(drawing)
            pending.is_ahead = runs_ahead & (lanes.room[drawing] > 0) & ~may_escalate
            if len(ahead := np.flatnonzero(pending.is_ahead)):
                lanes.extend(drawing[ahead], ahead | marks.DRAWN | self._branches.adapter_mark)
        if not runs_ahead:
            self.record()

    def record(self) -> None:
        """Waits for what was last read, unless that is recorded already."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        for paths, wait in pending.decisions:
            for path, reading in zip(paths, wait(), strict=True):
                if not reading.is_finite:
                    self._branches.end(path.task, self._not_finite(path.task))
                elif not (pending.at_exit and self._exit.escalates(path, reading)):
                    path.task.reading = reading
                    self._branches.end(path.task)
        if sampler := pending.sampler:
            is_taken = self._take(sampler)
            self._speculation.verify(sampler.lanes, pending.states, pending.logits, self._take_from)
            self._branches.go_on(sampler.lanes[is_taken], pending.is_ahead[is_taken])

    def _route(self, places: dict[Path, int], rows: Tensor, at_exit: bool) -> _Routes:
        routes, batch, depth = _Routes(), self._branches.batch, self._exit.depth(at_exit)
        for path, start in places.items():
            if path.is_finished:
                continue
            branch = path.task
            branch.task.executed_layers = max(branch.task.executed_layers, depth)
            if branch.generation and not batch.is_writing[lane := branch.path.lane]:
                batch.enter(lane, branch.generation)
                self._is_direct[lane] = self._exit.enter(branch) and not branch.path.companion
            if at_exit and self._exit.escalates(path):
                continue
            if branch.path.companion:
                branch.rows[path] = rows[start]
                routes.guided += [branch] * (len(branch.rows) == 2)
            elif branch.generation:
                routes.writing[branch] = start
            else:
                paths, at = routes.deciding[branch.prompt.head or KINDS[branch.task.query.kind]]
                paths.append(path)
                at += range(start, start + path.num_read)
        return routes

    def _draw(self, pending: _Pending, lanes: np.ndarray, at: np.ndarray, routes: _Routes, rows: Tensor) -> np.ndarray:
        """One product gives all logits: of the generations, then of second streams, then of those to verify."""
        writing, guided = routes.writing, routes.guided
        lanes = np.append(lanes, np.array([each.path.lane for each in (*writing, *guided)], np.int64))
        parts = [take_rows(rows, np.append(at, np.array([*writing.values()], np.int64)))]
        parts += [each.rows.pop(each.path.with_companion[stream])[None] for stream in (0, 1) for each in guided]
        others = self._speculation.rows_to_verify(writing, count := len(lanes) + len(guided))
        pending.states = torch.cat([*parts, take_rows(rows, others)] if others else parts)
        logits = self._network.logits(pending.states)
        pending.logits = logits if others else None
        pending.sampler = Sampler(
            self._branches.batch, lanes, logits[:count], self._network.head_kernels, pending.at_exit
        )
        return lanes

    def _take_from(self, lanes: np.ndarray, logits: Tensor) -> None:
        self._take(Sampler(self._branches.batch, lanes, logits, self._network.head_kernels))

    def _take(self, sampler: Sampler) -> np.ndarray:
        """Gives the generations their tokens or errors. Returns which got one: the others go through more layers."""
        batch, scheduler, lanes, drawn = self._branches.batch, self._branches.scheduler, sampler.lanes, sampler.wait()
        is_unsure = self._exit.escalate_unsure(lanes, drawn)
        for path in scheduler.lanes.sequences[lanes[~drawn.is_finite]]:
            batch.fail(path.lane, self._not_finite(path.task))
        is_good = drawn.is_finite & ~is_unsure
        batch.append(lanes[is_good], drawn.tokens[is_good])
        for row, count in drawn.num_sanitized.items():
            batch.generations[lanes[row]].num_sanitized += count if is_good[row] else 0
        for row, logprobs in drawn.logprobs.items():
            batch.generations[lanes[row]].logprobs += logprobs if is_good[row] else []
        return ~is_unsure

    def _not_finite(self, branch: Branch) -> RowError:
        self._check_health()
        problem = "the model's logits are not finite; check its weights, or try --precision fp32"
        return RowError(ErrorCode.NON_FINITE_LOGITS, branch.task.query.input_field, problem)
