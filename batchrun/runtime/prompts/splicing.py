"""Tokenises texts that start alike without going over the common part again.

The renderer uses it, since prompts that follow each other often share a long document.
"""

from bisect import bisect_left

from batchrun.runtime.prompts.control_tokens import Tokenize, Tokens
from batchrun.runtime.scheduling.tree import common_prefix_length

_OVERLAP_TOKENS = 32  # How many of the common tokens are tokenised again at the first try.
_AGREEING_TOKENS = 8  # How many tokens from the joint must be the same in both tokenisations.


class SplicingTokenizer:
    """Gives the tokens of the whole text, reusing those of the previous text as far as the two agree.

    No cut in a text is safe for every tokenizer. So the new ending is tokenised together with some of the common
    text, and is joined on only in the middle of that overlap, where both tokenisations are seen to agree.
    """

    def __init__(self, tokenize: Tokenize) -> None:
        self.tokenize = tokenize
        self._previous_text = ""
        self._previous_tokens = Tokens([], [])

    def __call__(self, text: str) -> Tokens:
        """Return the text's tokens. They are kept for the next call, so the caller must not change them."""
        common_end = common_prefix_length(self._previous_text, text)
        # The previous text's tokens that end before the two texts differ.
        num_common = bisect_left(self._previous_tokens.spans, common_end, key=lambda span: span[1])
        tokens = None
        overlap = _OVERLAP_TOKENS
        while tokens is None and 2 * overlap <= num_common:
            tokens = self._splice(text, restart=num_common - overlap, joint=num_common - overlap // 2)
            overlap = 4 * overlap + 1  # The odd step shifts the phase within a long run of one character.
        if tokens is None:
            tokens = self.tokenize(text)
        self._previous_text = text
        self._previous_tokens = tokens
        return tokens

    def _splice(self, text: str, restart: int, joint: int) -> Tokens | None:
        """Tokenise the text from the previous text's token `restart`, and join the two at its token `joint`.

        Return None if they disagree there.
        """
        old_ids, old_spans = self._previous_tokens
        shift, _ = old_spans[restart]
        new_ids, unshifted_spans = self.tokenize(text[shift:])
        new_spans = [(start + shift, end + shift) for start, end in unshifted_spans]

        # The bytes of one character share a span, so the joint moves to the first of them on both sides.
        old_joint = bisect_left(old_spans, old_spans[joint])
        new_joint = bisect_left(new_spans, old_spans[old_joint])
        old_part = slice(old_joint, old_joint + _AGREEING_TOKENS)
        new_part = slice(new_joint, new_joint + _AGREEING_TOKENS)
        if old_ids[old_part] != new_ids[new_part] or old_spans[old_part] != new_spans[new_part]:
            return None
        return Tokens(old_ids[:old_joint] + new_ids[new_joint:], old_spans[:old_joint] + new_spans[new_joint:])
