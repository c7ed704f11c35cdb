"""Answers queries a step at a time: schedule, run, read, record."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from batchrun.errors import ErrorCode, JobError, RowError, one_line
from batchrun.requests import Outcome, Query
from batchrun.runtime import marks
from batchrun.runtime.branches import Branches
from batchrun.runtime.drawing import Draw, Draws
from batchrun.runtime.generation import Generation
from batchrun.runtime.graphs import Capture, Graphs, may_use_graphs
from batchrun.runtime.kernels.filters import filtered_weights
from batchrun.runtime.models.config import ModelConfig
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.pruning import Pruner
from batchrun.runtime.readout import CandidateLetters, Letters, OptionTexts, Readout
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.scheduler import Scheduler
from batchrun.runtime.speculation.speculator import Speculator
from batchrun.runtime.tasks import Branch, Path
from batchrun.runtime.transfers import take_rows


@dataclass
class _Readouts:
    """What a step will tell the host."""

    at_exit: bool
    decisions: list[Readout] = field(default_factory=list)
    writing: list[Branch] = field(default_factory=list)
    draws: Draws | None = None
    # For drafts: the generations' rows, their logits, and each one's row to draw from and first node's row.
    states: Tensor | None = None
    logits: Tensor | None = None
    places: dict[Branch, tuple[int, int]] = field(default_factory=dict)


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a class for it on a GPU, and only a message on a CPU."""
    said = str(error).lower()
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in said or "out of memory" in said
    )


