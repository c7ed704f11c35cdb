"""The token tree: sequences that start alike share the runs near the root."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

# The layers up to a model's early exit, those after it, and a draft network's. Most jobs have only the first.
NUM_STAGES, DRAFTING = 3, 2
ROOT = -1  # As the parent of a guessed token: the newest real one.


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    """Length of the common prefix, by bisection, because slices compare at C speed."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(eq=False, slots=True)
class Run:
    """Consecutive tokens that follow the parent's, and that lie in adjacent cache slots once they have any."""

    parent: "Run | None"
    position: int
    tokens: list[int]
    size: int  # Its slots: for the tokens, and for some that are still to be generated.
    origin: Any = None  # The prompt of a sequence through this run, if a network needs it. All agree up to here.
    slot: int | None = None
    state: int | None = None  # The slot of its recurrent state, which is that after its last computed token.
    num_computed: list[int] = field(default_factory=lambda: [0] * NUM_STAGES)
    num_users: int = 0  # Unfinished sequences that pass through this run.
    num_running: int = 0  # Those of them that have been admitted.
    branches: dict[int, "Run"] = field(default_factory=dict)  # Children that can be shared, by first token.
    waiting: dict["Run", None] = field(default_factory=dict)  # Children that lead to a sequence not yet admitted.
    num_pruned: int = 0  # Tokens that have left it. They still count in the positions of later ones.
    ends_path: bool = False  # No token will follow its last.

    @property
    def end(self) -> int:
        """The position of the next token."""
        return self.position + self.num_pruned + len(self.tokens)

    @property
    def spare_slots(self) -> range:
        """Reserved for tokens that are still to be generated."""
        assert self.slot is not None
        return range(self.slot + len(self.tokens), self.slot + self.size)

    def guess(self, token: int, slot: int, state: int | None = None) -> "Run":
        """A child for one step, in a spare slot. The tree does not know of it."""
        return Run(self, self.end, [token], 1, self.origin, slot, state)

    def adopt(self, places: list[int], tokens: list[int]) -> list[tuple[int, int]]:
        """Appends computed guesses, from these places among the spare slots. Returns the slots' moves: from, to."""
        first = self.spare_slots.start
        self.tokens += tokens
        self.num_computed[0] += len(tokens)
        return [(first + place, first + at) for at, place in enumerate(places) if place != at]

    def shorten(self, count: int) -> "Run":
        """Takes `count` computed tokens off the end of its path. Returns the run that then holds the last one."""
        run, end = self, self.end
        while count >= len(run.tokens) and run.parent:
            count -= len(run.tokens)
            run.tokens, run.num_pruned, run.num_computed[0], run = [], 0, 0, run.parent
        del run.tokens[len(run.tokens) - count :]
        run.num_pruned, run.num_computed[0] = end - run.position - len(run.tokens), len(run.tokens)
        return run

    def lineage(self) -> Iterator["Run"]:
        """This run and its ancestors, without the root."""
        run = self
        while run.parent is not None:
            yield run
            run = run.parent

    def slots_before(self, position: int) -> list[int]:
        """The slots of this run's path, from its start up to `position`."""
        ranges = []
        for run in self.lineage():
            assert run.slot is not None
            ranges.append(range(run.slot, run.slot + min(run.size, position - run.position)))
            position = min(position, run.position)
        return list(chain.from_iterable(reversed(ranges)))

    def split(self, count: int) -> "Run":
        """Moves the first `count` slots' worth into a new parent, and returns that. Children are not disturbed."""
        parent = self.parent
        assert parent is not None and 0 < count < self.size
        head = Run(parent, self.position, self.tokens[:count], count, self.origin, self.slot)
        head.num_computed = [min(count, computed) for computed in self.num_computed]
        head.num_users, head.num_running = self.num_users, self.num_running
        if self.is_shareable:
            parent.branches[self.tokens[0]] = head
            head.branches[self.tokens[count]] = self
        if self in parent.waiting:
            parent.waiting = {head if child is self else child: None for child in parent.waiting}
            head.waiting[self] = None
        self.parent = head
        self.position += count
        self.tokens = self.tokens[count:]
        self.size -= count
        self.num_computed = [max(computed - count, 0) for computed in self.num_computed]
        if self.slot is not None:
            self.slot += count
        return head

    @property
    def is_shareable(self) -> bool:
        return self.parent is not None and bool(self.tokens) and self.parent.branches.get(self.tokens[0]) is self

    def insert(self, tokens: list[int], origin: Any, on_split: Callable[["Run"], None]) -> tuple["Run", int]:
        """Finds or makes the path of `tokens` below this run. Returns its last run and how many tokens were new.

        `on_split` gets the first part of a run that is split while a sequence is running through it.
        A recurrent state cannot be wound back, so a run that has one is not split: a new run takes over as the branch.
        """
        run = self
        while tokens:
            child = run.branches.get(tokens[0])
            shared = common_length(child.tokens, tokens) if child else 0
            if child is None or (shared < child.size and child.state is not None):
                child = run.branches[tokens[0]] = Run(run, run.position + run.size, tokens, len(tokens), origin)
                return child, len(tokens)
            run = child.split(shared) if shared < child.size else child
            if run is not child and run.num_running:
                on_split(run)
            tokens = tokens[shared:]
        return run, 0
