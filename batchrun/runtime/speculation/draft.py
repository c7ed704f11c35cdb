"""A tree of draft tokens for one generation, and the interface of the drafters that fill it.

In speculative decoding, a "drafter" guesses the next tokens, and the "target" (the model being served) verifies them.
A node's parent is the token that it would follow. Siblings are alternatives, of which at most one is accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.scheduling.tree import ROOT

# The number of equal-width bins in which a drafter's probabilities are calibrated against its acceptance rate.
NUM_BINS = 10


class DraftNode(NamedTuple):
    """One draft token."""

    token: int
    parent: int  # An index in `Draft.nodes`, or ROOT for the newest token of the generation itself.
    probability: float  # The drafter's own estimate that this token follows its parent.
    accept_chance: float  # The calibrated probability that this token and all its ancestors are accepted.


def probability_bin(probability: float) -> int:
    """Return the index of the calibration bin that a probability falls into."""
    return min(int(probability * NUM_BINS), NUM_BINS - 1)


@dataclass
class Draft:
    """The tree of one generation's draft tokens in one step.

    A drafter may offer any number of nodes. The draft keeps those that are likely enough to be worth verifying.
    """

    # The maximum number of nodes that will be verified.
    size: int
    # `offer` rejects a node whose `accept_chance` is below this threshold.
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
        """Return the `count` likeliest of these nodes. Ties keep their order, so a parent precedes its child."""
        return sorted(indices, key=lambda index: -self.nodes[index].accept_chance)[:count]

    def trim(self) -> None:
        """Keep the `size` likeliest nodes, in depth-first order with the likeliest child first.

        Nodes get consecutive KV cache slots in this order. So if the likeliest path is accepted, nothing has to move.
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

    slot_bytes: int  # The bytes of KV cache that the drafter itself needs for each token.

    def start(self, num_slots: int, cache: Any) -> None:
        """Allocate the drafter's buffers. `cache` is the target's KV cache, which has `num_slots` slots."""

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        """Offer nodes to each draft. A `Branch` is one running generation.

        Do not rely on being asked for drafts in every step. `drafts` is empty while speculation is paused.
        """