class Engine:
    """With `runs_ahead`, a step is launched before the previous one is recorded, so that a GPU never waits.

    A generation is then extended with a token that only the device knows. If that proves to be its last, one row of
    the next step is wasted. Logits are read only once the previous step is recorded, so sampling sees every token.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: ModelConfig,
        renderer: Renderer,
        network: Network,
        scheduler: Scheduler[Branch],
        notify: Callable[[str], None],
        speculator: Speculator | None = None,
        pruner: Pruner | None = None,
    ) -> None:
        self.renderer = renderer
        self.network = network
        self.speculator = speculator
        self.execution = recipe.options.execution
        self.kernels = network.name  # For the identity.
        self.runs_ahead = network.can_run_ahead and any(device.type != "cpu" for device in network.devices)
        self.graphs: Graphs | None = None
        self._config = config
        self._notify = notify
        self._weigh = network.head_kernels.sampling_weights if isinstance(network, Decoder) else filtered_weights
        spare = may_use_graphs(network)  # A slot and a state, for their padding.
        self.cache = network.new_cache(scheduler.allocator.capacity + spare, scheduler.states.capacity + spare)
        self.branches = Branches(recipe, renderer, network, scheduler, self.cache, pruner)
        self._unrecorded: _Readouts | None = None
        if speculator:
            speculator.drafter.start(scheduler.allocator.capacity, self.cache)

    @property
    def scheduler(self) -> Scheduler[Branch]:
        return self.branches.scheduler

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self.branches.finished

    @property
    def wants_more(self) -> bool:
        """True early enough that new work joins the tree before the prefixes that it could share are freed."""
        return self.scheduler.num_waiting_tokens < 2 * self.scheduler.step_tokens

    @torch.inference_mode()
    def use_graphs(self, capture: Capture) -> None:
        """Before any query. Gives a notice instead if they cannot be captured, or give other results."""
        assert isinstance(self.network, Decoder)
        spare = self.scheduler.allocator.capacity, self.scheduler.states.capacity
        try:
            graphs = Graphs(self.network, self.cache, spare, self.scheduler.max_batch, capture)
            graphs.check()
        except (RuntimeError, ValueError) as error:
            self._notify(f"not using CUDA graphs, so decoding is slower: {one_line(error)}")
            return
        self.graphs, self.kernels = graphs, f"{self.kernels} graphs"

    def submit(self, ticket: int, key: tuple[str, str | None], query: Query) -> None:
        """Queues a query. Some later `step` returns its outcome under `ticket`. `key` seeds its random stream."""
        self.branches.submit(ticket, key, query)

    def drop_all(self) -> None:
        self.branches.scheduler, self._unrecorded = self.scheduler.emptied(), None
        self.branches.unfinished, self.branches.finished = {}, []

    def written_so_far(self, ticket: int) -> Generation | None:
        task = self.branches.unfinished.get(ticket)
        return task.branches[0].generation if task else None

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Outcome]]:
        """Runs one forward pass, and returns the queries that have ended."""
        if not self.scheduler.is_idle:
            try:
                self._advance()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.scheduler.step_tokens == 1:
                    raise
                self._start_over_smaller()
        finished, self.branches.finished = self.branches.finished, []
        return finished

    @torch.inference_mode()
    def check_health(self, is_strict: bool = True) -> None:
        """Stops the job if even trivial prompts give logits that are not finite: then no request is to blame.

        Unless it is strict, one finite logit will do, since requests may have the others sanitised.
        """
        for divisor in (2, 3):
            scheduler: Scheduler[None] = Scheduler(2, 2, 1, False, min(self.scheduler.states.capacity, 1))
            scheduler.add(None, [self._config.vocab_size // divisor | self.branches.adapter_mark] * 2, 1)
            cache = self.network.new_cache(2, 1)
            step, (sequence,) = scheduler.schedule()
            rows = self.network.forward(step, cache)
            if self._config.exit_depth:
                scheduler.deepen(sequence)
                rows = self.network.forward(scheduler.schedule()[0], cache)
            is_finite = self.network.logits(rows).isfinite()
            if is_finite.all() if is_strict else is_finite.any():
                return
        raise JobError(
            "the model's logits are not finite even for a trivial prompt, so its weights or this device are at "
            "fault; finished rows are stored"
        )

    def _advance(self) -> None:
        earlier, self._unrecorded, speculator = self._unrecorded, None, self.speculator
        is_drafting = speculator is not None and speculator.begin_step(len(self.scheduler.decoding))
        if speculator and is_drafting:
            if earlier:  # A drafter needs the newest tokens.
                self._record(earlier)
            earlier = None
            speculator.propose(self.scheduler.decoding, self.branches.adapter_mark)
        decoded_rows = sum(1 + len(path.guesses) for path in self.scheduler.decoding) if speculator else 0
        step, ready = self.scheduler.schedule()
        if step.slots:
            step.drawn = earlier.draws.tokens if earlier and earlier.draws else None
            rows = (self.graphs or self.network).forward(step, self.cache)
        if earlier:
            self._record(earlier)
        if ready:
            at_exit = step.stage == 0 and self._config.exit_depth is not None
            readouts = self._read(ready, rows, at_exit, runs_ahead := self.runs_ahead and not is_drafting)
            if runs_ahead:
                self._unrecorded = readouts
            else:
                self._record(readouts)
        if speculator:
            speculator.end_step(step, decoded_rows)

    def _start_over_smaller(self) -> None:
        """Nothing of a failed step is trusted. Random streams start again too, so answers stay the same."""
        self.branches.scheduler, self._unrecorded = self.scheduler.emptied(shrink=2), None
        self._notify(f"out of memory: going on with steps of {self.scheduler.step_tokens} tokens")
        for task in list(self.branches.unfinished.values()):
            self.submit(task.ticket, task.key, task.query)

    def _read(self, ready: list[Path], rows: Tensor, at_exit: bool, runs_ahead: bool) -> _Readouts:
        depth = self._config.exit_depth if at_exit and self._config.exit_depth else self._config.num_layers
        deciding: dict[Any, tuple[list[Path], list[int]]] = defaultdict(lambda: ([], []))
        writing: dict[Branch, int] = {}
        guided, end = [], 0
        for path in ready:
            branch, query, start = path.task, path.task.task.query, end
            end += path.num_read + len(path.guesses)
            if path.is_finished:
                continue
            branch.task.executed_layers = max(branch.task.executed_layers, depth)
            if at_exit and query.settings.effort == "high":
                self.scheduler.deepen(path)
            elif len(branch.paths) > 1:
                branch.rows[path] = rows[start]
                guided += [branch] * (len(branch.rows) == 2)
            elif branch.generation:
                writing[branch] = start
            else:
                letters = CandidateLetters if at_exit and query.primitive else Letters
                paths, places = deciding[OptionTexts if branch.prompt.scored_ids else letters]
                paths.append(path)
                places += range(start, end)
        readouts = _Readouts(at_exit, writing=[*writing, *guided])
        if readouts.writing:
            self._draw(readouts, writing, guided, rows)
        for place, branch in enumerate(readouts.writing):
            branch.task.forward_passes += 1
            may_escalate = at_exit and branch.task.query.settings.effort == "auto"
            branch.is_ahead = runs_ahead and branch.room > 0 and not may_escalate
            if branch.is_ahead:
                self.branches.extend(branch, place | marks.DRAWN)
        for kind, (paths, places) in deciding.items():
            readouts.decisions.append(kind(self.network, paths, take_rows(rows, places)))
        return readouts

    def _draw(self, readouts: _Readouts, writing: dict[Branch, int], guided: list[Branch], rows: Tensor) -> None:
        """One product gives all logits: of the generations, then of second streams, then of drafts' nodes."""
        parts = [take_rows(rows, [*writing.values()])]
        parts += [branch.rows.pop(branch.paths[stream])[None] for stream in (0, 1) for branch in guided]
        count, nodes = len(writing) + 2 * len(guided), list[int]()
        for place, (branch, row) in enumerate(writing.items()) if self.speculator else ():
            readouts.places[branch] = place, count + len(nodes)
            nodes += range(row + 1, row + 1 + len(branch.paths[0].guesses))
        readouts.states = torch.cat([*parts, take_rows(rows, nodes)] if nodes else parts)
        logits = self.network.logits(readouts.states)
        readouts.logits = logits if nodes else None
        readouts.draws = Draws(_generations(readouts.writing), logits[:count], self._weigh, readouts.at_exit)

    def _record(self, readouts: _Readouts) -> None:
        for readout in readouts.decisions:
            for path, reading in readout.wait():
                if not reading.is_finite:
                    self.branches.end(path.task, self._not_finite(path.task))
                elif not (readouts.at_exit and self._escalates(path.task, max(reading.probabilities))):
                    path.task.reading = reading
                    self.branches.end(path.task)
        writing, draws, places = readouts.writing, readouts.draws, readouts.places
        outcomes: list[tuple[Branch, int, RowError | None]] = []
        while draws:  # Once, and again for each level of the drafts that some generation reaches.
            going_on = []
            for branch, draw in zip(writing, draws.wait(), strict=True):
                if draw.is_finite and draw.confidence is not None and self._escalates(branch, draw.confidence):
                    continue
                error = self._take(branch, draw)
                goes_on = not error and branch.is_writing
                node = self.speculator.follow(branch, draw.token, goes_on) if self.speculator and branch.draft else None
                if node is None:
                    outcomes.append((branch, draw.token, error))
                else:
                    places[branch] = places[branch][1] + node, places[branch][1]
                    going_on.append(branch)
            writing, draws = going_on, None
            if writing and readouts.logits is not None:
                logits = take_rows(readouts.logits, [places[each][0] for each in writing])
                draws = Draws(_generations(writing), logits, self._weigh)
        if self.speculator and readouts.states is not None:
            self.speculator.settle(self.cache)
            for branch, (place, _) in places.items():
                branch.state = readouts.states[place]
        for branch, token, error in outcomes:
            if error or not branch.is_writing:
                self.branches.end(branch, error)
            else:
                self.branches.go_on(branch, token)

    def _take(self, branch: Branch, draw: Draw) -> RowError | None:
        generation = branch.generation
        assert generation is not None
        if not draw.is_finite:
            return self._not_finite(branch)
        try:
            generation.append(draw.token)
        except RowError as error:
            return error
        generation.num_sanitized += draw.num_sanitized or 0
        if draw.logprobs:
            generation.logprobs.append(draw.logprobs)
        return None

    def _not_finite(self, branch: Branch) -> RowError:
        self.check_health()
        problem = "the model's logits are not finite; check its weights, or try --precision fp32"
        return RowError(ErrorCode.NON_FINITE_LOGITS, branch.task.query.input_field, problem)

    def _escalates(self, branch: Branch, confidence: float) -> bool:
        settings = branch.task.query.settings
        if is_unsure := settings.effort == "auto" and confidence < settings.escalate_below:
            self.scheduler.deepen(branch.paths[0])
        return is_unsure


def _generations(branches: list[Branch]) -> list[Generation]:
    return [branch.generation for branch in branches if branch.generation]
