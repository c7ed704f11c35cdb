"""batchrun's own engine. It answers queries a step at a time: schedule, run, read, record.

`loading.py` builds it, `scheduling/` decides what a step computes, and `answers/` turns the results into answers.
To "read" a step is to launch sampling and scoring on the device. To "record" it is to wait for those results and pass
them to the branches. A branch is one prompt or sample of a query, and its path is its sequence in the scheduler.
"""

import math
import time
from collections.abc import Callable
from importlib.metadata import version

import torch

from batchrun.core.errors import JobError, one_line
from batchrun.core.requests import Outcome, Query
from batchrun.runtime.answers.branches import Branches, Key
from batchrun.runtime.answers.intake import Intake, Waiting
from batchrun.runtime.answers.probes import LinearProbes
from batchrun.runtime.answers.reader import Reader
from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.answers.tasks import Branch, Path
from batchrun.runtime.config import Feature, ModelConfig
from batchrun.runtime.device.hardware import device_name
from batchrun.runtime.graphs import Capture, Graphs, may_use_graphs
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.decoder import decoder_supporting
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.pruning import Pruner
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.scheduling.batch_slots import NO_BATCH_SLOT
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import Step
from batchrun.version import __version__

# When the engine runs ahead, it tokenises queries after launching each step. It does so until _STEP_SECONDS have passed
# since the step began, or for _INTAKE_SHARE of the time that the step has taken, whichever is longer.
_STEP_SECONDS = 0.010
_INTAKE_SHARE = 0.25
_MAX_WANTED_BACKLOG = 128  # `wants_more` is False once this number of queries is waiting to be tokenised.


