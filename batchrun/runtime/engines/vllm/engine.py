"""Answers queries with vLLM, a step at a time, behind the same interface as batchrun's own engine.

A query is rendered here into prompts. Each prompt becomes one or more calls, which are single requests to vLLM (see
`calls.py`). A call either generates text or reads log-probabilities. Once all of a query's calls have ended, their
results are combined into its answer.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

import msgspec

from batchrun.core.errors import ErrorCode, JobError, RowError
from batchrun.core.kinds import PERPLEXITY
from batchrun.core.requests import Answer, Outcome, Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.engines.vllm.calls import Call, Output, Write, reading_calls, reading_of
from batchrun.runtime.engines.vllm.spec import VllmSpec
from batchrun.runtime.kernels.streams import stream_key
from batchrun.runtime.kinds import after_reasoning, columns, implementation_of, render, with_samples, writes_after
from batchrun.runtime.kinds.kind import ReadingKind
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.sampling.constraints import Constraints
from batchrun.runtime.sampling.generation import Generation

_CACHE_REMEDY = "raise --cache-size, and --retry-errors"


class Backend(Protocol):
    """What the engine needs of vLLM. `backend.py` has the real one, and the tests have a stand-in."""

    config: ModelConfig
    numerics: dict[str, str | None]  # The versions and devices that affect rounding.
    max_length: int  # The longest sequence that vLLM's KV cache can hold.
    max_batch: int  # The maximum number of sequences that vLLM runs at once.

    def add(self, name: str, token_ids: list[int], settings: dict[str, Any], is_watched: bool) -> None:
        """Start a call under a unique name. Raises ValueError if vLLM refuses it.

        Unless it `is_watched`, it has only one output, at its end, which saves work in every step.
        """

    def abort(self, names: list[str]) -> None:
        """End these calls immediately."""

    def step(self) -> list[Output]:
        """Run one step of the model, and return what it added to each call."""


class _Branch(NamedTuple):
    """One of a query's prompts, with its calls."""

    prompt: Prompt
    calls: list[Any]


@dataclass(eq=False)
class _Task:
    """A query that is being answered."""

    request_id: int
    query: Query
    branches: list[_Branch] = field(default_factory=list)
    num_open_calls: int = 0  # The number of its calls that are running or waiting to start.
    prompt_tokens: int = 0
    reused_tokens: int = 0  # The number of prompt tokens that came from vLLM's prefix cache.
    error: RowError | None = None  # The first error from any of its calls.


