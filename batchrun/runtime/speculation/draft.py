"""A tree of guessed tokens, and what makes one."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.scheduling.tree import ROOT

GRADES = 10


class Node(NamedTuple):
    token: int
    parent: int  # ROOT stands for the newest token of the generation itself.
    claim: float  # The drafter's probability that it follows its parent.
    chance: float  # That it will be accepted, going by how such claims have fared.


def grade(claim: float) -> int:
    return min(int(claim * GRADES), GRADES - 1)


@dataclass
class Draft:
    """A drafter may offer any number of nodes. It keeps those that are likely enough to pay for their row."""

    size: int  # The most nodes that will be verified.
    least_chance: float = 0.0
    trust: list[float] = field(default_factory=lambda: [1.0] * GRADES)  # By grade: a factor on claims.
    nodes: list[Node] = field(default_factory=list)
    state: Tensor | None = None  # The row that the newest token was drawn from.
    accepted: list[int] = field(default_factory=list)  # Its nodes so far.

    def offer(self, parent: int, token: int, claim: float) -> int | None:
        """The node's index, if it is kept."""
        chance = min(claim * self.trust[grade(claim)], 1.0) * (1.0 if parent == ROOT else self.nodes[parent].chance)
        if not chance >= self.least_chance:
            return None
        self.nodes.append(Node(token, parent, claim, chance))
        return len(self.nodes) - 1

    def likeliest(self, indices: list[int] | range, count: int) -> list[int]:
        """Among equals the earlier wins, so a parent is never ranked after its child."""
        return sorted(indices, key=lambda index: -self.nodes[index].chance)[:count]

    def trim(self) -> None:
        """To its size, and depth first, so that the likeliest path lies in the slots where it will stay."""
        children: dict[int, list[int]] = {}
        for index in self.likeliest(range(len(self.nodes)), self.size):
            children.setdefault(self.nodes[index].parent, []).append(index)
        kept: list[Node] = []
        stack = [(index, ROOT) for index in reversed(children.get(ROOT, []))]
        while stack:
            index, parent = stack.pop()
            stack += [(child, len(kept)) for child in reversed(children.get(index, []))]
            kept.append(self.nodes[index]._replace(parent=parent))
        self.nodes = kept

    def child(self, parent: int, token: int) -> int | None:
        return next((at for at, node in enumerate(self.nodes) if node.parent == parent and node.token == token), None)


class Drafter(Protocol):
    slot_bytes: int  # What it adds to each slot of the cache.

    def start(self, num_slots: int, cache: Any) -> None:
        """Once the size of the target's cache is known."""

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        """Offers nodes to each draft. It is not called in every step, and with no drafts when it is given a rest."""
