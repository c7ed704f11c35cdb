"""A task's life in the tree: from a query to branches and their paths, and from their ends to an outcome."""

import math
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Outcome, Query
from batchrun.runtime.answers.assembly import Answers
from batchrun.runtime.answers.tasks import Branch, Task
from batchrun.runtime.kernels.streams import stream_key
from batchrun.runtime.kinds import after_reasoning, render
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.network import Cache, Network
from batchrun.runtime.models.single_file.owners_code import check_for_hybrid
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.pruning import Pruner
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.constraints import Constraints
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.scheduling.scheduler import Scheduler

Key = tuple[str, str | None]


class Branches:
    def __init__(
        self, load_config: LoadConfig, renderer: Renderer, network: Network, cache: Cache, pruner: Pruner | None
    ) -> None:
        self.unfinished: dict[int, Task] = {}
        self.finished: list[tuple[int, Outcome]] = []
        self.adapter_mark = marks.ADAPTED if load_config.placement else 0
        self._renderer, self._network, self._cache, self._pruner = renderer, network, cache, pruner
        self._placement, self._keeps_documents = load_config.placement, load_config.keeps_documents
        self._constraints = Constraints(renderer)
        self._answers = Answers(
            network, cache, load_config.options.execution, load_config.options.speculate is not None
        )

    def start(self, scheduler: Scheduler[Branch]) -> None:
        """Afresh, with an empty scheduler."""
        self.scheduler, self.unfinished = scheduler, {}
        self.batch = Batch(len(scheduler.lanes.sequences), self._network.num_logits, self._renderer)

    def submit(self, ticket: int, key: Key, query: Query) -> Task:
        """A task that fails at once has no branches."""
        task = Task(ticket, key, query)
        try:
            prompts = render(self._renderer, query)
            longest = max(prompts, key=lambda each: len(each.token_ids))
            self._check_fit(query, longest, len(longest.token_ids))
            if query.writes:
                task.branches = [self._writing_branch(task, x, at) for at, x in enumerate(prompts * query.settings.n)]
            else:
                task.branches = [Branch(task, prompt) for prompt in prompts]
        except RowError as error:
            self.finished.append((ticket, error))
            return task
        self.unfinished[ticket], task.num_open = task, len(task.branches)
        for branch in task.branches:
            self._enter(branch)
        return task

    def marked(self, prompt: Prompt, written: list[int]) -> list[int]:
        adapted_from = {None: None, "full": 0, "question": prompt.prefix_length}[self._placement]
        return marks.marked_ids(prompt, adapted_from) + [token | self.adapter_mark for token in written]

    def make_room(self) -> None:
        """Preempts until every decoding sequence has a slot for its next token."""
        while not self.scheduler.reserve():
            self.scheduler.preempt(lambda path: self.batch.leave(path.lane))

    def go_on(self, lanes: np.ndarray, is_ahead: np.ndarray) -> None:
        """With the tokens that these generations have just taken. Those that are ahead only lack their values."""
        table, batch = self.scheduler.lanes, self.batch
        for path in table.sequences[lanes[~batch.is_writing[lanes] | (~is_ahead & (table.room[lanes] == 0))]]:
            self._attend_to(path.task)
        tokens, is_writing = batch.newest[lanes] | self.adapter_mark, batch.is_writing[lanes]
        for is_chosen, give in ((is_writing & is_ahead, table.replace_newest), (is_writing & ~is_ahead, table.extend)):
            if is_chosen.any():
                give(lanes[is_chosen], tokens[is_chosen])

    def end(self, branch: Branch, error: RowError | None = None) -> None:
        task = branch.task
        if branch.generation and task.query.settings.reason and not (error or task.error):
            error = self._read_after(branch, branch.generation)
        task.num_open, task.error = task.num_open - 1, task.error or error
        self.batch.leave(branch.path.lane)
        if task.error is None:
            self._answers.observe(branch)
        self._leave(branch)
        if task.num_open == 0:
            self.finished.append((task.ticket, task.error or self._answers.of(task)))
            del self.unfinished[task.ticket]
            while task.branches:  # These cycles would keep its pictures until a collection.
                del task.branches.pop().path

    def _read_after(self, branch: Branch, thought: Generation) -> RowError | None:
        """Puts readings in the place of a branch that has reasoned. They join the tree while it holds their prefix."""
        task = branch.task
        try:
            prompts = after_reasoning(self._renderer, task.query, branch.prompt, thought)
            for prompt in prompts:
                self._check_fit(task.query, prompt, len(prompt.token_ids))
        except RowError as error:
            return error
        at = task.branches.index(branch)
        task.branches[at : at + 1] = readings = [Branch(task, prompt) for prompt in prompts]
        task.num_open += len(readings)
        for each in readings:
            self._enter(each)
        return None

    def _attend_to(self, branch: Branch) -> None:
        """A generation that has ended, or whose path has no room for the token that it has just taken."""
        generation, path = self.batch.sync(branch.path.lane), branch.path
        assert generation is not None
        if not generation.is_writing:
            self.end(branch, generation.error)
        elif self._pruner and branch.prunes:
            for each in path.with_companion:
                self._pruner.prune(
                    each.leaf, each.prompt_length, self._pruner.num_kept(path.prompt_length), self._cache
                )
                self.scheduler.shorten(each, self._pruner.interval)
        else:  # Its window slides, unless it has outgrown the cache.
            try:
                self._check_fit(branch.task.query, branch.prompt, len(branch.prompt.token_ids + generation.token_ids))
            except RowError as error:
                return self.end(branch, error)
            self.batch.leave(path.lane)
            self._leave(branch)
            self._enter(branch)

    def _writing_branch(self, task: Task, prompt: Prompt, sample: int) -> Branch:
        settings: Any = task.query.settings
        settings = msgspec.structs.replace(settings, max_tokens=prompt.max_tokens)
        key, constraint = stream_key(settings.seed, *task.key, sample), self._constraints.new(settings)
        generation = Generation(self._renderer, settings, prompt, key, constraint)
        if self._network.writes_itself:
            check_for_hybrid(settings)
            prompt = replace(prompt, writer=generation)
        return Branch(task, prompt, generation)

    def _enter(self, branch: Branch) -> None:
        """Adds its path to the tree: at first, and again for every token once a sliding context is full."""
        prompt, settings = branch.prompt, branch.task.query.settings
        written = branch.generation.token_ids if branch.generation else []
        ids = self.marked(prompt, written)
        unguided = ids[len(prompt.token_ids) - 1 :] if settings.guidance != 1 else None
        room = prompt.max_tokens - len(written) - 1  # The last token is never fed back.
        if window := settings.window:
            ids, unguided = ids[-window:], unguided and unguided[-window:]
            room = min(room, window - len(ids))
        free = self.scheduler.cache.slots.capacity - len(ids) - len(unguided or [])
        room = min(room, free // (2 if unguided else 1))
        branch.prunes = self._unpruned(len(ids)) <= room
        room = min(room, self._unpruned(len(ids)))
        origin = prompt if prompt.pictures or prompt.writer else None
        num_kept = prompt.prefix_length if self._keeps_documents and not window else 0
        branch.path = self.scheduler.add(branch, ids, room, origin, len(prompt.scored_ids) or 1, unguided, num_kept)

    def _leave(self, branch: Branch) -> None:
        if not branch.is_counted:
            branch.is_counted = True
            branch.task.prompt_tokens += branch.path.prompt_length
            branch.task.reused_tokens += branch.path.num_reused_tokens
        self.scheduler.finish(branch.path)

    def _unpruned(self, prompt_length: int) -> int:
        """The most generated tokens that the cache ever holds."""
        return self._pruner.num_kept(prompt_length) + self._pruner.interval if self._pruner else 1 << 62

    def _check_fit(self, query: Query, prompt: Prompt, length: int) -> None:
        """Raises RowError unless the cache can hold its first `length` tokens."""
        starts = [len(prompt.token_ids), *[1] * (query.settings.guidance != 1)]

        def slots_for(num_written: int) -> int:
            return sum(min(size, query.settings.window or size) for size in (each + num_written for each in starts))

        slots, states = self.scheduler.cache.slots.capacity, self.scheduler.cache.states.capacity
        if slots_for(length - starts[0]) > slots or 0 < states < len(starts):
            most = slots_for(min(prompt.max_tokens - 1, self._unpruned(starts[0])))
            enough, for_states = most * self._network.slot_bytes, len(starts) * self._network.state_bytes
            enough = 2 * max(enough, for_states) if for_states else enough
            problem = (
                f"it needs up to {most} tokens of cache and there are {slots}; rerun with --retry-errors and a "
                f"--cache-size of at least {math.ceil(enough / 1e6)}MB"
            )
            raise RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
