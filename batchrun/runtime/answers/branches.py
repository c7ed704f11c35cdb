"""Adds queries to the scheduler's radix tree, and removes them with an outcome (an answer or an error) when they end.

A submitted query is a task. It has one branch for each of its prompts or samples, and each branch has a path, which is
its sequence in the scheduler (see `tasks.py`). The engine submits queries here, and `reader.py` advances and ends their
branches. When a task's last branch ends, its outcome is appended to `Branches.finished`.

A "slot" holds one token in the KV cache, whereas a "batch slot" is a running sequence's index in the batch. A path's
"room" is the number of tokens that it can still be extended with. Classifier-free guidance runs two sequences, or
"streams", for one branch: its path, and that path's unguided companion.
"""

import math
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import PERPLEXITY
from batchrun.core.requests import Outcome, Query
from batchrun.runtime.answers.assembly import AnswerBuilder
from batchrun.runtime.answers.openings import Openings
from batchrun.runtime.answers.tasks import Branch, Task
from batchrun.runtime.kernels.streams import stream_key
from batchrun.runtime.kinds import after_reasoning, render, with_samples, writes_after
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.network import KVCache, Network
from batchrun.runtime.models.single_file.owners_code import check_for_hybrid
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.pruning import Pruner
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.constraints import Constraints
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.scheduling.scheduler import Scheduler

Key = tuple[str, str | None]  # A request's id and question id.

_NO_LIMIT = 1 << 62


