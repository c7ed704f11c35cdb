"""The n-gram proposer (prompt lookup), a drafter that needs no model.

It finds the latest earlier place where a sequence's last tokens occurred, in its prompt, its document or its own
output, and proposes what followed them there.
"""

import sys
from itertools import cycle, islice
from typing import Any

from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft

_NGRAM_LENGTHS = (16, 8, 4, 3, 2, 1)  # In the order in which they are tried.


class NgramProposer:
    """Drafts a single chain of tokens, from the longest n-gram that matches."""

    slot_bytes = 0

    def start(self, num_slots: int, cache: Any) -> None:
        pass

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        for branch, draft in drafts.items():
            _offer_continuation(_tokens_as_text(branch), draft)


def _tokens_as_text(branch: Branch) -> str:
    """Return a branch's tokens as a string with one character for each. That is searched at C speed, with no index.

    The string is kept in `branch.memo`, so that only the new tokens have to be converted.
    """
    assert branch.generation is not None
    prompt = branch.prompt.token_ids
    generated = branch.generation.token_ids
    text = branch.memo or ""
    if text:
        num_converted = len(text) - len(prompt)
        new_tokens = generated[num_converted:]
    else:
        new_tokens = prompt + generated
    text += "".join(chr(min(token, sys.maxunicode)) for token in new_tokens)
    branch.memo = text
    return text


def _latest_match(text: str) -> tuple[int, int] | None:
    """Return the length of the longest n-gram that ends the text and also occurs earlier, and where it last ended."""
    for length in _NGRAM_LENGTHS:
        if length < len(text):
            ngram = text[-length:]
            start = text.rfind(ngram, 0, -1)  # Leaving out the last character keeps it from finding itself.
            if start >= 0:
                return length, start + length
    return None


def _offer_continuation(text: str, draft: Draft) -> None:
    """Offer the tokens that followed the match, for as long as the draft takes them."""
    match = _latest_match(text)
    if match is None:
        return
    num_matched, match_end = match
    # A continuation that reaches the end of the text is a loop, so it goes round again.
    following = text[match_end : match_end + draft.size]
    continuation = islice(cycle(following), draft.size)

    parent = ROOT
    for character in continuation:
        node = draft.offer(parent, ord(character), _probability_after(num_matched))
        if node is None:
            return
        parent = node
        num_matched += 1


def _probability_after(num_matched: int) -> float:
    """Estimate the probability that a match of so many tokens goes on for one more. The pacer calibrates it."""
    return (num_matched - 0.5) / (num_matched + 1)
