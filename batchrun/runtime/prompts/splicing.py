"""Tokenises a series of texts, reusing the tokens of the prefix that each one shares with the previous one.

The renderer uses it, since consecutive prompts often share a long document.
"""

from bisect import bisect_left

from batchrun.runtime.prompts.control_tokens import Tokenize, Tokens
from batchrun.runtime.prompts.read_ahead import Passage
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
        self.expected: Passage | None = None  # A part of the next text, whose tokens another thread has made.
        self._previous_text = ""
        self._previous_tokens = Tokens([], [])

    def __call__(self, text: str) -> Tokens:
        """Return the text's tokens. They are kept for the next call, so the caller must not change them."""
        passage = self.expected
        self.expected = None
        if passage:
            self._continue_with(passage, text)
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

    def _continue_with(self, passage: Passage, text: str) -> None:
        """Make the text up to the passage's end the previous one, tokenising only up to the passage's first tokens."""
        start = text.find(passage.text)
        ids, unshifted_spans = passage.tokens()
        if start < 0 or len(ids) <= _OVERLAP_TOKENS:
            return
        spans = [(begin + start, end + start) for begin, end in unshifted_spans]
        _, overlap_end = spans[_OVERLAP_TOKENS]
        tokens = _joined(self(text[:overlap_end]), Tokens(ids, spans), joint_span=spans[_OVERLAP_TOKENS // 2])
        if tokens is not None:
            self._previous_text = text[: start + len(passage.text)]
            self._previous_tokens = tokens

    def _splice(self, text: str, restart: int, joint: int) -> Tokens | None:
        """Tokenise `text` from token `restart` on, and splice the new tokens onto the old ones at token `joint`.

        Both are indices into the previous text's tokens. Return None if the old and new tokens differ at the joint.
        """
        old_spans = self._previous_tokens.spans
        shift, _ = old_spans[restart]
        new_ids, unshifted_spans = self.tokenize(text[shift:])
        new_spans = [(start + shift, end + shift) for start, end in unshifted_spans]
        return _joined(self._previous_tokens, Tokens(new_ids, new_spans), joint_span=old_spans[joint])


def _joined(left: Tokens, right: Tokens, joint_span: tuple[int, int]) -> Tokens | None:
    """Return the left tokens up to the joint and the right ones from there, or None if they differ at the joint."""
    # A character that is split into several byte tokens gives them all the same span. Join at the first of them.
    left_joint = bisect_left(left.spans, joint_span)
    right_joint = bisect_left(right.spans, joint_span)
    left_part = slice(left_joint, left_joint + _AGREEING_TOKENS)
    right_part = slice(right_joint, right_joint + _AGREEING_TOKENS)
    if left.ids[left_part] != right.ids[right_part] or left.spans[left_part] != right.spans[right_part]:
        return None
    return Tokens(left.ids[:left_joint] + right.ids[right_joint:], left.spans[:left_joint] + right.spans[right_joint:])