class Branches:
    """Holds the tasks in progress, and adds their branches to the scheduler and removes them again."""

    def __init__(
        self, load_config: LoadConfig, renderer: Renderer, network: Network, cache: KVCache, pruner: Pruner | None
    ) -> None:
        self.unfinished: dict[int, Task] = {}  # Keyed by request id.
        self.finished: list[tuple[int, Outcome]] = []  # These (request id, outcome) pairs wait for the engine.
        # The bit that routes a token through the LoRA adapter, or 0 without one. It is set in every generated token id.
        self.adapter_mark = marks.ADAPTED if load_config.placement else 0
        # With an early exit, the logits of any token may decide to run more layers. A network that cannot share its
        # cache takes only one token after the prompt.
        self._feeds_forced_tokens = network.can_share and not renderer.config.exit_depth
        self._renderer = renderer
        self._network = network
        self._cache = cache
        self._pruner = pruner
        self._adapter_placement = load_config.placement
        self._keeps_documents = load_config.keeps_documents
        self._openings = Openings() if load_config.keeps_openings else None
        self._constraints = Constraints(renderer)
        options = load_config.options
        # The counts of drafts depend on the clock, so rows have them only if a drafter was asked for.
        self._answers = AnswerBuilder(
            renderer, network, cache, execution=options.execution, speculates=options.drafter is not None
        )

    def start(self, scheduler: Scheduler[Branch]) -> None:
        """Attach an empty scheduler, and forget all unfinished tasks. This must be called before the first `submit`."""
        self.scheduler = scheduler
        self.unfinished = {}
        self._answers.start_over()
        self.batch = Batch(len(scheduler.batch_slots.sequences), self._network.num_logits, self._renderer)

    def submit(self, request_id: int, key: Key, query: Query) -> Task:
        """Tokenise a query and add its branches to the tree. A task that fails at once has no branches."""
        task = Task(request_id, key, query)
        try:
            prompts = render(self._renderer, query)
            longest = max(prompts, key=lambda prompt: len(prompt.token_ids))
            self._check_fit(query, longest)
            task.branches = [
                self._generating_branch(task, prompt, sample) if writes_after(query, prompt) else Branch(task, prompt)
                for sample, prompt in enumerate(with_samples(query, prompts))
            ]
        except RowError as error:
            self.finished.append((request_id, error))
            return task
        self.unfinished[request_id] = task
        task.num_open = len(task.branches)
        for branch in task.branches:
            self._enter_tree(branch)
        return task

    def marked(self, prompt: Prompt, generated: list[int]) -> list[int]:
        """Return the prompt's and the generated token ids, with adapter and picture flags set in their high bits."""
        # The adapter applies to no token, to all tokens, or to those after the document.
        start_by_placement = {None: None, "full": 0, "question": prompt.prefix_length}
        adapted_from = start_by_placement[self._adapter_placement]
        return marks.marked_ids(prompt, adapted_from) + [token | self.adapter_mark for token in generated]

    def make_room(self) -> None:
        """Preempt until every decoding sequence has a slot for its next token."""
        while not self.scheduler.reserve():
            self.scheduler.preempt(lambda path: self.batch.leave(path.batch_slot))

    def advance(self, batch_slots: np.ndarray, is_ahead: np.ndarray) -> None:
        """Extend the paths in these batch slots with their newly sampled tokens, and end the finished generations.

        Where `is_ahead` is set, the path already ends in a placeholder, which is replaced with the real token.
        """
        paths = self.scheduler.batch_slots
        batch = self.batch
        if self._feeds_forced_tokens:
            may_be_forced = batch.is_constrained[batch_slots] & batch.is_writing[batch_slots] & ~is_ahead
            is_left = np.ones(len(batch_slots), bool)
            is_left[may_be_forced] = [
                not self._feed_forced_tokens(slot) for slot in batch_slots[may_be_forced].tolist()
            ]
            batch_slots = batch_slots[is_left]
            is_ahead = is_ahead[is_left]

        has_ended = ~batch.is_writing[batch_slots]
        is_full = ~is_ahead & (paths.room[batch_slots] == 0)
        for path in paths.sequences[batch_slots[has_ended | is_full]]:
            self._end_or_make_room(path.task)  # A path's `task` attribute is its Branch.

        tokens = batch.newest[batch_slots] | self.adapter_mark
        is_writing = batch.is_writing[batch_slots]
        needs_value = is_writing & is_ahead
        if needs_value.any():
            paths.replace_newest(batch_slots[needs_value], tokens[needs_value])
        needs_token = is_writing & ~is_ahead
        if needs_token.any():
            paths.extend(batch_slots[needs_token], tokens[needs_token])

    def _feed_forced_tokens(self, batch_slot: int) -> bool:
        """Append the tokens that a constraint forces after the newest one, for the next step to compute all at once.

        Return whether that has extended the path. It has not if no token is forced, or if the generation has ended.
        """
        path = self.scheduler.batch_slots.sequences[batch_slot]
        drawn_token = int(self.batch.newest[batch_slot])
        forced_tokens = self.batch.append_forced(batch_slot, self.scheduler.batch_slots.room_in_tail(batch_slot) - 1)
        if not forced_tokens or not self.batch.is_writing[batch_slot]:
            return False
        self.scheduler.extend_by(path, [token | self.adapter_mark for token in (drawn_token, *forced_tokens)])
        return True

    def end(self, branch: Branch, error: RowError | None = None) -> None:
        """Remove a branch from the tree. If it was the task's last open branch, append the outcome to `finished`."""
        task = branch.task
        has_failed = error or task.error
        if branch.generation and task.query.settings.reason and not has_failed:
            error = self._read_after_reasoning(branch, branch.generation)
        task.num_open -= 1
        task.error = task.error or error
        self.batch.leave(branch.path.batch_slot)
        if task.error is None:
            self._answers.observe(branch)
        self._leave_tree(branch)
        if task.num_open == 0:
            outcome = task.error or self._answers.build(task)
            self.finished.append((task.request_id, outcome))
            del self.unfinished[task.request_id]
            # Break the task-branch and branch-path reference cycles, so that pictures are freed without waiting for GC.
            while task.branches:
                del task.branches.pop().path

    def _read_after_reasoning(self, branch: Branch, reasoning: Generation) -> RowError | None:
        """Replace a branch that has finished reasoning with branches that read the decision. Return any error.

        The new branches are added before the old one is removed, so that they reuse its cached prefix.
        """
        task = branch.task
        try:
            prompts = after_reasoning(self._renderer, task.query, branch.prompt, reasoning)
            for prompt in prompts:
                self._check_fit(task.query, prompt)
        except RowError as error:
            return error
        reading_branches = [Branch(task, prompt) for prompt in prompts]
        index = task.branches.index(branch)
        task.branches[index : index + 1] = reading_branches
        task.num_open += len(reading_branches)
        for reading_branch in reading_branches:
            self._enter_tree(reading_branch)
        return None

    def _end_or_make_room(self, branch: Branch) -> None:
        """End a finished generation. Otherwise its path is full, so prune its KV cache or slide its window."""
        generation = self.batch.sync(branch.path.batch_slot)
        assert generation is not None
        if not generation.is_writing:
            self.end(branch, generation.error)
        elif self._pruner and branch.prunes:
            num_kept = self._pruner.num_kept(branch.path.prompt_length)
            for path in branch.path.with_companion:
                self._pruner.prune(path.leaf, path.prompt_length, num_kept, self._cache)
                self.scheduler.shorten(path, self._pruner.interval)
        else:
            self._slide_window(branch, generation)

    def _slide_window(self, branch: Branch, generation: Generation) -> None:
        """Re-add a branch to the tree with its most recent tokens, or fail it if it has outgrown the cache."""
        try:
            self._check_fit(branch.task.query, branch.prompt, num_generated=len(generation.token_ids))
        except RowError as error:
            self.end(branch, error)
            return
        self.batch.leave(branch.path.batch_slot)
        self._leave_tree(branch)
        self._enter_tree(branch)

    def _generating_branch(self, task: Task, prompt: Prompt, sample: int) -> Branch:
        settings: Any = task.query.settings  # mypy cannot see that it is a Struct.
        settings = msgspec.structs.replace(settings, max_tokens=prompt.max_tokens)
        random_key = stream_key(settings.seed, *task.key, sample)
        generation = Generation(self._renderer, settings, prompt, random_key, self._constraints.new(settings))
        if self._network.has_own_decoding_loop:  # The model has its own decoding loop, which must be used.
            check_for_hybrid(settings)  # Reject the settings that such a loop would ignore.
            prompt = replace(prompt, writer=generation)
        return Branch(task, prompt, generation)

    def _enter_tree(self, branch: Branch) -> None:
        """Add a branch's path to the tree. Once a sliding window is full, this is called again for every new token."""
        prompt = branch.prompt
        settings = branch.task.query.settings
        generated = branch.generation.token_ids if branch.generation else []
        token_ids = self.marked(prompt, generated)
        # Guidance runs a second stream, which sees only the last token of the prompt.
        unguided_ids = token_ids[len(prompt.token_ids) - 1 :] if settings.guidance != 1 else None

        # The path's room is limited by `max_tokens`, the sliding window, the size of the KV cache and pruning.
        room = prompt.max_tokens - len(generated) - 1  # The last token is never fed back.
        window = settings.window
        if window:
            token_ids = token_ids[-window:]
            if unguided_ids:
                unguided_ids = unguided_ids[-window:]
            room = min(room, window - len(token_ids))
        long_rope_after = self._renderer.config.long_rope_after
        if long_rope_after:
            # A sequence that outgrows this length enters the tree again, since all of its keys then change.
            for stream in (token_ids, unguided_ids):
                if stream and len(stream) <= long_rope_after:
                    room = min(room, long_rope_after - len(stream))
            token_ids = marks.marked_if_long(token_ids, long_rope_after)
            if unguided_ids:
                unguided_ids = marks.marked_if_long(unguided_ids, long_rope_after)
        free_slots = self.scheduler.cache.slots.capacity - len(token_ids)
        if unguided_ids:
            free_slots = (free_slots - len(unguided_ids)) // 2  # Both streams grow.
        room = min(room, free_slots)
        pruning_limit = self._max_generated_in_cache(len(token_ids))
        branch.prunes = pruning_limit <= room
        room = min(room, pruning_limit)

        # The network needs the Prompt object only for its pictures, or to run a model's own decoding loop.
        origin = prompt if prompt.pictures or prompt.writer else None
        num_read = len(prompt.scored_ids) or 1  # The number of final prompt tokens whose logits are needed.
        # The number of leading tokens (the document) that stay cached after the branch ends, for later questions.
        keeps_document = self._keeps_documents or branch.task.query.keeps_document
        num_kept = prompt.prefix_length if keeps_document and not window else 0
        if self._openings and not (window or origin or generated):
            num_kept = self._openings.length_in(branch.task, token_ids)
        # A question with a condition comes after its document has been read, and must use it before it is dropped.
        is_first = branch.task.query.condition is not None
        branch.path = self.scheduler.add(branch, token_ids, room, origin, num_read, unguided_ids, num_kept, is_first)

    def _leave_tree(self, branch: Branch) -> None:
        if not branch.is_counted:  # With a sliding window, a branch leaves the tree many times. Count it once.
            branch.is_counted = True
            branch.task.prompt_tokens += branch.path.prompt_length
            branch.task.reused_tokens += branch.path.num_reused_tokens
        self.scheduler.finish(branch.path)

    def _max_generated_in_cache(self, prompt_length: int) -> int:
        """Return the maximum number of generated tokens that a sequence holds in the cache before it is pruned."""
        if self._pruner is None:
            return _NO_LIMIT
        return self._pruner.num_kept(prompt_length) + self._pruner.interval

    def _check_fit(self, query: Query, prompt: Prompt, num_generated: int = 0) -> None:
        """Raise RowError unless the cache can hold the prompt plus `num_generated` generated tokens."""
        settings = query.settings
        prompt_length = len(prompt.token_ids)
        stream_lengths = [prompt_length]
        if settings.guidance != 1:
            stream_lengths.append(1)  # Guidance's second stream starts with one token.

        def slots_needed(num_new: int) -> int:
            return sum(min(length + num_new, settings.window or _NO_LIMIT) for length in stream_lengths)

        num_slots = self.scheduler.cache.slots.capacity
        num_states = self.scheduler.cache.states.capacity  # This is 0 unless the model has recurrent layers.
        has_too_few_states = 0 < num_states < len(stream_lengths)
        if slots_needed(num_generated) <= num_slots and not has_too_few_states:
            return

        # It does not fit. Work out the cache size that the longest possible reply needs, for the error message.
        max_generated = min(prompt.max_tokens - 1, self._max_generated_in_cache(prompt_length))
        max_slots = slots_needed(max_generated)
        needed_bytes = max_slots * self._network.slot_bytes
        state_bytes = len(stream_lengths) * self._network.state_bytes
        if state_bytes:  # Recurrent states get up to half of the cache, so ask for twice the larger of the two needs.
            needed_bytes = 2 * max(needed_bytes, state_bytes)
        problem = (
            f"it needs up to {max_slots} tokens of cache and there are {num_slots}; rerun with --retry-errors and a "
            f"--cache-size of at least {math.ceil(needed_bytes / 1e6)}MB"
        )
        if query.kind == PERPLEXITY:
            problem += ", or shorter windows with --max-length"
        raise RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