def is_out_of_memory(error: Exception) -> bool:
    """Return whether this is an out-of-memory error. On a CPU, PyTorch reveals that only in the message."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    message = str(error).lower()
    return "allocate memory" in message or "out of memory" in message


class Engine:
    """Takes queries with `submit`, and returns their outcomes from `step`.

    With `runs_ahead`, a step is launched before the previous one is recorded, so that a GPU never waits.
    A generation is then extended with a placeholder for a token that has not reached the host yet. If that token ends
    the generation, one row of the next step is wasted. A step is read only after the previous one has been recorded,
    so sampling always sees all earlier tokens.
    """

    def __init__(
        self,
        load_config: LoadConfig,
        config: ModelConfig,
        *,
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
        self.kernels = network.name  # The kernels' name, which is reported in `numerics`.
        self.runs_ahead = network.can_run_ahead and any(device.type != "cpu" for device in network.devices)
        self.graphs: Graphs | None = None
        self._config = config
        self._execution = load_config.options.execution
        self._notify = notify
        self._has_preempted = False

        # A CUDA graph pads the batch to a fixed size. The padding rows write to one spare KV slot and recurrent state.
        num_spare = 1 if may_use_graphs(network) else 0
        self.cache = network.new_cache(
            num_slots=scheduler.cache.slots.capacity + num_spare,
            num_states=scheduler.cache.states.capacity + num_spare,
        )
        self.branches = Branches(load_config, renderer, network, self.cache, pruner)
        self.branches.start(scheduler)
        self._intake = Intake(self.branches, renderer)
        probes = LinearProbes(load_config.heads, network, self.cache)
        self._reader = Reader(
            config, network, self.branches, probes=probes, speculation=speculator, check_health=self.check_health
        )
        speculator.start(self.branches, self.cache)

    @property
    def scheduler(self) -> Scheduler[Branch]:
        return self.branches.scheduler

    @property
    def numerics(self) -> dict[str, str | None]:
        """The devices, kernels and versions that affect rounding. They are stored with the answers."""
        numerics: dict[str, str | None] = {
            "device": ", ".join(map(device_name, self.network.devices)),
            "kernels": self.kernels,
            "execution": self._execution,
            "batchrun": __version__,
            "torch": str(torch.__version__),
            "transformers": version("transformers"),
        }
        if self.speculator.name:
            numerics["speculation"] = self.speculator.name
        return numerics

    @property
    def is_idle(self) -> bool:
        """Whether the outcome of every submitted query has been returned."""
        return self.scheduler.is_idle and not self.branches.finished and not self._intake.backlog

    @property
    def wants_more(self) -> bool:
        """Whether to submit more queries. It turns True early, while prefixes they could share are still cached."""
        is_short_of_work = self.scheduler.num_waiting_tokens < 2 * self.scheduler.step_tokens
        return is_short_of_work and len(self._intake.backlog) < _MAX_WANTED_BACKLOG

    @torch.inference_mode()
    def use_graphs(self, capture: Capture) -> None:
        """Capture CUDA graphs, before any query is submitted. Report and skip those that fail or give wrong results."""
        decoder = decoder_supporting(self.network, Feature.CUDA_GRAPHS)
        assert decoder is not None
        try:
            graphs = Graphs(decoder, self.cache, self.scheduler, capture)
        except Exception as error:  # Triton has exception types of its own.
            self._notify(f"not using CUDA graphs, so decoding is slower: {one_line(error)}")
            return
        if graphs.failed_sizes:
            self._notify(f"not using the CUDA graphs of {graphs.failed_sizes} rows, which failed the start-up check")
        self.graphs = graphs
        self.kernels = f"{self.kernels} graphs"

    def submit(self, request_id: int, key: Key, query: Query) -> None:
        """Queue a query. A later `step` returns its outcome under `request_id`. `key` seeds its random stream."""
        self._intake.add(request_id, key, query, reads_ahead=self.runs_ahead)
        # Without running ahead, tokenising cannot overlap with device work. Doing it now keeps the steps deterministic.
        if not self.runs_ahead:
            self._intake.submit_for(math.inf)

    def drop_all(self) -> None:
        """Forget every query whose outcome has not been returned."""
        self._start_over(self.scheduler.emptied())
        self._intake.backlog.clear()
        self.branches.finished = []

    def written_so_far(self, request_id: int) -> Generation | None:
        """Return the first generation of an unfinished query, including its most recently recorded tokens."""
        task = self.branches.unfinished.get(request_id)
        if task is None:
            return None
        branch = task.branches[0]
        if branch.path.batch_slot != NO_BATCH_SLOT:
            self.branches.batch.sync(branch.path.batch_slot)
        return branch.generation

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Outcome]]:
        """Run one forward pass, and return the id and the outcome of each query that has ended."""
        started = time.perf_counter()
        if not self.scheduler.is_idle:
            try:
                self._advance()
            except (RuntimeError, MemoryError) as error:
                can_shrink_step = self.scheduler.step_tokens != 1
                if not (is_out_of_memory(error) and can_shrink_step):
                    raise
                self._start_over(self.scheduler.emptied(shrink=2))
                self._notify(f"out of memory: going on with steps of {self.scheduler.step_tokens} tokens")

        intake_seconds = math.inf
        if self.runs_ahead:
            elapsed = time.perf_counter() - started
            intake_seconds = max(_STEP_SECONDS - elapsed, _INTAKE_SHARE * elapsed)
        self._intake.submit_for(intake_seconds)

        finished = self.branches.finished
        self.branches.finished = []
        return finished

    @torch.inference_mode()
    def check_health(self, is_strict: bool = True) -> None:
        """Stop the job if even trivial prompts give logits that are not finite, since then no request is to blame.

        If `is_strict` is False, one finite logit is enough, since requests can replace the rest with `sanitize_logits`.
        """
        vocab_size = self._config.vocab_size
        for token_id in (vocab_size // 2, vocab_size // 3):  # Any two ordinary tokens would do.
            is_finite = self._logits_of_trivial_prompt(token_id).isfinite()
            is_healthy = is_finite.all() if is_strict else is_finite.any()
            if is_healthy:
                return
        raise JobError(
            "the model's logits are not finite even for a trivial prompt, so its weights or this device are at "
            "fault; finished rows are stored"
        )

    def _logits_of_trivial_prompt(self, token_id: int) -> torch.Tensor:
        """Return the last layer's logits for the prompt [token_id, token_id], using a temporary scheduler and cache."""
        prompt = [token_id | self.branches.adapter_mark] * 2
        num_states = min(self.scheduler.cache.states.capacity, 1)
        scheduler: Scheduler[None] = Scheduler(
            cache_slots=len(prompt), step_tokens=len(prompt), max_batch=1, share=False, num_states=num_states
        )
        scheduler.add(task=None, prompt=prompt)
        cache = self.network.new_cache(num_slots=len(prompt), num_states=1)
        step, (sequence,) = scheduler.schedule()
        rows = self.network.forward(step, cache)
        if self._config.exit_depth:  # The first step stopped at the early exit, so run the remaining layers.
            scheduler.queue_layers_after_exit(sequence)
            step, _ = scheduler.schedule()
            rows = self.network.forward(step, cache)
        return self.network.logits(rows)

    def _advance(self) -> None:
        """Do one step: schedule it, run it, and read its results."""
        needs_tokens = self.speculator.begin_step()  # Drafting needs every generation's newest token on the host.
        step, ready = self._schedule(needs_tokens)
        rows = self._run(step)
        self._reader.record()  # This records the previous step, if it is still pending.
        if ready or step.partly_read:
            self._reader.read(step, ready, rows, runs_ahead=self.runs_ahead and not needs_tokens)
        self.speculator.end_step(step)

    def _schedule(self, needs_tokens: bool) -> tuple[Step, list[Path]]:
        """Return the next step, and the sequences whose logits it gives."""
        # `reserve` fails if the KV cache is full. Preempting a sequence then needs the newest tokens on the host too.
        if needs_tokens or not self.scheduler.reserve():
            self._reader.record()
            self._make_room()
        self.speculator.add_draft_tokens()
        return self.scheduler.schedule()

    def _run(self, step: Step) -> torch.Tensor:
        step.drawn = self._reader.unrecorded_tokens  # The network substitutes these for the placeholder tokens.
        if not len(step.slots):  # No sequence can run yet.
            return torch.empty(0)
        runner = self.graphs or self.network
        return runner.forward(step, self.cache)

    def _make_room(self) -> None:
        self.branches.make_room()
        if self.scheduler.num_preemptions and not self._has_preempted:
            self._has_preempted = True
            self._notify("the cache is full, so some generations wait and are computed again; a larger one is faster")

    def _start_over(self, scheduler: Scheduler[Branch]) -> None:
        """Switch to an empty scheduler and requeue every unfinished query, since a failed step may corrupt any state.

        Random streams start again too, so the answers stay the same.
        """
        tasks = self.branches.unfinished.values()
        for task in reversed(tasks):
            self._intake.backlog.appendleft(Waiting(task.request_id, task.key, task.query))
        self.branches.start(scheduler)
        self._reader.forget()