class VllmEngine:
    """An engine that runs its prompts on vLLM.

    Calls reach vLLM in the order of the queries, so a document's questions are adjacent and share its cached blocks.
    """

    def __init__(self, load_config: LoadConfig, backend: Backend) -> None:
        self.backend = backend
        self.numerics = backend.numerics
        self.renderer = Renderer(load_config, backend.config)
        self._constraints = Constraints(self.renderer)
        self._call_names = map(str, count())
        self._tasks: dict[int, _Task] = {}  # By request id.
        self._running: dict[str, tuple[_Task, Call]] = {}  # By the call's name.
        # `Call.reads` is the kind of log-probabilities that a call needs: "likeliest" (the top tokens), "chosen" (given
        # tokens) or None. vLLM's older model runner cannot serve both kinds in one batch, so they take turns.
        self._num_running_by_reads = Counter[str | None]()
        # These calls are waiting for their kind's turn, in order of arrival.
        self._held: deque[tuple[_Task, Call]] = deque()
        self._finished: list[tuple[int, Outcome]] = []

    @property
    def is_idle(self) -> bool:
        """Whether every query's outcome has been handed back."""
        return not (self._tasks or self._finished)

    @property
    def wants_more(self) -> bool:
        """Whether fewer than two batches of calls are in progress: one to run now, and one to follow it."""
        return len(self._running) + len(self._held) < 2 * self.backend.max_batch

    def submit(self, request_id: int, key: tuple[str, str | None], query: Query) -> None:
        """Accept a query, whose outcome `step` will return under `request_id`.

        `key` holds the ids of the request and of its question, which seed the query's random sampling.
        """
        try:
            branches = self._branches_of(key, query)
        except RowError as error:
            self._finished.append((request_id, error))
            return
        task = _Task(request_id, query, branches)
        self._tasks[request_id] = task
        self._start_or_hold(task, branches)

    def step(self) -> list[tuple[int, Outcome]]:
        """Run one step, and return the request id and the outcome of each query that has finished."""
        self._start_held_calls()
        if self._running:
            for output in self.backend.step():
                if output.name in self._running:
                    self._handle_output(output)
        finished = self._finished
        self._finished = []
        return finished

    def drop_all(self) -> None:
        """Forget every query, as after an interrupt."""
        self.backend.abort(list(self._running))
        self._tasks.clear()
        self._running.clear()
        self._num_running_by_reads.clear()
        self._held.clear()
        self._finished.clear()

    def written_so_far(self, request_id: int) -> Generation | None:
        """Return the first generation of an unfinished query, or None if it is not generating text."""
        task = self._tasks.get(request_id)
        if task is None:
            return None
        call = task.branches[0].calls[0]
        return call.generation if isinstance(call, Write) else None

    def check_health(self) -> None:
        """Raise JobError unless a trivial prompt gets finite logits.

        This also serves as a warm-up, since vLLM compiles some code on first use.
        """
        token = self.backend.config.vocab_size // 2  # Any valid token id will do.
        prompt = Prompt(text=None, token_ids=[token, token], max_tokens=1, choice_token_ids=[token])
        (call,) = reading_calls(prompt)
        name = next(self._call_names)
        self.backend.add(name, call.token_ids, call.settings, call.is_watched)
        is_done = False
        while not is_done:
            is_done = any(call.take(output) for output in self.backend.step() if output.name == name)
        if not reading_of(prompt, [call]).is_finite:
            raise JobError("the model's logits are not finite even for a trivial prompt; try another --precision")

    def _branches_of(self, key: tuple[str, str | None], query: Query) -> list[_Branch]:
        """Return a branch for each prompt and sample of the query. Raises RowError if vLLM cannot answer it."""
        refusal = VllmSpec().refusal_of(query)
        if refusal:
            raise refusal
        branches = []
        for sample, prompt in enumerate(with_samples(query, render(self.renderer, query))):
            self._check_fit(query, prompt)
            if writes_after(query, prompt):
                random_stream = stream_key(query.settings.seed, *key, sample)
                calls = [self._writing_call(query, prompt, random_stream)]
            else:
                calls = reading_calls(prompt)
            if not calls:  # This kind of query needs hidden states, but vLLM gives only log-probabilities.
                problem = f"--engine vllm cannot answer a request of the kind {query.kind}; batchrun's own engine can"
                raise RowError(ErrorCode.UNSUPPORTED, "kind", problem)
            branches.append(_Branch(prompt, calls))
        return branches

    def _check_fit(self, query: Query, prompt: Prompt) -> None:
        """Raise RowError if the prompt is too long for vLLM, even though it is within the model's own limit."""
        needed = len(prompt.token_ids) + self.renderer.added_tokens(query)
        if prompt.scored_ids:
            needed += 1  # The last scored token must be in vLLM's prompt too.
        if not query.generates:
            needed += 1  # vLLM generates one token even if we only want log-probabilities.
        limit = self.backend.max_length
        if needed <= limit:
            return
        if limit < self.renderer.max_length:
            problem = f"vLLM's cache holds {limit} tokens, and it needs {needed}; {_CACHE_REMEDY}"
            raise RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
        remedy = (
            f"give --max-length {limit - VllmSpec.tokens_after_scored}"
            if query.kind == PERPLEXITY
            else "shorten the text"
        )
        problem = f"vLLM writes a token after every prompt, so it needs {needed} of {limit}; {remedy}"
        raise RowError(ErrorCode.TOO_LONG, query.input_field, problem)

    def _writing_call(self, query: Query, prompt: Prompt, random_stream: str) -> Call:
        """Return the call that generates text after the prompt. `random_stream` is the hash that seeds it."""
        query_settings: Any = query.settings
        settings: Settings = msgspec.structs.replace(query_settings, max_tokens=prompt.max_tokens)
        generation = Generation(self.renderer, settings, prompt, random_stream, self._constraints.new(settings))
        return Write(prompt, generation, self.backend.max_length)

    def _start_or_hold(self, task: _Task, branches: list[_Branch]) -> None:
        """Start the branches' calls, or hold those that must wait."""
        calls = [call for branch in branches for call in branch.calls]
        task.num_open_calls += len(calls)
        for call in calls:
            # A call that needs log-probabilities queues behind the held calls, which could otherwise wait for ever.
            would_overtake = call.reads and self._held
            if self._may_start(call) and not would_overtake:
                self._start(task, call)
            else:
                self._held.append((task, call))

    def _start_held_calls(self) -> None:
        while self._held:
            task, call = self._held[0]
            if not self._may_start(call):
                return
            self._held.popleft()
            self._start(task, call)

    def _may_start(self, call: Call) -> bool:
        """Return whether the call can join the running calls, without mixing two kinds of log-probabilities."""
        if not call.reads:
            return True
        for reads, num_running in self._num_running_by_reads.items():
            if num_running and reads not in (None, call.reads):
                return False
        return True

    def _start(self, task: _Task, call: Call) -> None:
        name = next(self._call_names)
        try:
            self.backend.add(name, call.token_ids, call.settings, call.is_watched)
        except ValueError as error:
            refusal = RowError(ErrorCode.UNSUPPORTED, task.query.input_field, f"vLLM refused it: {error}")
            self._end_call(task, refusal)
            return
        self._running[name] = (task, call)
        self._num_running_by_reads[call.reads] += 1

    def _handle_output(self, output: Output) -> None:
        """Give an output to its call. If vLLM's request is then over, retry the call or end it."""
        task, call = self._running[output.name]
        error = None
        try:
            is_done = call.take(output)
        except RowError as raised:
            is_done = True
            error = raised
        # `is_done` means that the call has its result or has failed. `is_finished` means that vLLM has stopped it.
        if not (is_done or output.is_finished or call.must_restart):
            return

        del self._running[output.name]
        self._num_running_by_reads[call.reads] -= 1
        if not output.is_finished:
            self.backend.abort([output.name])
        if not is_done and call.can_retry():
            self._start(task, call)
            return

        # After a restart, `token_ids` also holds the tokens generated before it, which do not count as prompt.
        prompt_length = len(call.token_ids) - call.num_written
        task.prompt_tokens += prompt_length
        task.reused_tokens += min(output.num_cached, prompt_length)
        has_failed = error or task.error
        if not is_done:
            error = self._error_of_unfinished(task.query, call)
        elif isinstance(call, Write) and task.query.settings.reason and not has_failed:
            error = self._read_after_reasoning(task, call)
        self._end_call(task, error)

    def _error_of_unfinished(self, query: Query, call: Call) -> RowError:
        """Return the error for a call that ended before it had its result."""
        if isinstance(call, Write) and call.has_filled_cache:
            problem = f"the reply outgrew the {self.backend.max_length} tokens that vLLM's cache holds"
            return RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, f"{problem}; {_CACHE_REMEDY}")
        code = ErrorCode.CONSTRAINT_FAILED if "grammar" in call.settings else ErrorCode.WORKER_CRASHED
        return RowError(code, query.input_field, "vLLM ended it without an answer; try --retry-errors")

    def _read_after_reasoning(self, task: _Task, reasoning: Write) -> RowError | None:
        """Start the calls that read a decision, now that the model has generated its reasoning.

        Their branches replace the branch that generated the reasoning. Return the error, if any.
        """
        index = next(index for index, branch in enumerate(task.branches) if branch.calls[0] is reasoning)
        try:
            prompts = after_reasoning(self.renderer, task.query, task.branches[index].prompt, reasoning.generation)
        except RowError as error:
            return error
        answer_branches = [_Branch(prompt, reading_calls(prompt)) for prompt in prompts]
        task.branches[index : index + 1] = answer_branches
        self._start_or_hold(task, answer_branches)
        return None

    def _end_call(self, task: _Task, error: RowError | None) -> None:
        """Count one of the task's calls as ended. After the last call, queue the task's outcome for `step`."""
        task.num_open_calls -= 1
        task.error = task.error or error
        if task.num_open_calls == 0:
            del self._tasks[task.request_id]
            self._finished.append((task.request_id, task.error or self._answer(task)))

    def _answer(self, task: _Task) -> Outcome:
        """Return the outcome of a task whose calls have all succeeded."""
        query = task.query
        kind = implementation_of(query)
        results: list[Any] = []
        for prompt, calls in task.branches:
            if isinstance(calls[0], Write):
                results.append(calls[0].generation)
                continue
            reading = reading_of(prompt, calls)
            if isinstance(kind, ReadingKind):
                reading = kind.interpreted(prompt, reading)
            if not reading.is_finite:
                problem = "the model's logits are not finite; check its weights, or try --precision fp32"
                return RowError(ErrorCode.NON_FINITE_LOGITS, query.input_field, problem)
            results.append(reading)
        prompts = [branch.prompt for branch in task.branches]
        return Answer(
            prompt_tokens=task.prompt_tokens,
            reused_tokens=task.reused_tokens,
            executed_layers=self.backend.config.num_layers,
            execution="cached",
            effort=query.settings.effort,
            **columns(self.renderer, query, prompts, results),
        )
