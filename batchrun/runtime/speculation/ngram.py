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

_NGRAM_LENGTHS = (16, 8, 4, 3, 2, 1)  # The longest is tried first.


class NgramProposer:
    """Drafts a single chain of tokens, from the longest n-gram that matches."""

    slot_bytes = 0  # It needs no KV cache.

    def start(self, num_slots: int, cache: Any) -> None:
        pass

    def fill(self, drafts: dict[Branch, Draft]) -> None:
        for branch, draft in drafts.items():
            _offer_continuation(_tokens_as_text(branch), draft)


def _tokens_as_text(branch: Branch) -> str:
    """Encode a generation's tokens as one character each, so that `str.rfind` can search them without an index.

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
    # `chr` rejects ids above `sys.maxunicode`. Clamping them can at worst give a wrong draft, which is then rejected.
    text += "".join(chr(min(token, sys.maxunicode)) for token in new_tokens)
    branch.memo = text
    return text


def _latest_match(text: str) -> tuple[int, int] | None:
    """Find the longest final n-gram that also occurs earlier. Return n and the end of its latest earlier match."""
    for length in _NGRAM_LENGTHS:
        if length < len(text):
            ngram = text[-length:]
            start = text.rfind(ngram, 0, -1)  # Leaving out the last character keeps it from finding itself.
            if start >= 0:
                return length, start + length
    return None


def _offer_continuation(text: str, draft: Draft) -> None:
    """Offer the tokens that followed the match, until the draft is full or rejects one as too unlikely."""
    match = _latest_match(text)
    if match is None:
        return
    num_matched, match_end = match
    # If the continuation reaches the end of the text, the text is repeating itself, so cycle: "abcab" gives "cabcab".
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
    """Estimate the probability that a match of `num_matched` tokens continues for one more.

    This is a rough guess (0.25 after 1 token, 0.7 after 4), which `pacing.py` calibrates against the acceptance rate.
    """
    return (num_matched - 0.5) / (num_matched + 1)
