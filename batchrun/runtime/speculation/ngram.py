"""Guesses that a generation goes on as its ending did earlier: in its prompt, its document or itself."""

import sys
from typing import Any

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft

_LENGTHS = (16, 8, 4, 3, 2, 1)


def _claim(matched: int) -> float:
    return (matched - 0.5) / (matched + 1)


class Lookup:
    slot_bytes = 0

    def start(self, num_slots: int, cache: Any) -> None:
        pass

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        for branch, draft in drafts.items():
            assert branch.generation is not None
            # As a string with a character for each token, which is searched at C speed and needs no index.
            text, prompt = branch.memo or "", branch.prompt.token_ids
            new = (
                branch.generation.token_ids[len(text) - len(prompt) :] if text else prompt + branch.generation.token_ids
            )
            branch.memo = text + "".join(chr(min(token, sys.maxunicode)) for token in new)
            _continue_match(branch.memo, draft)


def _continue_match(text: str, draft: Draft) -> None:
    for length in _LENGTHS:
        if length < len(text) and (start := text.rfind(text[-length:], 0, -1)) >= 0:
            following, parent = text[start + length : start + length + draft.size], ROOT
            for ahead, token in enumerate((following * draft.size)[: draft.size]):  # One that meets the end is a loop.
                if (node := draft.offer(parent, ord(token), _claim(length + ahead))) is None:
                    break
                parent = node
            return
