"""Tokenises a series of texts, reusing the tokens of the prefix that each one shares with the previous one.

The renderer uses it, since consecutive prompts often share a long document.
"""

from bisect import bisect_left

from batchrun.runtime.prompts.control_tokens import Tokenize, Tokens
from batchrun.runtime.scheduling.tree import common_prefix_length

_OVERLAP_TOKENS = 32  # The number of tokens at the end of the shared prefix that the first attempt tokenises again.
_AGREEING_TOKENS = 8  # The number of tokens from the joint on that must be the same in both tokenisations.


class SplicingTokenizer:
    """Tokenises only the end of a text, and splices the result onto the tokens of the previous text.

    Cutting a text can change the tokens near the cut, and no position is safe for every tokenizer. So the new ending
    is tokenised together with an overlap from the shared prefix. The old and new tokens are joined in the middle of
    that overlap (the "joint"), provided that they agree there. If they do not, a larger overlap is tried.
    """

    def __init__(self, tokenize: Tokenize) -> None:
        self.tokenize = tokenize
        self._previous_text = ""
        self._previous_tokens = Tokens([], [])

    def __call__(self, text: str) -> Tokens:
        """Return the text's tokens. They are kept for the next call, so the caller must not change them."""
        common_end = common_prefix_length(self._previous_text, text)
        # Count the previous text's tokens that end before the first difference. A span is (start, end) in characters.
        num_common = bisect_left(self._previous_tokens.spans, common_end, key=lambda span: span[1])
        tokens = None
        overlap = _OVERLAP_TOKENS
        while tokens is None and 2 * overlap <= num_common:  # Splice only if at least half of the prefix is skipped.
            tokens = self._splice(text, restart=num_common - overlap, joint=num_common - overlap // 2)
            # In a long run of one character, such as "=====", the tokens depend on where tokenising starts. Adding 1
            # makes the next attempt start at a different alignment.
            overlap = 4 * overlap + 1
        if tokens is None:
            tokens = self.tokenize(text)
        self._previous_text = text
        self._previous_tokens = tokens
        return tokens

    def _splice(self, text: str, restart: int, joint: int) -> Tokens | None:
        """Tokenise `text` from token `restart` on, and splice the new tokens onto the old ones at token `joint`.

        Both are indices into the previous text's tokens. Return None if the old and new tokens differ at the joint.
        """
        old_ids, old_spans = self._previous_tokens
        shift, _ = old_spans[restart]
        new_ids, unshifted_spans = self.tokenize(text[shift:])
        new_spans = [(start + shift, end + shift) for start, end in unshifted_spans]

        # A character that is split into several byte tokens gives them all the same span. Join at the first of them.
        old_joint = bisect_left(old_spans, old_spans[joint])
        new_joint = bisect_left(new_spans, old_spans[old_joint])
        old_part = slice(old_joint, old_joint + _AGREEING_TOKENS)
        new_part = slice(new_joint, new_joint + _AGREEING_TOKENS)
        if old_ids[old_part] != new_ids[new_part] or old_spans[old_part] != new_spans[new_part]:
            return None
        return Tokens(old_ids[:old_joint] + new_ids[new_joint:], old_spans[:old_joint] + new_spans[new_joint:])
