"""The radix tree, through which sequences share the KV cache of their common prefixes.

A `RadixNode` holds some consecutive tokens, and a sequence is a path down from the root. Two questions about
one document look like this:

    root -- [the document] -+- [question 1] -- [its last token, and room to generate]
                            +- [question 2] -- [its last token, and room to generate]

A prompt enters the tree when it starts to wait, before it has any slots, so the tree is also the waiting queue. A node
is "placed", which means that it gets a contiguous range of KV cache slots, when the first sequence through it is
admitted. It is computed once, and is freed when the last sequence through it ends.

Shareable nodes are listed in their parent's `branches`. The nodes at the end of a sequence are private: they know their
parent, but no other prompt can find them.

A "draft token" is a guess made by speculative decoding. "Pruning" drops generated tokens from the KV cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

# A token is computed in up to three stages. Most jobs have only the first.
FIRST_STAGE = 0  # The layers up to the model's early exit, or all of them if it has none.
AFTER_EXIT = 1  # The layers after the early exit.
DRAFTING = 2  # The draft network of speculative decoding.
NUM_STAGES = 3

# As the parent of a draft token, this stands for the newest real token.
ROOT = -1


def common_prefix_length(left: Sequence[object], right: Sequence[object]) -> int:
    """Return the length of the common prefix. It is found by bisection, because slices compare at C speed."""
    low = 0
    high = min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(eq=False, slots=True)
class RadixNode:
    """Consecutive tokens that follow the parent's, and lie in adjacent KV cache slots once placed."""

    parent: "RadixNode | None"
    # The position of its first token in the sequence.
    position: int
    tokens: list[int]
    # How many slots it needs: for its tokens, and for some that are still to be generated.
    size: int
    # The prompt object of one sequence through this node, for models that need more than token ids (pictures, say).
    # Any of those sequences will do, since their prompts are the same up to here.
    origin: Any = None
    # Its first slot in the KV cache, or None until it is placed.
    slot: int | None = None
    # The slot of its recurrent state, which is the state after its last computed token.
    state: int | None = None
    # How many of its tokens each stage has computed.
    num_computed: list[int] = field(default_factory=lambda: [0] * NUM_STAGES)
    # A reference count: the number of unfinished sequences, and of prefixes kept in the cache, that include this node.
    num_users: int = 0
    # The number of those sequences that are running.
    num_running: int = 0
    # The children that can be shared, by their first token.
    branches: dict[int, "RadixNode"] = field(default_factory=dict)
    # The children that lead to a sequence not yet admitted, as an ordered set.
    waiting: dict["RadixNode", None] = field(default_factory=dict)
    # The number of tokens that pruning has removed from it. They still count in the positions of later tokens.
    num_pruned: int = 0
    # True if no token will ever follow this node, so its final recurrent state need not be saved.
    ends_path: bool = False

    @property
    def end(self) -> int:
        """The position of the next token."""
        return self.position + self.num_pruned + len(self.tokens)

    @property
    def spare_slots(self) -> range:
        """The slots that are reserved for tokens still to be generated."""
        assert self.slot is not None
        return range(self.slot + len(self.tokens), self.slot + self.size)

    @property
    def is_shareable(self) -> bool:
        """Whether a new prompt can find this node among its parent's branches."""
        if self.parent is None or not self.tokens:
            return False
        return self.parent.branches.get(self.tokens[0]) is self

    def lineage(self) -> Iterator["RadixNode"]:
        """Yield this node and then its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def slots_before(self, position: int) -> list[int]:
        """Return the slots of this node's path, from its start up to `position`."""
        ranges = []
        for node in self.lineage():
            assert node.slot is not None
            num_slots = min(node.size, position - node.position)
            ranges.append(range(node.slot, node.slot + num_slots))
            position = min(position, node.position)
        return list(chain.from_iterable(reversed(ranges)))

    def insert(
        self, tokens: list[int], origin: Any, on_split: Callable[["RadixNode"], None]
    ) -> tuple["RadixNode", int]:
        """Find or make the path of `tokens` below this node. Return its last node, and how many tokens were new.

        If a node that a running sequence uses is split, `on_split` is called with the first of its two parts.
        """
        node = self
        while tokens:
            child = node.branches.get(tokens[0])
            if child is None:
                return node._add_branch(tokens, origin), len(tokens)

            num_shared = common_prefix_length(child.tokens, tokens)
            if num_shared >= child.size:
                node = child
            elif child.state is not None:
                # Splitting needs the recurrent state at the split point, and a state cannot be rolled back. So a new
                # node replaces the child in `branches`. Sequences that already use the child keep it.
                return node._add_branch(tokens, origin), len(tokens)
            else:
                node = child.split(num_shared)
                if node.num_running:
                    on_split(node)
            tokens = tokens[num_shared:]
        return node, 0

    def split(self, count: int) -> "RadixNode":
        """Move the first `count` slots and their tokens into a new parent, and return it. `self` keeps its children."""
        parent = self.parent
        assert parent is not None
        assert 0 < count < self.size
        head = RadixNode(
            parent=parent,
            position=self.position,
            tokens=self.tokens[:count],
            size=count,
            origin=self.origin,
            slot=self.slot,
            num_computed=[min(count, computed) for computed in self.num_computed],
            num_users=self.num_users,
            num_running=self.num_running,
        )

        # The head takes this node's place under the parent, both in `branches` and in the `waiting` order.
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

    def draft_child(self, token: int, slot: int, state: int | None = None) -> "RadixNode":
        """Return a temporary child that holds one draft token for one step. It is not added to `branches`."""
        return RadixNode(
            parent=self, position=self.end, tokens=[token], size=1, origin=self.origin, slot=slot, state=state
        )

    def adopt(self, places: list[int], tokens: list[int]) -> list[tuple[int, int]]:
        """Append accepted draft tokens. `tokens[i]` was computed in the slot `spare_slots[places[i]]`.

        Return the moves (from slot, to slot) that make their keys and values contiguous.
        """
        first_spare = self.spare_slots.start
        self.tokens += tokens
        self.num_computed[FIRST_STAGE] += len(tokens)
        moves = []
        for final_place, place in enumerate(places):
            if place != final_place:
                moves.append((first_spare + place, first_spare + final_place))
        return moves

    def shorten(self, count: int) -> "RadixNode":
        """Drop the last `count` computed tokens of this node's path, after pruning. Return the last non-empty node."""
        end = self.end
        node = self
        while count >= len(node.tokens) and node.parent:
            count -= len(node.tokens)
            node.tokens = []
            node.num_pruned = 0
            node.num_computed[FIRST_STAGE] = 0
            node = node.parent

        del node.tokens[len(node.tokens) - count :]
        # Set `num_pruned` so that `node.end` equals the old end, and the next token keeps its position.
        node.num_pruned = end - node.position - len(node.tokens)
        node.num_computed[FIRST_STAGE] = len(node.tokens)
        return node

    def _add_branch(self, tokens: list[int], origin: Any) -> "RadixNode":
        """Add a shareable child, in place of any that starts with the same token."""
        child = RadixNode(
            parent=self, position=self.position + self.size, tokens=tokens, size=len(tokens), origin=origin
        )
        self.branches[tokens[0]] = child
        return child
