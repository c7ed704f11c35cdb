"""Tokenises texts that start alike without going over the common part again."""

from bisect import bisect_left

from batchrun.runtime.prompts.control_tokens import Tokenize, Tokens
from batchrun.runtime.scheduling.tree import common_length

_OVERLAP_TOKENS = 32
_ANCHOR_TOKENS = 8


class SplicingTokenizer:
    """Gives the tokens of the whole text, reusing those of the previous text as far as the two agree.

    No cut in a text is safe for every tokenizer. So the new ending is tokenised together with some of the common
    text, and is joined on only in the middle of that overlap, where both tokenisations are seen to agree.
    """

    def __init__(self, tokenize: Tokenize) -> None:
        self.tokenize = tokenize
        self._text = ""
        self._tokens: Tokens = ([], [])

    def __call__(self, text: str) -> Tokens:
        common_end = common_length(self._text, text)
        num_common = bisect_left(self._tokens[1], common_end, key=lambda span: span[1])
        overlap, tokens = _OVERLAP_TOKENS, None
        while tokens is None and 2 * overlap <= num_common:
            tokens = self._splice(text, num_common - overlap, num_common - overlap // 2)
            overlap = 4 * overlap + 1  # The odd step shifts the phase within a long run of one character.
        self._text, self._tokens = text, tokens or self.tokenize(text)
        return self._tokens

    def _splice(self, text: str, restart: int, joint: int) -> Tokens | None:
        old_ids, old_spans = self._tokens
        shift = old_spans[restart][0]
        ids, spans = self.tokenize(text[shift:])
        spans = [(start + shift, end + shift) for start, end in spans]
        # The bytes of one character share a span, so the anchor starts at the first of them on both sides.
        joint = bisect_left(old_spans, old_spans[joint])
        new_joint = bisect_left(spans, old_spans[joint])
        old, new = slice(joint, joint + _ANCHOR_TOKENS), slice(new_joint, new_joint + _ANCHOR_TOKENS)
        if old_ids[old] != ids[new] or old_spans[old] != spans[new]:
            return None
        return old_ids[:joint] + ids[new_joint:], old_spans[:joint] + spans[new_joint:]
