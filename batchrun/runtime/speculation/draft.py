"""A tree of draft tokens for one generation, and the interface of the drafters that fill it.

A node's parent is the token that it would follow. Siblings are alternatives, of which at most one is accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.scheduling.tree import ROOT

# A drafter's probabilities are calibrated in so many bins of equal width.
NUM_BINS = 10


class DraftNode(NamedTuple):
    """One draft token."""

    token: int
    parent: int  # An index in `Draft.nodes`, or ROOT for the newest token of the generation itself.
    probability: float  # The drafter's own estimate that this token follows its parent.
    accept_chance: float  # The calibrated probability that it will be accepted, and all its ancestors too.


def probability_bin(probability: float) -> int:
    """Return the index of the calibration bin that a probability falls into."""
    return min(int(probability * NUM_BINS), NUM_BINS - 1)


@dataclass
class Draft:
    """The tree of one generation's draft tokens in one step.

    A drafter may offer any number of nodes. The draft keeps those that are likely enough to be worth verifying.
    """

    # The most nodes that will be verified.
    size: int
    least_accept_chance: float = 0.0
    # For each bin, the factor that turns the drafter's probability into an observed rate of acceptance.
    calibration: list[float] = field(default_factory=lambda: [1.0] * NUM_BINS)
    nodes: list[DraftNode] = field(default_factory=list)
    # [hidden]: the target's final hidden state, from which the newest token was drawn.
    hidden_state: Tensor | None = None
    # The indices of the nodes that verification has accepted so far.
    accepted: list[int] = field(default_factory=list)

    def offer(self, parent: int, token: int, probability: float) -> int | None:
        """Add a node if it is likely enough, and return its index. Otherwise return None."""
        calibrated = min(probability * self.calibration[probability_bin(probability)], 1.0)
        parent_chance = 1.0 if parent == ROOT else self.nodes[parent].accept_chance
        accept_chance = calibrated * parent_chance
        if accept_chance >= self.least_accept_chance:
            self.nodes.append(DraftNode(token, parent, probability, accept_chance))
            return len(self.nodes) - 1
        return None

    def likeliest(self, indices: Sequence[int], count: int) -> list[int]:
        """Return the `count` likeliest of these nodes. Of equals the earlier wins, so a parent precedes its child."""
        return sorted(indices, key=lambda index: -self.nodes[index].accept_chance)[:count]

    def trim(self) -> None:
        """Keep the `size` likeliest nodes, in depth-first order with the likeliest child first.

        So the likeliest path lies in the KV cache slots where it will stay if it is accepted.
        """
        children: dict[int, list[int]] = {}
        for index in self.likeliest(range(len(self.nodes)), self.size):
            children.setdefault(self.nodes[index].parent, []).append(index)

        kept: list[DraftNode] = []
        # Each entry is a node's old index, and its parent's new one.
        stack = [(index, ROOT) for index in reversed(children.get(ROOT, []))]
        while stack:
            old_index, new_parent = stack.pop()
            new_index = len(kept)
            kept.append(self.nodes[old_index]._replace(parent=new_parent))
            for child in reversed(children.get(old_index, [])):
                stack.append((child, new_index))
        self.nodes = kept

    def child(self, parent: int, token: int) -> int | None:
        """Return the index of the parent's child that holds this token, if there is one."""
        for index, node in enumerate(self.nodes):
            if node.parent == parent and node.token == token:
                return index
        return None


class Drafter(Protocol):
    """Proposes draft tokens."""

    slot_bytes: int  # What it adds to each slot of the KV cache.

    def start(self, num_slots: int, cache: Any) -> None:
        """Allocate what it needs, once the target's KV cache exists."""

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        """Offer nodes to each draft. This is not called in every step, and it gets no drafts when it is to rest."""
