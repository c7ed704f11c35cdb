"""Drafters that are networks. They follow the target's tree, in a cache of their own that has the same slots.

They catch up only when they are asked for a draft, so they cost nothing while the batch is full.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import DRAFTING, ROOT, Run
from batchrun.runtime.speculation.draft import Draft
from batchrun.runtime.speculation.heads import WIDTH, best_guesses

_ROUNDS = 7
_CATCH_UP_TOKENS = 1024


class DraftNetwork(Protocol):
    slot_bytes: int

    def start(self, num_slots: int, cache: Any) -> None: ...

    def forward(self, step: Step, handed_on: dict[Run, Tensor]) -> Tensor:
        """A state for each of `step.logit_rows`. For a run of a guessed token, `handed_on` has its parent's."""

    def logits(self, states: Tensor) -> Tensor: ...

    def token_of(self, index: int) -> int:
        """The target's id for a place in the logits."""


class SmallerModel:
    def __init__(self, decoder: Decoder, target_vocab_size: int) -> None:
        self._decoder, self.slot_bytes, self._vocab_size = decoder, decoder.slot_bytes, target_vocab_size

    def start(self, num_slots: int, cache: Any) -> None:
        self._cache = self._decoder.new_cache(num_slots, 0)

    def forward(self, step: Step, handed_on: dict[Run, Tensor]) -> Tensor:
        last = self._decoder.config.vocab_size - 1  # The two may pad their vocabularies differently.
        step.token_ids, step.stage = (step.token_ids & marks.ID_BITS).clip(max=last), 0
        return self._decoder.forward(step, self._cache)

    def logits(self, states: Tensor) -> Tensor:
        return self._decoder.logits(states)[:, : self._vocab_size]

    def token_of(self, index: int) -> int:
        return index


class TreeDrafter:
    """Each round takes the likeliest nodes of the newest level, and offers each one's likeliest followers."""

    def __init__(self, network: DraftNetwork) -> None:
        self._network, self.slot_bytes, self.start = network, network.slot_bytes, network.start

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        if not drafts:
            return
        level = [(draft, ROOT, branch.path.tail) for branch, draft in drafts.items()]
        spare = {id(draft): iter(tail.spare_slots) for draft, _, tail in level}
        states = self._catch_up([tail for _, _, tail in level])
        for round_ in range(_ROUNDS + 1):
            offered: dict[int, dict[int, tuple[Run, Tensor]]] = {id(draft): {} for draft in drafts.values()}
            guesses = best_guesses(self._network.logits(states), WIDTH)
            for (draft, parent, run), state, indices, claims in zip(level, states, *guesses, strict=True):
                for index, claim in zip(indices, claims, strict=True):
                    if (node := draft.offer(parent, self._network.token_of(index), claim)) is not None:
                        offered[id(draft)][node] = run, state
            level, handed_on = [], {}
            for draft in drafts.values() if round_ < _ROUNDS else ():
                # A node that is out of the running, or the last in it, can have no child that is verified.
                running = set(draft.likeliest(range(len(draft.nodes)), draft.size - 1)) & offered[id(draft)].keys()
                for node, slot in zip(draft.likeliest(sorted(running), WIDTH), spare[id(draft)], strict=False):
                    parent_run, state = offered[id(draft)][node]
                    level.append((draft, node, run := parent_run.guess(draft.nodes[node].token, slot)))
                    handed_on[run] = state
            if not level:
                return
            states = self._compute(dict.fromkeys(handed_on, 1), list(handed_on), handed_on)

    def _catch_up(self, tails: list[Run]) -> Tensor:
        """Takes every token of their paths that it has not seen, and gives the state after each one's newest."""
        behind = dict.fromkeys(run for tail in tails for run in reversed(list(tail.lineage())))
        ends, found = set(tails), dict[Run, Tensor]()
        while len(found) < len(tails):
            work, budget = {}, _CATCH_UP_TOKENS
            for run in behind:
                if (count := min(len(run.tokens) - run.num_computed[DRAFTING], budget)) > 0:
                    work[run], budget = count, budget - count
            read = [run for run in work if run in ends and run.num_computed[DRAFTING] + work[run] == len(run.tokens)]
            found |= dict(zip(read, self._compute(work, read, {}), strict=True))
        return torch.stack([found[tail] for tail in tails])

    def _compute(self, work: dict[Run, int], read: list[Run], handed_on: dict[Run, Tensor]) -> Tensor:
        step = lay_out(work, dict.fromkeys(read, 1), DRAFTING)
        for run, count in work.items():
            run.num_computed[DRAFTING] += count
        return self._network.forward(step, handed_on)
