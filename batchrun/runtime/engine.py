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
from batchrun.runtime.decisions import decide
from batchrun.runtime.generation import Generation
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.sampling import best_tokens, random_stream, sample
from batchrun.runtime.scheduler import Scheduler, Sequence


@dataclass(slots=True)
class Task:
    """A query in progress. A decision has letter ids, and any other query a generation."""

    ticket: int
    query: Query
    letter_ids: list[int] | None = None
    generation: Generation | None = None
    stream: np.random.PCG64 | None = None  # None when greedy.


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a class for it on a GPU, and only a message on a CPU."""
    said = str(error).lower()
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in said or "out of memory" in said
    )


class Engine:
    def __init__(
        self,
        renderer: Renderer,
        decoder: Decoder,
        cache: list[Tensor],
        scheduler: Scheduler[Task],
        execution: str,
        notify: Callable[[str], None],
    ) -> None:
        self.renderer = renderer
        self.decoder = decoder
        self.scheduler = scheduler
        self.execution = execution
        self._cache = cache
        self._notify = notify
        self._unfinished: dict[int, tuple[tuple[str, str | None], Query]] = {}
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
        task = Task(ticket, query, prompt.choice_token_ids)
        if not query.choices:
            task.generation = Generation(self.renderer, prompt.max_tokens, query.settings.stop)
            if query.settings.temperature > 0:
                task.stream = random_stream(query.settings.seed, *key)
        self.scheduler.add(task, prompt.token_ids, prompt.max_tokens)
        self._unfinished[ticket] = key, query

    @torch.inference_mode()
    def step(self) -> list[tuple[int, Outcome]]:
        """Runs one forward pass, and returns the queries that have ended."""
        if not self.scheduler.is_idle:
            try:
                step, ready = self.scheduler.schedule()
                logits = self.decoder.forward(step, self._cache)
                if ready:
                    self._record(ready, logits)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.scheduler.step_tokens == 1:
                    raise
                self._start_over_smaller()
        finished, self._finished = self._finished, []
        return finished

    @torch.inference_mode()
    def check_health(self) -> None:
        """Stops the job if even trivial prompts give no finite logits: then no request is to blame."""
        scheduler: Scheduler[None] = Scheduler(4, 4, 2)
        for divisor in (2, 3):
            scheduler.add(None, [self.decoder.config.vocab_size // divisor] * 2, 1)
        if not self.decoder.forward(scheduler.schedule()[0], self.decoder.new_cache(4)).isfinite().all(-1).any():
            raise JobError(
                "the model's logits are not finite even for a trivial prompt, so its weights or this device are at "
                "fault; finished rows are stored"
            )

    def _start_over_smaller(self) -> None:
        """Nothing of a failed step is trusted. Random streams start again too, so answers stay the same."""
        old = self.scheduler
        step_tokens, max_batch = old.step_tokens // 2, max(old.max_batch // 2, 1)
        self.scheduler = Scheduler(old.allocator.capacity, step_tokens, max_batch, old.share)
        self._notify(f"out of memory: going on with steps of {step_tokens} tokens")
        for ticket, (key, query) in list(self._unfinished.items()):
            self.submit(ticket, key, query)

    def _record(self, ready: list[Sequence[Task]], logits: Tensor) -> None:
        peaks, tokens = (column.tolist() for column in best_tokens(logits))
        if not all(map(math.isfinite, peaks)):
            self.check_health()
        sound = {}
        for row, sequence in enumerate(ready):
            if math.isfinite(peaks[row]):
                sound[row] = sequence.task
            else:
                problem = "the model's logits are not finite; check its weights, or try --precision fp32"
                self._finish(sequence, RowError(ErrorCode.NON_FINITE_LOGITS, sequence.task.query.input_field, problem))

        if letters := {row: task.letter_ids for row, task in sound.items() if task.letter_ids}:
            decisions = decide(logits[list(letters)], list(letters.values()), [tokens[row] for row in letters])
            for row, decision in zip(letters, decisions, strict=True):
                choice = (sound[row].query.choices or [])[decision.choice_index]
                self._finish(ready[row], self._answer(ready[row], choice=choice, **decision._asdict()))

        if streams := {row: task.stream for row, task in sound.items() if task.stream}:
            settings = [sound[row].query.settings for row in streams]
            for row, token in zip(streams, sample(logits[list(streams)], settings, [*streams.values()]), strict=True):
                tokens[row] = token
        for row, task in sound.items():
            if task.generation:
                self._continue(ready[row], task.generation, tokens[row])

    def _continue(self, sequence: Sequence[Task], generation: Generation, token: int) -> None:
        generation.append(token)
        if generation.finish_reason is None:
            self.scheduler.extend(sequence, token)
            return
        answer = self._answer(
            sequence,
            text=generation.text(),
            token_ids=generation.token_ids,
            generated_tokens=len(generation.token_ids),
            finish_reason=generation.finish_reason,
        )
        self._finish(sequence, answer)

    def _answer(self, sequence: Sequence[Task], **fields: Any) -> Answer:
        layers = self.decoder.config.num_layers
        return Answer(sequence.prompt_length, sequence.num_reused_tokens, layers, self.execution, **fields)

    def _finish(self, sequence: Sequence[Task], outcome: Outcome) -> None:
        self.scheduler.finish(sequence)
        del self._unfinished[sequence.task.ticket]
        self._finished.append((sequence.task.ticket, outcome))

    def _too_large_for_cache(self, query: Query, needed: int) -> RowError:
        problem = (
            f"it needs {needed} tokens of cache and there are {self.scheduler.allocator.capacity}; rerun with "
            f"--retry-errors and a --cache-size of at least {math.ceil(needed * self.decoder.slot_bytes / 1e6)}MB"
        )
        return RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
