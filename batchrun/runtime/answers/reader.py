"""Turns a step's rows into decisions and tokens: launches the work, and later records its results."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchrun.errors import ErrorCode, RowError
from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.tasks import Branch, Path
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.kinds.readout import CandidateLetters, Letters, OptionTexts, Readout
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts import marks
from batchrun.runtime.sampling.sampler import Sampler
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.speculation.speculator import Speculator
from batchrun.runtime.transfers import take_rows


@dataclass
class _Routes:
    """What each of a step's rows is read for, but for those that only decode."""

    deciding: dict[Any, tuple[list[Path], list[int]]] = field(default_factory=lambda: defaultdict(lambda: ([], [])))
    writing: dict[Branch, int] = field(default_factory=dict)
    guided: list[Branch] = field(default_factory=list)


@dataclass
class Pending:
    """What a step will tell the host."""

    at_exit: bool
    decisions: list[Readout]
    draws: Sampler | None = None
    is_ahead: np.ndarray = field(init=False)  # For each draw: its path was extended with it, unseen.
    states: Tensor = field(init=False)  # The rows that were drawn from, and then those of drafts' nodes.
    logits: Tensor | None = None  # Of those rows, if there are drafts.
    first_nodes: dict[Branch, int] = field(default_factory=dict)


class Reader:
    def __init__(
        self,
        config: ModelConfig,
        network: Network,
        branches: Branches,
        speculator: Speculator | None,
        check_health: Callable[[], None],
    ) -> None:
        self._config, self._network, self._branches = config, network, branches
        self._speculator, self._check_health = speculator, check_health
        num_lanes = len(branches.scheduler.lanes.sequences)
        self._is_direct = np.zeros(num_lanes, bool)  # A generation that draws from its own row of the first stage.
        self._escalate_below = np.zeros(num_lanes)

    def read(self, step: Step, ready: list[Path], rows: Tensor, runs_ahead: bool) -> Pending:
        """Only launches work. With `runs_ahead`, generations are extended with tokens that only the device knows."""
        batch, lanes = self._branches.batch, self._branches.scheduler.lanes
        at_exit = step.stage == 0 and self._config.exit_depth is not None
        is_direct = self._is_direct[step.lanes] & batch.is_writing[step.lanes]
        places = {ready[row]: row for row in np.flatnonzero(~is_direct).tolist()}
        end = len(step.lanes)
        for path in ready[end:]:
            places[path], end = end, end + path.num_read + len(path.guesses)
        routes = self._route(places, rows, at_exit)

        decisions = [kind(self._network, paths, take_rows(rows, at)) for kind, (paths, at) in routes.deciding.items()]
        pending = Pending(at_exit, decisions)
        if is_direct.any() or routes.writing or routes.guided:
            drawing = self._draw(pending, step.lanes[is_direct], np.flatnonzero(is_direct), routes, rows)
            batch.num_passes[drawing] += 1
            may_escalate = at_exit & (self._escalate_below[drawing] > 0)
            pending.is_ahead = runs_ahead & (lanes.room[drawing] > 0) & ~may_escalate
            if len(ahead := np.flatnonzero(pending.is_ahead)):
                lanes.extend(drawing[ahead], ahead | marks.DRAWN | self._branches.adapter_mark)
        return pending

    def record(self, pending: Pending) -> None:
        for readout in pending.decisions:
            for path, reading in readout.wait():
                if not reading.is_finite:
                    self._branches.end(path.task, self._not_finite(path.task))
                elif pending.at_exit and max(reading.probabilities) < _least_confidence(path.task):
                    self._branches.scheduler.deepen(path)
                else:
                    path.task.reading = reading
                    self._branches.end(path.task)
        if draws := pending.draws:
            is_taken = self._take(draws)
            if self._speculator:
                self._speculator.verify(draws.lanes, pending.states, pending.first_nodes, self._taker(pending))
            self._branches.go_on(draws.lanes[is_taken], pending.is_ahead[is_taken])

    def _route(self, places: dict[Path, int], rows: Tensor, at_exit: bool) -> _Routes:
        depth = self._config.exit_depth if at_exit and self._config.exit_depth else self._config.num_layers
        routes, batch = _Routes(), self._branches.batch
        for path, start in places.items():
            if path.is_finished:
                continue
            branch, query = path.task, path.task.task.query
            branch.task.executed_layers = max(branch.task.executed_layers, depth)
            if branch.generation and not batch.is_writing[lane := branch.path.lane]:
                batch.enter(lane, branch.generation)
                goes_deeper = self._config.exit_depth and query.settings.effort == "high"
                self._is_direct[lane] = not (goes_deeper or branch.path.companion)
                self._escalate_below[lane] = _least_confidence(branch)
            if at_exit and query.settings.effort == "high":
                self._branches.scheduler.deepen(path)
            elif branch.path.companion:
                branch.rows[path] = rows[start]
                routes.guided += [branch] * (len(branch.rows) == 2)
            elif branch.generation:
                routes.writing[branch] = start
            else:
                letters = CandidateLetters if at_exit and query.primitive else Letters
                paths, at = routes.deciding[OptionTexts if branch.prompt.scored_ids else letters]
                paths.append(path)
                at += range(start, start + path.num_read)
        return routes

    def _draw(self, pending: Pending, lanes: np.ndarray, at: np.ndarray, routes: _Routes, rows: Tensor) -> np.ndarray:
        """One product gives all logits: of the generations, then of second streams, then of drafts' nodes."""
        writing, guided = routes.writing, routes.guided
        lanes = np.append(lanes, np.array([each.path.lane for each in (*writing, *guided)], np.int64))
        parts = [take_rows(rows, np.append(at, np.array([*writing.values()], np.int64)))]
        parts += [each.rows.pop(each.path.with_companion[stream])[None] for stream in (0, 1) for each in guided]
        count, nodes = len(lanes) + len(guided), list[int]()
        for branch, row in writing.items():
            if branch.path.guesses:
                pending.first_nodes[branch] = count + len(nodes)
                nodes += range(row + 1, row + 1 + len(branch.path.guesses))
        pending.states = torch.cat([*parts, take_rows(rows, nodes)] if nodes else parts)
        logits = self._network.logits(pending.states)
        pending.logits = logits if nodes else None
        pending.draws = Sampler(
            self._branches.batch, lanes, logits[:count], self._network.head_kernels, pending.at_exit
        )
        return lanes

    def _taker(self, pending: Pending) -> Callable[[list[int], list[int]], object]:
        """Has the generations in some lanes draw and take a token each, from some rows of the step's logits."""

        def take(lanes: list[int], rows: list[int]) -> None:
            assert pending.logits is not None
            logits = take_rows(pending.logits, rows)
            self._take(Sampler(self._branches.batch, np.array(lanes), logits, self._network.head_kernels))

        return take

    def _take(self, draws: Sampler) -> np.ndarray:
        """Gives the generations their tokens or errors. Returns which got one: the others go through more layers."""
        batch, scheduler, lanes, drawn = self._branches.batch, self._branches.scheduler, draws.lanes, draws.wait()
        is_unsure = np.zeros(len(lanes), bool)
        if drawn.confidence is not None:
            is_unsure = drawn.is_finite & (drawn.confidence < self._escalate_below[lanes])
        for path in scheduler.lanes.sequences[lanes[is_unsure]]:
            scheduler.deepen(path)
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


def _least_confidence(branch: Branch) -> float:
    """Below which a reading at the early exit is not taken."""
    settings = branch.task.query.settings
    return settings.escalate_below if settings.effort == "auto" else 0.0
