"""Answers queries a step at a time: schedule, run, read, record."""

import math
import time
from collections.abc import Callable
from importlib.metadata import version

import torch

from batchrun.core.errors import JobError, one_line
from batchrun.core.requests import Outcome, Query
from batchrun.runtime.answers.branches import Branches, Key
from batchrun.runtime.answers.heads import Heads
from batchrun.runtime.answers.intake import Intake
from batchrun.runtime.answers.reader import Reader
from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.answers.tasks import Branch, Path
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.device.hardware import device_name
from batchrun.runtime.graphs import Capture, Graphs, may_use_graphs
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.pruning import Pruner
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.scheduling.lanes import NO_LANE
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import Step
from batchrun.version import __version__

# Between two launches, queries are tokenised for what is left of these seconds, or for this share of a longer step.
_STEP_SECONDS, _INTAKE_SHARE = 0.010, 0.25
_ENOUGH_BACKLOG = 128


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
        load_config: LoadConfig,
        config: ModelConfig,
        renderer: Renderer,
        network: Network,
        scheduler: Scheduler[Branch],
        notify: Callable[[str], None],
        speculator: Speculation,
        pruner: Pruner | None,
    ) -> None:
        self.renderer = renderer
        self.network = network
        self.speculator = speculator
        self._execution = load_config.options.execution
        self.kernels = network.name  # For the identity.
        self.runs_ahead = network.can_run_ahead and any(device.type != "cpu" for device in network.devices)
        self.graphs: Graphs | None = None
        self._config = config
        self._notify = notify
        spare = may_use_graphs(network)  # A slot and a state, for their padding.
        self.cache = network.new_cache(scheduler.cache.slots.capacity + spare, scheduler.cache.states.capacity + spare)
        self.branches = Branches(load_config, renderer, network, self.cache, pruner)
        self.branches.start(scheduler)
        self._intake = Intake(self.branches)
        heads = Heads(load_config.heads, network, self.cache)
        self._reader = Reader(config, network, self.branches, heads, speculator, self.check_health)
        self._has_preempted = False
        speculator.start(self.branches, self.cache)

    @property
    def scheduler(self) -> Scheduler[Branch]:
        return self.branches.scheduler

    @property
    def numerics(self) -> dict[str, str | None]:
        numerics: dict[str, str | None] = {"device": ", ".join(map(device_name, self.network.devices))}
        numerics |= {"kernels": self.kernels, "execution": self._execution, "batchrun": __version__}
        numerics |= {"torch": str(torch.__version__), "transformers": version("transformers")}
        return numerics | ({"speculation": self.speculator.name} if self.speculator.name else {})

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not (self.branches.finished or self._intake.backlog)

    @property
    def wants_more(self) -> bool:
        """True early enough that new work joins the tree before the prefixes that it could share are freed."""
        is_short = self.scheduler.num_waiting_tokens < 2 * self.scheduler.step_tokens
        return is_short and len(self._intake.backlog) < _ENOUGH_BACKLOG

    @torch.inference_mode()
    def use_graphs(self, capture: Capture) -> None:
        """Before any query. Gives a notice for those that cannot be captured, or that give other results."""
        assert isinstance(self.network, Decoder)
        try:
            graphs = Graphs(self.network, self.cache, self.scheduler, capture)
        except (RuntimeError, ValueError) as error:
            self._notify(f"not using CUDA graphs, so decoding is slower: {one_line(error)}")
            return
        if graphs.failed_sizes:
            self._notify(f"not using the CUDA graphs of {graphs.failed_sizes} rows, which failed the start-up check")
        self.graphs, self.kernels = graphs, f"{self.kernels} graphs"

    def submit(self, ticket: int, key: Key, query: Query) -> None:
        """Queues a query. Some later `step` returns its outcome under `ticket`. `key` seeds its random stream."""
        self._intake.backlog.append((ticket, key, query))
        if not self.runs_ahead:  # No device could work meanwhile, and steps then do not depend on the clock.
            self._intake.submit_for(math.inf)

    def drop_all(self) -> None:
        self._start_over(self.scheduler.emptied())
        self._intake.backlog.clear()
        self.branches.finished = []

    def written_so_far(self, ticket: int) -> Generation | None:
        task = self.branches.unfinished.get(ticket)
        if task and (lane := task.branches[0].path.lane) != NO_LANE:
            self.branches.batch.sync(lane)
        return task.branches[0].generation if task else None

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Outcome]]:
        """Runs one forward pass, and returns the queries that have ended."""
        started = time.perf_counter()
        if not self.scheduler.is_idle:
            try:
                self._advance()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.scheduler.step_tokens == 1:
                    raise
                self._start_over(self.scheduler.emptied(shrink=2))
                self._notify(f"out of memory: going on with steps of {self.scheduler.step_tokens} tokens")
        spent = time.perf_counter() - started
        self._intake.submit_for(max(_STEP_SECONDS - spent, _INTAKE_SHARE * spent) if self.runs_ahead else math.inf)
        finished, self.branches.finished = self.branches.finished, []
        return finished

    @torch.inference_mode()
    def check_health(self, is_strict: bool = True) -> None:
        """Stops the job if even trivial prompts give logits that are not finite: then no request is to blame.

        Unless it is strict, one finite logit will do, since requests may have the others sanitised.
        """
        for divisor in (2, 3):
            scheduler: Scheduler[None] = Scheduler(2, 2, 1, False, min(self.scheduler.cache.states.capacity, 1))
            scheduler.add(None, [self._config.vocab_size // divisor | self.branches.adapter_mark] * 2)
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
        """One step: schedule, run, record."""
        needs_tokens = self.speculator.begin_step()
        step, ready = self._schedule(needs_tokens)
        rows = self._run(step)
        self._reader.record()  # The previous step, if this one ran ahead of it.
        if ready:
            self._reader.read(step, ready, rows, runs_ahead=self.runs_ahead and not needs_tokens)
        self.speculator.end_step(step)

    def _schedule(self, needs_tokens: bool) -> tuple[Step, list[Path]]:
        if needs_tokens or not self.scheduler.reserve():  # Preempting needs the newest tokens too.
            self._reader.record()
            self._make_room()
        self.speculator.add_branches()
        return self.scheduler.schedule()

    def _run(self, step: Step) -> torch.Tensor:
        step.drawn = self._reader.unrecorded_tokens
        return (self.graphs or self.network).forward(step, self.cache) if len(step.slots) else torch.empty(0)

    def _make_room(self) -> None:
        self.branches.make_room()
        if self.scheduler.num_preemptions and not self._has_preempted:
            self._has_preempted = True
            self._notify("the cache is full, so some generations wait and are computed again; a larger one is faster")

    def _start_over(self, scheduler: Scheduler[Branch]) -> None:
        """Nothing of a failed step is trusted. Random streams start again too, so answers stay the same."""
        tasks = self.branches.unfinished.values()
        self._intake.backlog.extendleft((task.ticket, task.key, task.query) for task in reversed(tasks))
        self.branches.start(scheduler)
        self._reader.forget()
