"""Grows trees of draft tokens with a draft network, one level in each of its forward passes.

The "target" is the model being served. A sequence's "tail" is the radix node that holds its newest token.

A draft network uses the target's radix tree and slot numbers, but has its own KV cache. It "catches up" with a
sequence, computing the tokens that it has not yet seen, only when a draft is requested. So it takes no time while the
batch is too large for speculation to help.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import DRAFTING, FIRST_STAGE, ROOT, RadixNode
from batchrun.runtime.speculation.draft import Draft
from batchrun.runtime.speculation.heads import WIDTH, top_tokens

# The maximum number of forward passes over draft tokens. A tree can be one level deeper than this, because its first
# level comes from the pass over real tokens.
_MAX_DRAFT_PASSES = 7
# The maximum number of real tokens in one forward pass while catching up.
_CATCH_UP_TOKENS = 1024


class DraftNetwork(Protocol):
    """A network that predicts the target's next token."""

    slot_bytes: int  # The bytes that its own KV cache needs for each token.

    def start(self, num_slots: int, cache: Any) -> None:
        """Allocate its KV cache. `cache` is the target's."""

    def forward(self, step: Step, parent_states: dict[RadixNode, Tensor]) -> Tensor:
        """Return the hidden states [logit rows, hidden] of `step.logit_rows`.

        In a step of draft tokens, `parent_states` has for each radix node the hidden state that proposed its token. In
        a step of real tokens it is empty.
        """

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits [rows, the draft network's vocabulary]."""

    def token_of(self, index: int) -> int:
        """Return the target's token id for a column of the logits."""


class SmallerModel:
    """A draft network that is a whole language model, with the same tokenizer as the target."""

    def __init__(self, decoder: Decoder, target_vocab_size: int) -> None:
        self.slot_bytes = decoder.slot_bytes
        self._decoder = decoder
        self._target_vocab_size = target_vocab_size

    def start(self, num_slots: int, cache: Any) -> None:
        self._cache = self._decoder.new_cache(num_slots, num_states=0)

    def forward(self, step: Step, parent_states: dict[RadixNode, Tensor]) -> Tensor:
        largest_id = self._decoder.config.vocab_size - 1  # The two models may pad their vocabularies differently.
        token_ids = step.token_ids & marks.ID_BITS  # Clear the flag bits that token ids carry in the radix tree.
        step.token_ids = token_ids.clip(max=largest_id)
        step.stage = FIRST_STAGE  # To the draft model, this is an ordinary pass.
        return self._decoder.forward(step, self._cache)

    def logits(self, states: Tensor) -> Tensor:
        return self._decoder.logits(states)[:, : self._target_vocab_size]

    def token_of(self, index: int) -> int:
        return index


class _Parent(NamedTuple):
    """A token in the deepest level of a tree so far, whose children are proposed next."""

    tree: "_GrowingTree"
    draft_index: int  # An index into `Draft.nodes`, or ROOT for the sequence's newest real token.
    radix_node: RadixNode


class _GrowingTree:
    """A draft under construction. Its tokens are computed in the reserved, unused slots of its sequence's tail."""

    def __init__(self, draft: Draft, tail: RadixNode) -> None:
        self.draft = draft
        self._free_slots = iter(tail.spare_slots)
        # For each draft node of the newest level: its parent's radix node, and the hidden state that proposed it.
        self.newest_level: dict[int, tuple[RadixNode, Tensor]] = {}

    def choose_parents(self, parent_states: dict[RadixNode, Tensor]) -> list[_Parent]:
        """Pick the likeliest nodes of the newest level to expand, and give each a radix node in a spare KV cache slot.

        The hidden state that proposed each of them is added to `parent_states`.
        """
        draft = self.draft
        # Only the `size` likeliest nodes are verified, and a child ranks below its parent.
        # So only the `size - 1` likeliest can have a child that is verified.
        possible_parents = set(draft.likeliest(range(len(draft.nodes)), draft.size - 1))
        candidates = sorted(possible_parents & self.newest_level.keys())

        parents = []
        # `zip` stops early if the spare slots run out.
        for index, slot in zip(draft.likeliest(candidates, WIDTH), self._free_slots, strict=False):
            proposing_node, state = self.newest_level[index]
            radix_node = proposing_node.draft_child(draft.nodes[index].token, slot)
            parent_states[radix_node] = state
            parents.append(_Parent(self, index, radix_node))
        self.newest_level = {}
        return parents


class TreeDrafter:
    """A drafter that grows all its trees by one level per forward pass, expanding the likeliest nodes."""

    def __init__(self, network: DraftNetwork) -> None:
        self.slot_bytes = network.slot_bytes
        self._network = network

    def start(self, num_slots: int, cache: Any) -> None:
        self._network.start(num_slots, cache)

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        if not drafts:
            return
        tails = [branch.path.tail for branch in drafts]
        trees = [_GrowingTree(draft, tail) for draft, tail in zip(drafts.values(), tails, strict=True)]
        roots = [_Parent(tree, ROOT, tail) for tree, tail in zip(trees, tails, strict=True)]
        self._offer_children(roots, self._catch_up(tails))

        for _ in range(_MAX_DRAFT_PASSES):
            parents = []
            parent_states: dict[RadixNode, Tensor] = {}
            for tree in trees:
                parents += tree.choose_parents(parent_states)
            if not parents:
                return
            radix_nodes = list(parent_states)
            states = self._compute(dict.fromkeys(radix_nodes, 1), read=radix_nodes, parent_states=parent_states)
            self._offer_children(parents, states)

    def _offer_children(self, parents: list[_Parent], states: Tensor) -> None:
        """Offer the likeliest tokens after each parent. `states` is [parents, hidden]."""
        all_columns, all_probabilities = top_tokens(self._network.logits(states), WIDTH)
        for parent, state, columns, probabilities in zip(parents, states, all_columns, all_probabilities, strict=True):
            tree = parent.tree
            for column, probability in zip(columns, probabilities, strict=True):
                index = tree.draft.offer(parent.draft_index, self._network.token_of(column), probability)
                if index is not None:
                    tree.newest_level[index] = (parent.radix_node, state)

    def _catch_up(self, tails: list[RadixNode]) -> Tensor:
        """Compute every token on these paths that the network has not seen. Return each tail's last hidden state."""
        nodes: dict[RadixNode, None] = {}  # An ordered set, with parents before their children.
        for tail in tails:
            top_down = reversed(list(tail.lineage()))
            nodes |= dict.fromkeys(top_down)

        tail_set = set(tails)
        tail_states: dict[RadixNode, Tensor] = {}
        while len(tail_states) < len(tails):
            num_to_compute = {}
            completed_tails = []
            budget = _CATCH_UP_TOKENS
            for node in nodes:
                num_missing = len(node.tokens) - node.num_computed[DRAFTING]
                count = min(num_missing, budget)
                if count <= 0:
                    continue
                num_to_compute[node] = count
                budget -= count
                if node in tail_set and count == num_missing:
                    completed_tails.append(node)
            states = self._compute(num_to_compute, read=completed_tails, parent_states={})
            tail_states.update(zip(completed_tails, states, strict=True))
        return torch.stack([tail_states[tail] for tail in tails])

    def _compute(
        self, num_to_compute: dict[RadixNode, int], read: list[RadixNode], parent_states: dict[RadixNode, Tensor]
    ) -> Tensor:
        """Run the network over the next tokens of some radix nodes. Return the last state of each node in `read`."""
        step = lay_out(num_to_compute, dict.fromkeys(read, 1), DRAFTING)
        for node, count in num_to_compute.items():
            node.num_computed[DRAFTING] += count
        return self._network.forward(step, parent_states)
