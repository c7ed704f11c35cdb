"""Decides what each step computes. Plain Python on token ids and counts."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from batchrun.runtime.slots import SlotAllocator
from batchrun.runtime.step import Step, lay_out
from batchrun.runtime.tree import NUM_STAGES, ROOT, Run

Task = TypeVar("Task")


@dataclass(eq=False, slots=True)
class Sequence(Generic[Task]):
    """A path through the tree.

    It ends in a private run that starts at the first token whose logits are read: the prompt's last, as a rule. Those
    tokens are never shared, so their logits are there even when the whole prompt is already cached.
    """

    task: Task
    leaf: Run
    prompt_length: int
    num_new_tokens: int  # Prompt tokens that the tree lacked when the sequence was added.
    num_read: int = 1  # The last tokens, whose logits are read. One step takes them all.
    companion: "Sequence[Task] | None" = None  # Shares nothing, and is admitted at the same time.
    num_reused_tokens: int = 0
    tail: Run | None = None  # The run of the newest token: the leaf, or a piece split off it in a fragmented cache.
    is_finished: bool = False
    # Tokens to try after the newest, each with its parent's index. The next step reads their logits too.
    guesses: list[tuple[int, int]] = field(default_factory=list)

    def prompt_slots(self) -> list[int]:
        return self.leaf.slots_before(self.prompt_length)


def _newest_and_guesses(sequence: Sequence[Task]) -> list[Run]:
    assert sequence.tail is not None
    runs = [sequence.tail]
    for (token, parent), slot in (
        zip(sequence.guesses, sequence.tail.spare_slots, strict=False) if sequence.guesses else ()
    ):
        runs.append(runs[parent - ROOT].guess(token, slot))
    return runs


class Scheduler(Generic[Task]):
    """Continuous batching with chunked prefill.

    Sequences are admitted depth first, so those that share a prefix run together and it is freed when the last one
    ends. Admission reserves all the slots that a sequence can need, so a running sequence is never preempted.

    With `num_states`, each placed run also holds one recurrent state, from which its children fork.
    """

    def __init__(
        self,
        cache_slots: int,
        step_tokens: int,
        max_batch: int,
        share: bool = True,
        num_states: int = 0,
        whole_runs: bool = False,
    ) -> None:
        self.allocator = SlotAllocator(cache_slots)
        self.states = SlotAllocator(num_states)
        self.step_tokens = step_tokens
        self.max_batch = max_batch
        self.share = share
        self.whole_runs = whole_runs or num_states > 0  # Whether no run may be split over gaps.
        self.num_waiting_tokens = 0
        self._root = Run(None, 0, [], 0)
        self._waiting: dict[Run, Sequence[Task]] = {}
        self._prefilling: list[deque[Sequence[Task]]] = [deque() for _ in range(NUM_STAGES)]
        self._decoding: list[Sequence[Task]] = []
        self._num_running = 0

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._num_running)

    @property
    def decoding(self) -> list[Sequence[Task]]:
        """Those that have a new token for the next step."""
        return [each for each in self._decoding if not each.is_finished]

    def emptied(self, shrink: int = 1) -> "Scheduler[Task]":
        """An empty scheduler over the same cache, with steps that are smaller by that factor."""
        sizes = self.step_tokens // shrink, max(self.max_batch // shrink, 1)
        return Scheduler(self.allocator.capacity, *sizes, self.share, self.states.capacity, self.whole_runs)

    @staticmethod
    def slots_needed(prompt_length: int, max_tokens: int) -> int:
        return prompt_length + max_tokens - 1  # The last generated token is never fed back.

    def add(
        self,
        task: Task,
        prompt: list[int],
        max_tokens: int,
        origin: Any = None,
        num_read: int = 1,
        companion: list[int] | None = None,
    ) -> Sequence[Task]:
        needed = [self.slots_needed(len(each), max_tokens) for each in (prompt, companion) if each]
        if sum(needed) > self.allocator.capacity:
            raise ValueError("the sequence is larger than the cache")
        num_shareable = len(prompt) - num_read if self.share else 0
        parent, num_new = self._root.insert(prompt[:num_shareable], origin)
        private = prompt[num_shareable:]
        leaf = Run(parent, num_shareable, private, self.slots_needed(len(private), max_tokens), origin)
        for run in leaf.lineage():
            assert run.parent is not None
            run.num_users += 1
            run.parent.waiting[run] = None
        sequence = self._waiting[leaf] = Sequence(task, leaf, len(prompt), num_new + len(private), num_read)
        if companion:
            sequence.companion = Sequence(
                task, Run(self._root, 0, companion, needed[1], num_users=1), len(companion), 0
            )
        self.num_waiting_tokens += num_new + len(private)
        return sequence

    def schedule(self) -> tuple[Step, list[Sequence[Task]]]:
        """The next step, and the sequences whose end it reaches. Each must then be extended, deepened or finished.

        The step is empty if all that could run are still waiting for that.
        """
        stage = 1 if self._prefilling[1] else 0
        prefilling = self._prefilling[stage]
        ready: list[Sequence[Task]] = []
        if stage == 0:
            ready, self._decoding = self.decoding, []
        work = {run: 1 for sequence in ready for run in _newest_and_guesses(sequence)}
        read, budget = dict(work), max(self.step_tokens - len(work), 1)
        while budget > 0 and (prefilling or (stage == 0 and self._admit())):
            first_read = prefilling[0].prompt_length - prefilling[0].num_read
            for run in reversed(list(prefilling[0].leaf.lineage())):
                done = run.num_computed[stage] + work.get(run, 0)
                if (missing := len(run.tokens) - done) > 0:
                    count = min(missing, max(budget, 0))
                    if prefilling[0].num_read > 1 and run.position + done + count > first_read:
                        count = missing
                    if count > 0:
                        work[run] = work.get(run, 0) + count
                        budget -= count
                    if count < missing:
                        break
            else:
                ready.append(sequence := prefilling.popleft())
                read[_newest_and_guesses(sequence)[0]] = sequence.num_read
        step = lay_out(self._root, work, read, stage)
        for run, count in work.items():
            run.num_computed[stage] += count
        return step, ready

    def extend(self, sequence: Sequence[Task], token: int) -> None:
        tail = sequence.tail
        assert tail is not None
        if len(tail.tokens) == tail.size:
            tail = sequence.tail = next(run for run in sequence.leaf.lineage() if run.parent is tail)
        tail.tokens.append(token)
        self._decoding.append(sequence)

    def replace_newest(self, sequence: Sequence[Task], token: int) -> None:
        """For a sequence that was extended before its token was known."""
        assert sequence.tail is not None
        sequence.tail.tokens[-1] = token

    def deepen(self, sequence: Sequence[Task]) -> None:
        """Takes its tokens through the second stage too: those that no other sequence has taken there."""
        self._prefilling[1].append(sequence)

    def finish(self, sequence: Sequence[Task]) -> None:
        """Its slots are free at once, even if a step that writes them is under way: a device works in order."""
        sequence.is_finished = True
        self._num_running -= 1
        for run in sequence.leaf.lineage():
            self._leave(run)

    def _leave(self, run: Run) -> None:
        run.num_users -= 1
        if run.num_users == 0:
            self._release(run)
            if run.parent is not None and run.is_shareable:
                del run.parent.branches[run.tokens[0]]

    def _admit(self) -> bool:
        if not self._waiting or self._num_running >= self.max_batch:
            return False
        leaf = self._root
        while leaf.waiting:
            leaf = next(iter(leaf.waiting))
        sequence = self._waiting[leaf]
        together = [sequence, sequence.companion] if sequence.companion else [sequence]
        if self.states.capacity:
            self._save_states(leaf, self.states.capacity - len(together) + 1)
        if not self._has_room_for(together):
            if self._num_running:
                return False
            self._evict_all_but(set(leaf.lineage()))
            if not self._has_room_for(together):
                self._evict_all_but(set())

        del self._waiting[leaf]
        self.num_waiting_tokens -= sequence.num_new_tokens
        for run in leaf.lineage():
            if run.parent is not None and not run.waiting:
                del run.parent.waiting[run]
        for each in together:
            self._start(each)
        return True

    def _start(self, sequence: Sequence[Task]) -> None:
        homeless = [run for run in sequence.leaf.lineage() if run.slot is None]
        needed = sum(run.size for run in homeless)
        sequence.num_reused_tokens = homeless[-1].position
        for run in reversed(homeless):
            needed = self._place(run, needed)
            if self.states.capacity:
                run.state, _ = self.states.take(1)
        sequence.tail = next(run for run in sequence.leaf.lineage() if run.tokens)
        self._prefilling[0].append(sequence)
        self._num_running += 1

    def _has_room_for(self, sequences: list[Sequence[Task]]) -> bool:
        sizes = [run.size for each in sequences for run in each.leaf.lineage() if run.slot is None]
        has_states = not self.states.capacity or len(sizes) <= self.states.num_free
        return has_states and sum(sizes) <= (self.allocator.largest_gap if self.whole_runs else self.allocator.num_free)

    def _save_states(self, leaf: Run, most: int) -> None:
        """The next leaf takes in the runs that only it uses, and shared ones too if its path would never fit."""
        while (parent := leaf.parent) and (above := parent.parent):
            is_own = parent.num_users == 1 and parent.slot is None
            if not is_own and len(list(leaf.lineage())) <= most:
                return
            del parent.waiting[leaf]
            if not parent.waiting:
                del above.waiting[parent]
            above.waiting = {leaf: None} | above.waiting
            self._leave(parent)
            leaf.parent, leaf.position = above, parent.position
            leaf.tokens, leaf.size = parent.tokens + leaf.tokens, parent.size + leaf.size

    def _place(self, run: Run, needed: int) -> int:
        """Gives the run slots, splitting it over several gaps if it must. Returns what its path still needs."""
        while run.slot is None:
            start, taken = self.allocator.take(run.size, room_for=needed)
            (run.split(taken) if taken < run.size else run).slot = start
            needed -= taken
        return needed

    def _evict_all_but(self, kept: set[Run]) -> None:
        """Drops prefixes held for waiting sequences, which will compute them again. Nothing may be running."""
        stack = list(self._root.waiting)
        while stack:
            run = stack.pop()
            stack += run.waiting
            if run not in kept:
                self._release(run)

    def _release(self, run: Run) -> None:
        if run.slot is not None:
            self.allocator.give_back(run.slot, run.size)
        if run.state is not None:
            self.states.give_back(run.state, 1)
        run.slot, run.state, run.num_computed = None, None, [0] * NUM_STAGES
