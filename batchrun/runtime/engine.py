"""Answers queries a step at a time: schedule, run, read, record."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from batchrun.errors import ErrorCode, JobError, RowError, one_line
from batchrun.requests import Outcome, Query
from batchrun.runtime import marks
from batchrun.runtime.answers import Answers
from batchrun.runtime.constraints import Constraints
from batchrun.runtime.drawing import Draw, Draws
from batchrun.runtime.generation import Generation
from batchrun.runtime.graphs import Capture, Graphs, may_use_graphs
from batchrun.runtime.kernels.filters import filtered_weights
from batchrun.runtime.models.config import ModelConfig
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.models.single_file.owners_code import check_for_hybrid
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.readout import CandidateLetters, Letters, OptionTexts, Readout
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.sampling import Noise
from batchrun.runtime.scheduler import Scheduler
from batchrun.runtime.tasks import Branch, Path, Task
from batchrun.runtime.transfers import take_rows


@dataclass
class _Readouts:
    """What a step will tell the host."""

    at_exit: bool
    decisions: list[Readout] = field(default_factory=list)
    writing: list[Branch] = field(default_factory=list)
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
        self._weigh = network._last.sampling_weights if isinstance(network, Decoder) else filtered_weights
        spare = may_use_graphs(network)  # A slot and a state, for their padding.
        self._cache = network.new_cache(scheduler.allocator.capacity + spare, scheduler.states.capacity + spare)
        self._answers = Answers(network, self._cache, self.execution)
        self._constraints = Constraints(renderer, config.vocab_size)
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
        task = Task(ticket, key, query)
        try:
            prompts = self.renderer.render(query)
            self._check_room(query, max(prompts, key=lambda each: len(each.token_ids)))
            if query.choices:
                task.branches = [Branch(task, prompt) for prompt in prompts]
            else:
                task.branches = [self._writing_branch(task, prompts[0], sample) for sample in range(query.settings.n)]
        except RowError as error:
            self._finished.append((ticket, error))
            return
        self._unfinished[ticket], task.num_open = task, len(task.branches)
        for branch in task.branches:
            self._enter(branch)

    def drop_all(self) -> None:
        self.scheduler, self._unrecorded = self.scheduler.emptied(), None
        self._unfinished, self._finished = {}, []

    def written_so_far(self, ticket: int) -> Generation | None:
        task = self._unfinished.get(ticket)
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
        self.scheduler, self._unrecorded = self.scheduler.emptied(shrink=2), None
        self._notify(f"out of memory: going on with steps of {self.scheduler.step_tokens} tokens")
        for task in list(self._unfinished.values()):
            self.submit(task.ticket, task.key, task.query)

    def _writing_branch(self, task: Task, prompt: Prompt, sample: int) -> Branch:
        settings = task.query.settings
        noise, constraint = Noise(settings.seed, *task.key, sample), self._constraints.new(settings)
        generation = Generation(self.renderer, settings, prompt, noise, constraint)
        if self.network.writes_itself:
            check_for_hybrid(settings)
            prompt = replace(prompt, writer=generation)
        return Branch(task, prompt, generation)

    def _enter(self, branch: Branch) -> None:
        """Adds its paths to the tree: at first, and again for every token once a sliding context is full."""
        prompt, settings = branch.prompt, branch.task.query.settings
        adapted_from = {None: None, "full": 0, "question": prompt.prefix_length}[self._placement]
        written = [token | self._adapter_mark for token in branch.generation.token_ids] if branch.generation else []
        ids = marks.marked_ids(prompt, adapted_from) + written
        unguided = ids[len(prompt.token_ids) - 1 :] if settings.guidance != 1 else None
        branch.room = prompt.max_tokens - len(written) - 1
        if window := settings.window:
            ids, unguided = ids[-window:], unguided and unguided[-window:]
            branch.room = min(branch.room, window - len(ids))
        path = self.scheduler.add(branch, ids, branch.room + 1, prompt, len(prompt.scored_ids) or 1, unguided)
        branch.paths = [path, path.companion] if path.companion else [path]

    def _read(self, ready: list[Path], rows: Tensor, at_exit: bool) -> _Readouts:
        depth = self._config.exit_depth if at_exit and self._config.exit_depth else self._config.num_layers
        groups: dict[Any, tuple[list[Path], list[int]]] = defaultdict(lambda: ([], []))
        guided, end = [], 0
        for path in ready:
            branch, query, end = path.task, path.task.task.query, end + path.num_read
            if path.is_finished:
                continue
            branch.task.executed_layers = max(branch.task.executed_layers, depth)
            if at_exit and query.settings.effort == "high":
                self.scheduler.deepen(path)
            elif len(branch.paths) > 1:
                branch.rows[path] = rows[end - 1]
                guided += [branch] * (len(branch.rows) == 2)
            else:
                letters = CandidateLetters if at_exit and query.primitive else Letters
                paths, places = groups[
                    Draws if branch.generation else OptionTexts if branch.prompt.scored_ids else letters
                ]
                paths.append(path)
                places += range(end - path.num_read, end)
        paths, places = groups.pop(Draws, ([], []))
        readouts = _Readouts(at_exit, writing=[path.task for path in paths] + guided)
        if readouts.writing:
            held = [branch.rows.pop(branch.paths[stream])[None] for stream in (0, 1) for branch in guided]
            logits = self.network.logits(torch.cat([take_rows(rows, places), *held]))
            readouts.draws = Draws(
                [x.generation for x in readouts.writing if x.generation], logits, self._weigh, at_exit
            )
        for place, branch in enumerate(readouts.writing if self.runs_ahead else ()):
            branch.is_ahead = branch.room > 0 and not (at_exit and branch.task.query.settings.effort == "auto")
            if branch.is_ahead:
                self._extend(branch, place | marks.DRAWN)
        for kind, (paths, places) in groups.items():
            readouts.decisions.append(kind(self.network, paths, take_rows(rows, places)))
        return readouts

    def _record(self, readouts: _Readouts) -> None:
        for readout in readouts.decisions:
            for path, reading in readout.wait():
                if not reading.is_finite:
                    self._fail_as_not_finite(path.task)
                elif not (readouts.at_exit and self._escalates(path.task, max(reading.probabilities))):
                    path.task.reading = reading
                    self._end(path.task)
        for branch, draw in zip(readouts.writing, readouts.draws.wait() if readouts.draws else (), strict=True):
            if not draw.is_finite:
                self._fail_as_not_finite(branch)
            elif draw.confidence is None or not self._escalates(branch, draw.confidence):
                self._continue(branch, draw)

    def _fail_as_not_finite(self, branch: Branch) -> None:
        self.check_health()
        problem = "the model's logits are not finite; check its weights, or try --precision fp32"
        self._end(branch, RowError(ErrorCode.NON_FINITE_LOGITS, branch.task.query.input_field, problem))

    def _escalates(self, branch: Branch, confidence: float) -> bool:
        settings = branch.task.query.settings
        if is_unsure := settings.effort == "auto" and confidence < settings.escalate_below:
            self.scheduler.deepen(branch.paths[0])
        return is_unsure

    def _continue(self, branch: Branch, draw: Draw) -> None:
        generation = branch.generation
        assert generation is not None
        try:
            generation.append(draw.token)
        except RowError as error:
            return self._end(branch, error)
        generation.num_sanitized += draw.num_sanitized or 0
        if draw.logprobs:
            generation.logprobs.append(draw.logprobs)
        if generation.finish_reason:
            self._end(branch)
        elif branch.is_ahead:
            for path in branch.paths:
                self.scheduler.replace_newest(path, draw.token | self._adapter_mark)
        elif branch.room:
            self._extend(branch, draw.token)
        else:
            self._leave(branch)
            self._enter(branch)

    def _extend(self, branch: Branch, token: int) -> None:
        branch.room -= 1
        for path in branch.paths:
            self.scheduler.extend(path, token | self._adapter_mark)

    def _leave(self, branch: Branch) -> None:
        if not branch.is_counted:
            branch.is_counted = True
            branch.task.prompt_tokens += branch.paths[0].prompt_length
            branch.task.reused_tokens += branch.paths[0].num_reused_tokens
        while branch.paths:
            self.scheduler.finish(branch.paths.pop())

    def _end(self, branch: Branch, error: RowError | None = None) -> None:
        task = branch.task
        task.num_open, task.error = task.num_open - 1, task.error or error
        if task.error is None:
            self._answers.observe(branch)
        self._leave(branch)
        if task.num_open == 0:
            self._finished.append((task.ticket, task.error or self._answers.of(task)))
            del self._unfinished[task.ticket]
            task.branches.clear()  # They point back at it, and would keep its pictures until a collection.

    def _check_room(self, query: Query, longest: Prompt) -> None:
        lengths = [len(longest.token_ids), *[1] * (query.settings.guidance != 1)]
        sizes = [self.scheduler.slots_needed(length, longest.max_tokens) for length in lengths]
        needed = sum(min(size, query.settings.window or size) for size in sizes)
        slots, states = self.scheduler.allocator.capacity, self.scheduler.states.capacity
        if needed > slots or 0 < states < len(lengths):
            enough, for_states = needed * self.network.slot_bytes, len(lengths) * self.network.state_bytes
            enough = 2 * max(enough, for_states) if for_states else enough
            problem = (
                f"it needs {needed} tokens of cache and there are {slots}; rerun with --retry-errors and a "
                f"--cache-size of at least {math.ceil(enough / 1e6)}MB"
            )
            raise RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
