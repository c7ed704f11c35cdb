"""A task's life in the tree: from a query to branches and their paths, and from their ends to an outcome."""

import math
from dataclasses import replace

from batchrun.errors import ErrorCode, RowError
from batchrun.requests import Outcome, Query
from batchrun.runtime import marks
from batchrun.runtime.answers import Answers
from batchrun.runtime.constraints import Constraints
from batchrun.runtime.generation import Generation
from batchrun.runtime.models.network import Cache, Network
from batchrun.runtime.models.single_file.owners_code import check_for_hybrid
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.pruning import Pruner
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.sampling import Noise
from batchrun.runtime.scheduler import Scheduler
from batchrun.runtime.tasks import Branch, Task


class Branches:
    def __init__(
        self,
        recipe: Recipe,
        renderer: Renderer,
        network: Network,
        scheduler: Scheduler[Branch],
        cache: Cache,
        pruner: Pruner | None,
    ) -> None:
        self.scheduler = scheduler
        self.unfinished: dict[int, Task] = {}
        self.finished: list[tuple[int, Outcome]] = []
        self.adapter_mark = marks.ADAPTED if recipe.placement else 0
        self._renderer, self._network, self._cache, self._pruner = renderer, network, cache, pruner
        self._placement = recipe.placement
        self._constraints = Constraints(renderer)
        self._answers = Answers(network, cache, recipe.options.execution, recipe.options.speculate is not None)

    def submit(self, ticket: int, key: tuple[str, str | None], query: Query) -> None:
        task = Task(ticket, key, query)
        try:
            prompts = self._renderer.render(query)
            self._check_room(query, max(prompts, key=lambda each: len(each.token_ids)))
            if query.choices:
                task.branches = [Branch(task, prompt) for prompt in prompts]
            else:
                task.branches = [self._writing_branch(task, prompts[0], sample) for sample in range(query.settings.n)]
        except RowError as error:
            self.finished.append((ticket, error))
            return
        self.unfinished[ticket], task.num_open = task, len(task.branches)
        for branch in task.branches:
            self._enter(branch)

    def marked(self, prompt: Prompt, written: list[int]) -> list[int]:
        adapted_from = {None: None, "full": 0, "question": prompt.prefix_length}[self._placement]
        return marks.marked_ids(prompt, adapted_from) + [token | self.adapter_mark for token in written]

    def extend(self, branch: Branch, token: int) -> None:
        branch.room -= 1
        for path in branch.paths:
            if self._pruner and not path.leaf.spare_slots:
                num_kept = self._pruner.num_kept(branch.paths[0].prompt_length)
                self._pruner.prune(path.leaf, path.prompt_length, num_kept, self._cache)
            self.scheduler.extend(path, token | self.adapter_mark)

    def go_on(self, branch: Branch, token: int) -> None:
        """With the token that its generation has just taken."""
        if branch.is_ahead:
            for path in branch.paths:
                self.scheduler.replace_newest(path, token | self.adapter_mark)
        elif branch.room:
            self.extend(branch, token)
        else:
            self._leave(branch)
            self._enter(branch)

    def end(self, branch: Branch, error: RowError | None = None) -> None:
        task = branch.task
        task.num_open, task.error = task.num_open - 1, task.error or error
        if task.error is None:
            self._answers.observe(branch)
        self._leave(branch)
        if task.num_open == 0:
            self.finished.append((task.ticket, task.error or self._answers.of(task)))
            del self.unfinished[task.ticket]
            task.branches.clear()  # They point back at it, and would keep its pictures until a collection.

    def _writing_branch(self, task: Task, prompt: Prompt, sample: int) -> Branch:
        settings = task.query.settings
        noise, constraint = Noise(settings.seed, *task.key, sample), self._constraints.new(settings)
        generation = Generation(self._renderer, settings, prompt, noise, constraint)
        if self._network.writes_itself:
            check_for_hybrid(settings)
            prompt = replace(prompt, writer=generation)
        return Branch(task, prompt, generation)

    def _enter(self, branch: Branch) -> None:
        """Adds its paths to the tree: at first, and again for every token once a sliding context is full."""
        prompt, settings = branch.prompt, branch.task.query.settings
        written = branch.generation.token_ids if branch.generation else []
        ids = self.marked(prompt, written)
        unguided = ids[len(prompt.token_ids) - 1 :] if settings.guidance != 1 else None
        branch.room = prompt.max_tokens - len(written) - 1
        if window := settings.window:
            ids, unguided = ids[-window:], unguided and unguided[-window:]
            branch.room = min(branch.room, window - len(ids))
        reserved = self._reserved(len(ids), branch.room)
        path = self.scheduler.add(branch, ids, reserved + 1, prompt, len(prompt.scored_ids) or 1, unguided)
        branch.paths = [path, path.companion] if path.companion else [path]

    def _leave(self, branch: Branch) -> None:
        if not branch.is_counted:
            branch.is_counted = True
            branch.task.prompt_tokens += branch.paths[0].prompt_length
            branch.task.reused_tokens += branch.paths[0].num_reused_tokens
        while branch.paths:
            self.scheduler.finish(branch.paths.pop())

    def _reserved(self, prompt_length: int, room: int) -> int:
        """Slots for the tokens that will be fed back."""
        return min(room, self._pruner.num_kept(prompt_length) + self._pruner.interval) if self._pruner else room

    def _check_room(self, query: Query, longest: Prompt) -> None:
        lengths = [len(longest.token_ids), *[1] * (query.settings.guidance != 1)]
        sizes = [length + self._reserved(lengths[0], longest.max_tokens - 1) for length in lengths]
        needed = sum(min(size, query.settings.window or size) for size in sizes)
        slots, states = self.scheduler.allocator.capacity, self.scheduler.states.capacity
        if needed > slots or 0 < states < len(lengths):
            enough, for_states = needed * self._network.slot_bytes, len(lengths) * self._network.state_bytes
            enough = 2 * max(enough, for_states) if for_states else enough
            problem = (
                f"it needs {needed} tokens of cache and there are {slots}; rerun with --retry-errors and a "
                f"--cache-size of at least {math.ceil(enough / 1e6)}MB"
            )
            raise RowError(ErrorCode.CACHE_TOO_SMALL, query.input_field, problem)
