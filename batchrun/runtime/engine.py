"""Answers queries a step at a time: schedule, run, read, record."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from batchrun.errors import ErrorCode, JobError, RowError, one_line
from batchrun.requests import Outcome, Query
from batchrun.runtime import marks
from batchrun.runtime.answers import Answers
from batchrun.runtime.generation import Generation
from batchrun.runtime.graphs import Capture, Graphs
from batchrun.runtime.models.config import ModelConfig
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.readout import CandidateLetters, Draw, Draws, Letters
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.sampling import Noise
from batchrun.runtime.scheduler import Scheduler
from batchrun.runtime.tasks import Branch, Path, Task
from batchrun.runtime.transfers import take_rows


@dataclass
class _Readouts:
    """What a step will tell the host."""

    at_exit: bool
    decisions: list[Letters | CandidateLetters] = field(default_factory=list)
    draws: Draws | None = None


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
    ) -> None:
        self.renderer = renderer
        self.network = network
        self.scheduler = scheduler
        self.execution = recipe.options.execution
        self.kernels = network.name  # For the identity.
        self.runs_ahead = network.can_run_ahead and any(device.type != "cpu" for device in network.devices)
        self.graphs: Graphs | None = None
        self._config = config
        self._placement = recipe.placement
        self._adapter_mark = marks.ADAPTED if recipe.placement else 0
        self._notify = notify
        # One slot and one state are spare, for the padding of graphs.
        self._cache = network.new_cache(scheduler.allocator.capacity + 1, scheduler.states.capacity + 1)
        self._answers = Answers(network, self._cache, self.execution)
        self._unfinished: dict[int, Task] = {}
        self._finished: list[tuple[int, Outcome]] = []
        self._unrecorded: _Readouts | None = None

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self._finished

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
            graphs = Graphs(self.network, self._cache, spare, self.scheduler.max_batch, capture)
            graphs.check()
        except (RuntimeError, ValueError) as error:
            self._notify(f"not using CUDA graphs, so decoding is slower: {one_line(error)}")
            return
        self.graphs, self.kernels = graphs, f"{self.kernels} graphs"

    def submit(self, ticket: int, key: tuple[str, str | None], query: Query) -> None:
        """Queues a query. Some later `step` returns its outcome under `ticket`. `key` seeds its random stream."""
        try:
            prompt = self.renderer.render(query)
            needed = self.scheduler.slots_needed(len(prompt.token_ids), prompt.max_tokens)
            if needed > self.scheduler.allocator.capacity:
                raise self._too_large_for_cache(query, needed)
        except RowError as error:
            self._finished.append((ticket, error))
            return
        task = self._unfinished[ticket] = Task(ticket, key, query, num_open=1)
        generation = (
            None if query.choices else Generation(self.renderer, query.settings, Noise(query.settings.seed, *key))
        )
        task.branches.append(branch := Branch(task, prompt, generation))
        adapted_from = {None: None, "full": 0, "question": prompt.prefix_length}[self._placement]
        self.scheduler.add(branch, marks.marked_ids(prompt, adapted_from), prompt.max_tokens, origin=prompt)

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
        finished, self._finished = self._finished, []
        return finished

    @torch.inference_mode()
    def check_health(self) -> None:
        """Stops the job if even trivial prompts give no finite logits: then no request is to blame."""
        for divisor in (2, 3):
            scheduler: Scheduler[None] = Scheduler(2, 2, 1, False, min(self.scheduler.states.capacity, 1))
            scheduler.add(None, [self._config.vocab_size // divisor | self._adapter_mark] * 2, 1)
            cache = self.network.new_cache(2, 1)
            step, (sequence,) = scheduler.schedule()
            rows = self.network.forward(step, cache)
            if self._config.exit_depth:
                scheduler.deepen(sequence)
                rows = self.network.forward(scheduler.schedule()[0], cache)
            if self.network.logits(rows).isfinite().all():
                return
        raise JobError(
            "the model's logits are not finite even for a trivial prompt, so its weights or this device are at "
            "fault; finished rows are stored"
        )

    def _advance(self) -> None:
        earlier, self._unrecorded = self._unrecorded, None
        step, ready = self.scheduler.schedule()
        if step.slots:
            step.drawn = earlier.draws.tokens if earlier and earlier.draws else None
            rows = (self.graphs or self.network).forward(step, self._cache)
        if earlier:
            self._record(earlier)
        if ready:
            readouts = self._read(ready, rows, at_exit=step.stage == 0 and self._config.exit_depth is not None)
            if self.runs_ahead:
                self._unrecorded = readouts
            else:
                self._record(readouts)

    def _start_over_smaller(self) -> None:
        """Nothing of a failed step is trusted. Random streams start again too, so answers stay the same."""
        self.scheduler, self._unrecorded = self.scheduler.halved(), None
        self._notify(f"out of memory: going on with steps of {self.scheduler.step_tokens} tokens")
        for task in list(self._unfinished.values()):
            self.submit(task.ticket, task.key, task.query)

    def _read(self, ready: list[Path], rows: Tensor, at_exit: bool) -> _Readouts:
        depth = self._config.exit_depth if at_exit and self._config.exit_depth else self._config.num_layers
        groups: dict[Any, dict[int, Path]] = defaultdict(dict)
        for row, path in enumerate(ready):
            if path.is_finished:
                continue
            branch, task = path.task, path.task.task
            task.executed_layers = max(task.executed_layers, depth)
            if at_exit and task.query.settings.effort == "high":
                self.scheduler.deepen(path)
            elif branch.generation:
                groups[Draws][row] = path
            else:
                groups[CandidateLetters if at_exit and task.query.primitive else Letters][row] = path
        readouts = _Readouts(at_exit)
        if writing := groups.pop(Draws, None):
            readouts.draws = Draws(self.network, [*writing.values()], take_rows(rows, [*writing]), at_exit)
            for place, path in enumerate(writing.values() if self.runs_ahead else ()):
                self._run_ahead(path, place, at_exit)
        for kind, group in groups.items():
            readouts.decisions.append(kind(self.network, [*group.values()], take_rows(rows, [*group])))
        return readouts

    def _run_ahead(self, path: Path, place: int, at_exit: bool) -> None:
        branch, generation = path.task, path.task.generation
        assert generation is not None
        may_escalate = at_exit and generation.settings.effort == "auto"
        branch.is_ahead = not may_escalate and len(generation.token_ids) + 1 < generation.settings.max_tokens
        if branch.is_ahead:
            self.scheduler.extend(path, place | marks.DRAWN | self._adapter_mark)

    def _record(self, readouts: _Readouts) -> None:
        for readout in readouts.decisions:
            for path, reading in readout.wait():
                if not reading.is_finite:
                    self._fail_as_not_finite(path)
                elif not (readouts.at_exit and self._escalates(path, max(reading.probabilities))):
                    path.task.reading = reading
                    self._end(path)
        for path, draw in readouts.draws.wait() if readouts.draws else ():
            if not draw.is_finite:
                self._fail_as_not_finite(path)
            elif draw.confidence is None or not self._escalates(path, draw.confidence):
                self._continue(path, draw)

    def _fail_as_not_finite(self, path: Path) -> None:
        self.check_health()
        task, problem = path.task.task, "the model's logits are not finite; check its weights, or try --precision fp32"
        task.error = RowError(ErrorCode.NON_FINITE_LOGITS, task.query.input_field, problem)
        self._end(path)

    def _escalates(self, path: Path, confidence: float) -> bool:
        settings = path.task.task.query.settings
        if is_unsure := settings.effort == "auto" and confidence < settings.escalate_below:
            self.scheduler.deepen(path)
        return is_unsure

    def _continue(self, path: Path, draw: Draw) -> None:
        branch, generation = path.task, path.task.generation
        assert generation is not None
        generation.append(draw.token)
        if generation.finish_reason:
            self._end(path)
        elif branch.is_ahead:
            self.scheduler.replace_newest(path, draw.token | self._adapter_mark)
        else:
            self.scheduler.extend(path, draw.token | self._adapter_mark)

    def _end(self, path: Path) -> None:
        task = path.task.task
        task.prompt_tokens += path.prompt_length
        task.reused_tokens += path.num_reused_tokens
        task.num_open -= 1
        if task.num_open == 0:
            self._finished.append((task.ticket, task.error or self._answers.of(task, path)))
            del self._unfinished[task.ticket]
            task.branches.clear()  # They point back at it, and would keep its pictures until a collection.
        self.scheduler.finish(path)

    def _too_large_for_cache(self, query: Query, needed: int) -> RowError:
        enough = needed * self.network.slot_bytes
        enough += max(enough, self.network.state_bytes) if self.network.state_bytes else 0
        problem = (
            f"it needs {needed} tokens of cache and there are {self.scheduler.allocator.capacity}; rerun with "
            f"--retry-errors and a --cache-size of at least {math.ceil(enough / 1e6)}MB"
        )
        return RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
