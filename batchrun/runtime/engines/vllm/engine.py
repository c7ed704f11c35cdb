"""Answers queries with vLLM, a step at a time."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import msgspec

from batchrun.core.errors import ErrorCode, JobError, RowError
from batchrun.core.requests import Answer, Outcome, Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.engines.vllm.calls import Call, Output, Write, reading_calls, reading_of
from batchrun.runtime.engines.vllm.spec import VllmSpec
from batchrun.runtime.kernels.streams import stream_key
from batchrun.runtime.kinds import KINDS, after_reasoning, columns, render
from batchrun.runtime.kinds.kind import Decision
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.sampling.constraints import Constraints
from batchrun.runtime.sampling.generation import Generation


class Backend(Protocol):
    config: ModelConfig
    numerics: dict[str, str | None]
    max_length: int  # That its cache can hold.
    max_batch: int

    def add(self, name: str, token_ids: list[int], settings: dict[str, Any]) -> None:
        """Raises ValueError if vLLM refuses it."""

    def abort(self, names: list[str]) -> None: ...

    def step(self) -> list[Output]: ...


@dataclass(eq=False)
class _Task:
    ticket: int
    query: Query
    branches: list[tuple[Prompt, list[Any]]] = field(default_factory=list)  # With their calls.
    num_open: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    error: RowError | None = None


class VllmEngine:
    """Calls reach vLLM in the order of the queries, so a document's questions are adjacent and share its blocks."""

    def __init__(self, load_config: LoadConfig, backend: Backend) -> None:
        self.backend, self.numerics = backend, backend.numerics
        self.renderer = Renderer(load_config, backend.config)
        self._constraints = Constraints(self.renderer)
        self._names = map(str, count())
        self._tasks: dict[int, _Task] = {}
        self._running: dict[str, tuple[_Task, Call]] = {}
        self._held: deque[tuple[_Task, Call]] = deque()  # Until no running call reads other log-probabilities.
        self._reading = Counter[str | None]()
        self._finished: list[tuple[int, Outcome]] = []

    @property
    def is_idle(self) -> bool:
        return not (self._tasks or self._finished)

    @property
    def wants_more(self) -> bool:
        return len(self._running) + len(self._held) < 2 * self.backend.max_batch

    def submit(self, ticket: int, key: tuple[str, str | None], query: Query) -> None:
        task = _Task(ticket, query)
        try:
            if refusal := VllmSpec().refusal_of(query):
                raise refusal
            for sample, prompt in enumerate(render(self.renderer, query) * query.settings.n):
                self._check_fit(query, prompt)
                stream = stream_key(query.settings.seed, *key, sample)
                calls = [self._writing(query, prompt, stream)] if query.writes else reading_calls(prompt)
                task.branches.append((prompt, calls))
        except RowError as error:
            self._finished.append((ticket, error))
            return
        self._tasks[ticket] = task
        self._open(task, task.branches)

    def step(self) -> list[tuple[int, Outcome]]:
        while self._held and self._may_start(self._held[0][1]):
            self._start(*self._held.popleft())
        for output in self.backend.step() if self._running else ():
            if output.name in self._running:
                self._take(output)
        finished, self._finished = self._finished, []
        return finished

    def drop_all(self) -> None:
        self.backend.abort(list(self._running))
        for each in (self._tasks, self._running, self._held, self._reading, self._finished):
            each.clear()

    def written_so_far(self, ticket: int) -> Generation | None:
        call = task.branches[0][1][0] if (task := self._tasks.get(ticket)) else None
        return call.generation if isinstance(call, Write) else None

    def check_health(self) -> None:
        """A trivial prompt must get finite logits. It also has vLLM compile what it only compiles on first use."""
        token = self.backend.config.vocab_size // 2
        prompt = Prompt(None, [token] * 2, 1, [token])
        (call,) = calls = reading_calls(prompt)
        self.backend.add(name := next(self._names), call.token_ids, call.settings)
        while not any(call.take(each) for each in self.backend.step() if each.name == name):
            pass
        if not reading_of(prompt, calls).is_finite:
            raise JobError("the model's logits are not finite even for a trivial prompt; try another --precision")

    def _check_fit(self, query: Query, prompt: Prompt) -> None:
        # vLLM writes a token even where we only read.
        needed = (
            len(prompt.token_ids) + bool(prompt.scored_ids) + self.renderer.added_tokens(query) + bool(query.choices)
        )
        if needed > (most := self.backend.max_length):
            if most < self.renderer.max_length:
                problem = (
                    f"vLLM's cache holds {most} tokens, and it needs {needed}; raise --cache-size, and --retry-errors"
                )
                raise RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
            problem = f"vLLM writes a token after every prompt, so it needs {needed} of {most}; shorten the text"
            raise RowError(ErrorCode.TOO_LONG, query.input_field, problem)

    def _writing(self, query: Query, prompt: Prompt, stream: str) -> Call:
        own: Any = query.settings
        settings: Settings = msgspec.structs.replace(own, max_tokens=prompt.max_tokens)
        generation = Generation(self.renderer, settings, prompt, stream, self._constraints.new(settings))
        return Write(prompt, generation, self.backend.max_length)

    def _open(self, task: _Task, branches: list[tuple[Prompt, list[Any]]]) -> None:
        calls = [call for _, own in branches for call in own]
        task.num_open += len(calls)
        for call in calls:
            if self._may_start(call) and not (call.reads and self._held):
                self._start(task, call)
            else:
                self._held.append((task, call))

    def _may_start(self, call: Call) -> bool:
        return not call.reads or not any(
            self._reading[each] for each in self._reading if each not in (None, call.reads)
        )

    def _start(self, task: _Task, call: Call) -> None:
        try:
            self.backend.add(name := next(self._names), call.token_ids, call.settings)
        except ValueError as error:
            return self._close(
                task, RowError(ErrorCode.UNSUPPORTED, task.query.input_field, f"vLLM refused it: {error}")
            )
        self._running[name] = task, call
        self._reading[call.reads] += 1

    def _take(self, output: Output) -> None:
        (task, call), error = self._running[output.name], None
        try:
            is_done = call.take(output)
        except RowError as raised:
            is_done, error = True, raised
        if not (is_done or output.is_finished or call.must_restart):
            return
        del self._running[output.name]
        self._reading[call.reads] -= 1
        if not output.is_finished:
            self.backend.abort([output.name])
        if not is_done and call.can_retry():
            return self._start(task, call)
        prompt_length = len(call.token_ids) - call.num_written
        task.prompt_tokens += prompt_length
        task.reused_tokens += min(output.num_cached, prompt_length)
        if not is_done and isinstance(call, Write) and call.has_filled_cache:
            problem = f"the reply outgrew the {self.backend.max_length} tokens that vLLM's cache holds"
            remedy = "raise --cache-size, and --retry-errors"
            error = RowError(ErrorCode.CACHE_TOO_SMALL, task.query.input_field, f"{problem}; {remedy}")
        elif not is_done:
            code = ErrorCode.CONSTRAINT_FAILED if "grammar" in call.settings else ErrorCode.WORKER_CRASHED
            error = RowError(code, task.query.input_field, "vLLM ended it without an answer; try --retry-errors")
        elif isinstance(call, Write) and task.query.settings.reason and not (error or task.error):
            error = self._read_after(task, call)
        self._close(task, error)

    def _read_after(self, task: _Task, thought: Write) -> RowError | None:
        """Puts readings in the place of a branch that has reasoned."""
        at = next(at for at, (_, calls) in enumerate(task.branches) if calls[0] is thought)
        try:
            prompts = after_reasoning(self.renderer, task.query, task.branches[at][0], thought.generation)
        except RowError as error:
            return error
        task.branches[at : at + 1] = readings = [(each, reading_calls(each)) for each in prompts]
        self._open(task, readings)
        return None

    def _close(self, task: _Task, error: RowError | None) -> None:
        task.num_open, task.error = task.num_open - 1, task.error or error
        if task.num_open == 0:
            del self._tasks[task.ticket]
            self._finished.append((task.ticket, task.error or self._answer(task)))

    def _answer(self, task: _Task) -> Outcome:
        query, kind = task.query, KINDS[task.query.kind]
        if isinstance(kind, Decision):
            results = [kind.interpreted(prompt, reading_of(prompt, calls)) for prompt, calls in task.branches]
            if not all(each.is_finite for each in results):
                problem = "the model's logits are not finite; check its weights, or try --precision fp32"
                return RowError(ErrorCode.NON_FINITE_LOGITS, query.input_field, problem)
        else:
            results = [calls[0].generation for _, calls in task.branches]
        found = columns(query, [prompt for prompt, _ in task.branches], results)
        counts = task.prompt_tokens, task.reused_tokens, self.backend.config.num_layers
        return Answer(*counts, "cached", effort=query.settings.effort, **found)
