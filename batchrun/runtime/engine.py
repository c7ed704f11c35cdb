"""Answers queries a step at a time: schedule, run, record."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchrun.errors import ErrorCode, JobError, RowError
from batchrun.requests import Answer, Outcome, Query
from batchrun.runtime import marks
from batchrun.runtime.decisions import Decision, decide, decide_from_rows
from batchrun.runtime.evidence import best_sentences, state_scores, word_scores
from batchrun.runtime.generation import Generation
from batchrun.runtime.models.config import ModelConfig
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.sampling import best_tokens, random_stream, sample
from batchrun.runtime.scheduler import Scheduler, Sequence
from batchrun.runtime.taps import Taps


@dataclass(slots=True)
class Task:
    """A query in progress: a generation, or else a decision."""

    ticket: int
    key: tuple[str, str | None]
    query: Query
    prompt: Prompt
    generation: Generation | None = None
    stream: np.random.PCG64 | None = None  # None when greedy.
    executed_layers: int = 0


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a class for it on a GPU, and only a message on a CPU."""
    said = str(error).lower()
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in said or "out of memory" in said
    )


class Engine:
    def __init__(
        self,
        recipe: Recipe,
        config: ModelConfig,
        renderer: Renderer,
        network: Network,
        scheduler: Scheduler[Task],
        notify: Callable[[str], None],
    ) -> None:
        self.renderer = renderer
        self.network = network
        self.scheduler = scheduler
        self.execution = recipe.options.execution
        self._config = config
        self._placement = recipe.placement
        self._notify = notify
        self._cache = network.new_cache(scheduler.allocator.capacity, scheduler.states.capacity)
        self._taps = Taps(network, self._cache) if isinstance(network, Decoder) else None
        self._unfinished: dict[int, Task] = {}
        self._finished: list[tuple[int, Outcome]] = []

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self._finished

    @property
    def wants_more(self) -> bool:
        """True early enough that new work joins the tree before the prefixes that it could share are freed."""
        return self.scheduler.num_waiting_tokens < 2 * self.scheduler.step_tokens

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
        task = self._unfinished[ticket] = Task(ticket, key, query, prompt)
        if not query.choices:
            task.generation = Generation(self.renderer, prompt.max_tokens, query.settings.stop)
            if query.settings.temperature > 0:
                task.stream = random_stream(query.settings.seed, *key)
        adapted_from = {None: None, "full": 0, "question": prompt.prefix_length}[self._placement]
        self.scheduler.add(task, marks.marked_ids(prompt, adapted_from), prompt.max_tokens, origin=prompt)

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Outcome]]:
        """Runs one forward pass, and returns the queries that have ended."""
        if not self.scheduler.is_idle:
            try:
                step, ready = self.scheduler.schedule()
                rows = self.network.forward(step, self._cache)
                self._record(ready, rows, at_exit=step.stage == 0 and self._config.exit_depth is not None)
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

    @property
    def _adapter_mark(self) -> int:
        return marks.ADAPTED if self._placement else 0

    def _start_over_smaller(self) -> None:
        """Nothing of a failed step is trusted. Random streams start again too, so answers stay the same."""
        self.scheduler = self.scheduler.halved()
        self._notify(f"out of memory: going on with steps of {self.scheduler.step_tokens} tokens")
        for task in list(self._unfinished.values()):
            self.submit(task.ticket, task.key, task.query)

    def _record(self, ready: list[Sequence[Task]], rows: Tensor, at_exit: bool) -> None:
        depth = self._config.exit_depth if at_exit and self._config.exit_depth else self._config.num_layers
        through_head = []
        for row, sequence in enumerate(ready):
            task = sequence.task
            task.executed_layers = max(task.executed_layers, depth)
            if at_exit and task.query.settings.effort == "high":
                self.scheduler.deepen(sequence)
            elif at_exit and task.query.primitive and isinstance(self.network, Decoder):
                logits = self.network.candidate_logits(rows[row], task.prompt.choice_token_ids or []).tolist()
                if self._is_finite(sequence, sum(logits)):
                    self._take_decision(sequence, decide_from_rows(logits), at_exit)
            else:
                through_head.append(row)
        if through_head:
            rows = rows if len(through_head) == len(rows) else rows[through_head]
            self._record_logits([ready[row] for row in through_head], self.network.logits(rows), at_exit)

    def _record_logits(self, ready: list[Sequence[Task]], logits: Tensor, at_exit: bool) -> None:
        peaks, tokens = (column.tolist() for column in best_tokens(logits))
        sound = {row: sequence.task for row, sequence in enumerate(ready) if self._is_finite(sequence, peaks[row])}

        if letters := {
            row: task.prompt.choice_token_ids for row, task in sound.items() if task.prompt.choice_token_ids
        }:
            decisions = decide(logits[list(letters)], list(letters.values()), [tokens[row] for row in letters])
            for row, decision in zip(letters, decisions, strict=True):
                if self._is_finite(ready[row], sum(decision.probabilities)):
                    self._take_decision(ready[row], decision, at_exit)

        writing = {row: task for row, task in sound.items() if task.generation}
        if at_exit and (undecided := [row for row, task in writing.items() if task.query.settings.effort == "auto"]):
            for row, confidence in zip(undecided, logits[undecided].float().softmax(-1).amax(-1).tolist(), strict=True):
                if self._escalates(ready[row], confidence):
                    del writing[row]
        if streams := {row: task.stream for row, task in writing.items() if task.stream}:
            settings = [writing[row].query.settings for row in streams]
            for row, token in zip(streams, sample(logits[list(streams)], settings, [*streams.values()]), strict=True):
                tokens[row] = token
        for row in writing:
            self._continue(ready[row], tokens[row])

    def _is_finite(self, sequence: Sequence[Task], value: float) -> bool:
        """Ends the sequence with an error if not."""
        if not math.isfinite(value):
            self.check_health()
            problem = "the model's logits are not finite; check its weights, or try --precision fp32"
            self._finish(sequence, RowError(ErrorCode.NON_FINITE_LOGITS, sequence.task.query.input_field, problem))
        return math.isfinite(value)

    def _escalates(self, sequence: Sequence[Task], confidence: float) -> bool:
        settings = sequence.task.query.settings
        if is_unsure := settings.effort == "auto" and confidence < settings.escalate_below:
            self.scheduler.deepen(sequence)
        return is_unsure

    def _take_decision(self, sequence: Sequence[Task], decision: Decision, at_exit: bool) -> None:
        if at_exit and self._escalates(sequence, max(decision.probabilities)):
            return
        query = sequence.task.query
        choice = (query.choices or [])[decision.choice_index]
        fields = decision._asdict() | {"choice": choice, "type": query.primitive, "calibrated": False}
        if query.primitive not in (None, "choice"):
            fields |= {"choice": None, "choice_index": None, "yes_probability": decision.probabilities[0]}
        wording = (query.descriptions or query.choices or [])[decision.choice_index]
        self._answer(sequence, wording, **fields)

    def _continue(self, sequence: Sequence[Task], token: int) -> None:
        generation = sequence.task.generation
        assert generation is not None
        generation.append(token)
        if generation.finish_reason is None:
            self.scheduler.extend(sequence, token | self._adapter_mark)
            return
        text, ids = generation.text(), generation.token_ids
        self._answer(
            sequence, text, text=text, token_ids=ids, generated_tokens=len(ids), finish_reason=generation.finish_reason
        )

    def _answer(self, sequence: Sequence[Task], wording: str, **fields: Any) -> None:
        task = sequence.task
        query, settings = task.query, task.query.settings
        counts = sequence.prompt_length, sequence.num_reused_tokens, task.executed_layers
        answer = Answer(*counts, self.execution, effort=settings.effort, **fields)
        if settings.evidence and query.document is not None:
            scores = [word_scores(query.document, f"{query.question} {wording}")]
            if isinstance(self.network, Decoder):
                states = self._cache.residuals[self.network.evidence_depth][sequence.prompt_slots()]
                scores.append(state_scores(query.document, query.question or "", task.prompt, states))
            answer.evidence = best_sentences(query.document, scores, settings.evidence)
        if settings.tap_layers and self._taps:
            answer.taps = self._taps.files(task.prompt, sequence.prompt_slots(), settings)
        self._finish(sequence, answer)

    def _finish(self, sequence: Sequence[Task], outcome: Outcome) -> None:
        self.scheduler.finish(sequence)
        del self._unfinished[sequence.task.ticket]
        self._finished.append((sequence.task.ticket, outcome))

    def _too_large_for_cache(self, query: Query, needed: int) -> RowError:
        enough = needed * self.network.slot_bytes
        enough += max(enough, self.network.state_bytes) if self.network.state_bytes else 0
        problem = (
            f"it needs {needed} tokens of cache and there are {self.scheduler.allocator.capacity}; rerun with "
            f"--retry-errors and a --cache-size of at least {math.ceil(enough / 1e6)}MB"
        )
        return RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
