"""Decides what each step computes. Plain Python on token ids and counts."""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from batchrun.runtime.slots import SlotAllocator
from batchrun.runtime.step import Step, lay_out
from batchrun.runtime.tree import Run

Task = TypeVar("Task")


@dataclass(eq=False, slots=True)
class Sequence(Generic[Task]):
    """A path through the tree.

    It ends in a private run that starts at the prompt's last token. That token is never shared, so its logits are
    there to be read even when the whole prompt is already cached.
    """

    task: Task
    leaf: Run
    prompt_length: int
    num_new_tokens: int  # Prompt tokens that the tree lacked when the sequence was added.
    num_reused_tokens: int = 0
    tail: Run | None = None  # The run of the newest token: the leaf, or a piece split off it in a fragmented cache.


class Scheduler(Generic[Task]):
    """Continuous batching with chunked prefill.

    Sequences are admitted depth first, so those that share a prefix run together and it is freed when the last one
    ends. Admission reserves all the slots that a sequence can need, so a running sequence is never preempted.
    """

    def __init__(self, cache_slots: int, step_tokens: int, max_batch: int, share: bool = True) -> None:
        self.allocator = SlotAllocator(cache_slots)
        self.step_tokens = step_tokens
        self.max_batch = max_batch
        self.share = share
        self.num_waiting_tokens = 0
        self._root = Run(None, 0, [], 0)
        self._waiting: dict[Run, Sequence[Task]] = {}
        self._prefilling: deque[Sequence[Task]] = deque()
        self._decoding: dict[Sequence[Task], None] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._prefilling or self._decoding)

    @staticmethod
    def slots_needed(prompt_length: int, max_tokens: int) -> int:
        return prompt_length + max_tokens - 1  # The last generated token is never fed back.

    def add(self, task: Task, prompt: list[int], max_tokens: int) -> None:
        if self.slots_needed(len(prompt), max_tokens) > self.allocator.capacity:
            raise ValueError("the sequence is larger than the cache")
        num_shareable = len(prompt) - 1 if self.share else 0
        parent, num_new = self._root.insert(prompt[:num_shareable])
        private = prompt[num_shareable:]
        leaf = Run(parent, num_shareable, private, self.slots_needed(len(private), max_tokens))
        for run in leaf.lineage():
            assert run.parent is not None
            run.num_users += 1
            run.parent.waiting[run] = None
        self._waiting[leaf] = Sequence(task, leaf, len(prompt), num_new + len(private))
        self.num_waiting_tokens += num_new + len(private)

    def schedule(self) -> tuple[Step, list[Sequence[Task]]]:
        """The next step, and the sequences whose logits it gives. Each of those must be extended or finished."""
        ready = list(self._decoding)
        work = {sequence.tail: 1 for sequence in ready if sequence.tail is not None}
        budget = max(self.step_tokens - len(ready), 1)
        while budget > 0 and (self._prefilling or self._admit()):
            sequence = self._prefilling[0]
            for run in reversed(list(sequence.leaf.lineage())):
                missing = len(run.tokens) - run.num_computed - work.get(run, 0)
                if missing > 0:
                    count = min(missing, budget)
                    if count > 0:
                        work[run] = work.get(run, 0) + count
                        budget -= count
                    if count < missing:
                        break
            else:
                ready.append(self._prefilling.popleft())
                self._decoding[sequence] = None
        step = lay_out(self._root, work, [sequence.tail for sequence in ready if sequence.tail is not None])
        for run, count in work.items():
            run.num_computed += count
        return step, ready

    def extend(self, sequence: Sequence[Task], token: int) -> None:
        tail = sequence.tail
        assert tail is not None
        if len(tail.tokens) == tail.size:
            tail = sequence.tail = next(run for run in sequence.leaf.lineage() if run.parent is tail)
        tail.tokens.append(token)

    def finish(self, sequence: Sequence[Task]) -> None:
        del self._decoding[sequence]
        for run in sequence.leaf.lineage():
            run.num_users -= 1
            if run.num_users == 0:
                self._release(run)
                if run.parent is not None and run.is_shareable:
                    del run.parent.branches[run.tokens[0]]

    def _admit(self) -> bool:
        if not self._waiting or len(self._decoding) >= self.max_batch:
            return False
        leaf = self._root
        while leaf.waiting:
            leaf = next(iter(leaf.waiting))
        homeless = [run for run in leaf.lineage() if run.slot is None]
        needed = sum(run.size for run in homeless)
        if needed > self.allocator.num_free:
            if self._decoding:
                return False
            self._evict_all_but(set(leaf.lineage()))

        sequence = self._waiting.pop(leaf)
        self.num_waiting_tokens -= sequence.num_new_tokens
        sequence.num_reused_tokens = homeless[-1].position
        for run in leaf.lineage():
            if run.parent is not None and not run.waiting:
                del run.parent.waiting[run]
        for run in reversed(homeless):
            needed = self._place(run, needed)
        sequence.tail = next(run for run in leaf.lineage() if run.tokens)
        self._prefilling.append(sequence)
        return True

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
        run.slot, run.num_computed = None, 0
