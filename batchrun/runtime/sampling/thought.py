"""Follows what a reasoning model writes before its answer, so that the two can be told apart.

A reply has up to four parts before the answer, and which of them a model writes depends on its chat template:

    opening marker, the thought, closing marker, gap, the answer          <think>...</think>\\n\\nYes.
    header, the answer                                                    (if the model does not think)

A gap is mostly line breaks. In some templates, such as gpt-oss's, it is a header too: tags that lead to the answer.
The prompt may have opened the thought already. A thought that spends its budget has its closing marker forced.
"""

import re

from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.prompts.reply_shape import TAG

# Tokens to decode before those of interest: a decoder may drop a leading space or garble a leading partial character.
DECODE_MARGIN = 4
_MOST_EXTRA_CHARACTERS = 40  # In a header that holds more than the template's.
_UNLIMITED_TOKENS = 1 << 30
_LAST_TAG = re.compile(rf"({TAG})$")


class Thought:
    """The part of one reply that comes before the answer. It sees each token first, until the answer has begun."""

    def __init__(self, renderer: Renderer, is_open: bool, budget: int | None, is_constrained: bool) -> None:
        """`is_open` says whether the prompt has opened the thought, and `budget` is the most tokens that it may have.

        Under a constraint the answer must start at a known token, so the way to it is written for the model.
        """
        assert renderer.shape is not None
        assert renderer.shape.markers is not None
        self._renderer = renderer
        self._budget = budget
        self._is_constrained = is_constrained
        self.markers = renderer.shape.markers

        self.is_open = is_open
        self.may_open = not is_open  # The reply's first tokens have not yet shown whether a thought comes.
        self._was_opened = is_open
        self.token_ids: list[int] = []  # With the markers that the model wrote.
        self.forced: list[int] = []  # The tokens that must be written next.

        self._header = renderer.shape.header if self.may_open else ""  # The header that is expected now, if any.
        self._header_start = 0  # Its index in `token_ids`.
        self._after_header: str | None = None  # What a header's last token holds of the answer.
        self._force_closing_if_over_budget()

    @property
    def is_over(self) -> bool:
        """Whether all further tokens are the answer's."""
        return not (self.is_open or self.may_open or self.forced or self._header)

    @property
    def num_free_tokens(self) -> int:
        """How many more tokens need not go through `takes`, unless they may complete the closing marker."""
        return _UNLIMITED_TOKENS if self.is_open and self._budget is None else 0

    @property
    def only_tokens(self) -> list[int]:
        """The tokens of which one must come next. The list is empty where the model is free, or may answer."""
        if self.forced:
            return self.forced[:1]
        if self.may_open and self._is_constrained and (self._header or self.token_ids):
            return self._next_tokens_of_beginnings()
        return []

    @property
    def opening_token(self) -> int | None:
        """The token that a constraint must allow as well, so that the model can start to think."""
        if not self.may_open:
            return None
        tokens = self._next_tokens_of_beginnings()
        return tokens[0] if tokens else None

    def takes(self, token: int) -> bool:
        """Follow the reply's next token. Return False if it is the answer's, or may prove to be."""
        if self.may_open:
            return self._takes_first(token)
        self.token_ids.append(token)
        if self._header:
            return self._follow_header()
        if self.forced:
            del self.forced[0]
            if self.is_open and self.markers.closing in self._recent_text():
                self.is_open = False
        else:
            self._close_if_due()
        return True

    def parts(self) -> tuple[str | None, str | None]:
        """Return its text if there was a thought, and the answer's start if a thought or a header came before it."""
        if not self._was_opened:
            return None, self._after_header
        text, _, after_closing = self._decode(self.token_ids).partition(self.markers.closing)
        if self.markers.gap.strip():  # What follows the closing marker is a header, and not the answer.
            after_closing = ""
        reasoning = text.removeprefix(self.markers.opening).strip()
        return reasoning, self._after_header or after_closing

    def way_out(self) -> str:
        """Return the text that leads from what has been written to where the answer stands, less any line breaks."""
        closing = self.markers.whole_closing.rstrip()
        if self.is_open:
            return closing
        written = self._text_outside_thought()
        header = self._header.strip()
        if header and header.startswith(written):
            return header.removeprefix(written) if written else self._header.rstrip()
        if self.may_open and self._holds_marker(self.token_ids):
            return self.markers.opening.removeprefix(written) + closing
        return ""

    def _takes_first(self, token: int) -> bool:
        """Follow the reply's first tokens, which may open a thought, form a header, or be the answer's own."""
        if self._is_constrained and token not in self._next_tokens_of_beginnings():
            self.may_open = False
            return False
        self.token_ids.append(token)
        written = self._decode(self.token_ids)
        if written.startswith(self.markers.opening):
            self.is_open = True
            self._was_opened = True
            self.may_open = False
            self._header = ""
            self._close_if_due()
            return True
        if self.markers.opening.startswith(written):
            return self._is_constrained or self._holds_marker(self.token_ids)

        is_header = bool(self._header) and self._follow_header()
        self.may_open = bool(self._header)  # It stays undecided while the header is incomplete.
        return is_header

    def _follow_header(self) -> bool:
        """Follow the header that is expected. Return whether the tokens so far are its own, and not the answer's."""
        written = self._text_outside_thought()
        header = self._header.strip()
        stem = _LAST_TAG.sub("", header)  # The header without its last tag.
        last_tag = header.removeprefix(stem)
        # gpt-oss may put more before its header's last tag, such as the answer's format.
        may_be_extended = bool(stem and last_tag) and written.startswith(stem)
        is_within_extension = may_be_extended and len(written) < len(header) + _MOST_EXTRA_CHARACTERS

        if written.startswith(header):
            self._after_header = written.removeprefix(header)
        elif may_be_extended and written.endswith(last_tag):
            self._after_header = ""
        elif header.startswith(written) or is_within_extension:
            return self._is_constrained or self._holds_marker(self.token_ids[self._header_start :])

        # The header is complete, or the model has written something else.
        if self._is_constrained:
            trailing_whitespace = self._header.removeprefix(self._header.rstrip())
            self.forced = self._renderer.tokens_of(trailing_whitespace)
        self._header = ""
        return self._after_header is not None

    def _next_tokens_of_beginnings(self) -> list[int]:
        """Return the tokens that go on with the opening marker or with the header, under a constraint."""
        marker_tokens = self._renderer.marker_tokens
        if self._header:
            indent = self._header.removesuffix(self._header.lstrip())
            beginnings = [marker_tokens(indent + self.markers.opening), marker_tokens(self._header.rstrip())]
        else:
            opening = marker_tokens(self.markers.opening)
            # A marker that is spelt with ordinary tokens could not be told from an answer.
            beginnings = [opening] if self._holds_marker(opening[:1]) else []

        num_written = len(self.token_ids)
        next_tokens = []
        for beginning in beginnings:
            if len(beginning) > num_written and beginning[:num_written] == self.token_ids:
                next_tokens.append(beginning[num_written])
        return next_tokens

    def _close_if_due(self) -> None:
        """Close the thought if the model has written the closing marker, or force that if the budget is spent."""
        if self.markers.closing not in self._recent_text():
            self._force_closing_if_over_budget()
            return
        self.is_open = False
        gap = self.markers.gap
        if self._is_constrained:
            # The marker's last token may hold a part of the gap.
            _, _, written = self._recent_text().partition(self.markers.closing)
            self.forced = self._renderer.tokens_of(gap.removeprefix(written)) if gap.startswith(written) else []
        elif gap.strip():
            self._header = gap
            self._header_start = len(self.token_ids)

    def _force_closing_if_over_budget(self) -> None:
        if self.is_open and self._budget is not None and len(self.token_ids) >= self._budget:
            self.forced = self._renderer.tokens_of(self.markers.whole_closing)

    def _text_outside_thought(self) -> str:
        """Return what has been written since the thought closed, or since the start if there was none."""
        written = self._decode(self.token_ids)
        if not self._was_opened:
            return written
        _, _, after_closing = written.partition(self.markers.closing)
        return after_closing.lstrip()

    def _recent_text(self) -> str:
        """Return the text of enough of the last tokens to hold the closing marker."""
        num_tokens = len(self.markers.closing) + DECODE_MARGIN
        return self._renderer.decode(self.token_ids[-num_tokens:], keep_special=True)

    def _holds_marker(self, token_ids: list[int]) -> bool:
        """Return whether any of the tokens is a structural one, which ordinary text cannot spell."""
        return not self._renderer.control.structural_ids.isdisjoint(token_ids)

    def _decode(self, token_ids: list[int]) -> str:
        return self._renderer.decode(token_ids, keep_special=True).lstrip()
