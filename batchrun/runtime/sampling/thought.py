"""Tracks a reasoning model's "thought" token by token, to separate it from the answer that follows.

Depending on the chat template, a reply has one of these forms:

    opening marker, thought, closing marker, gap, answer          <think>...</think>\\n\\nYes.
    header, answer                                                (if the model does not think)

A "header" is fixed text that some models write before the answer, such as gpt-oss's `<|channel|>final<|message|>`. The
"gap" is usually just line breaks, but in templates such as gpt-oss's it is a header too.

The prompt may already have opened the thought. If the thought reaches its token budget, the closing marker is forced.
A "constraint" is a JSON schema or a pattern that the answer must match. It does not apply to the thought.
"""

import re

from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.prompts.reply_shape import TAG

# The number of extra tokens to decode before the ones of interest. A tokenizer may drop a leading space or garble a
# leading partial character.
DECODE_MARGIN = 4
# A header that the model writes may be longer than the template's, by fewer than this number of characters.
_MAX_EXTRA_HEADER_LENGTH = 40
_UNLIMITED_TOKENS = 1 << 30
_LAST_TAG = re.compile(rf"({TAG})$")


class Thought:
    """The part of one reply that comes before the answer. Feed tokens to `takes` until `is_over` is true."""

    def __init__(self, renderer: Renderer, is_open: bool, budget: int | None, is_constrained: bool) -> None:
        """Start tracking a reply. `is_open` says whether the prompt opened the thought. `budget` limits its tokens.

        A constrained answer must start at a known token, so the header or gap before it is forced.
        """
        assert renderer.shape is not None
        assert renderer.shape.markers is not None
        self._renderer = renderer
        self._budget = budget
        self._is_constrained = is_constrained
        self.markers = renderer.shape.markers

        self.is_open = is_open
        self.may_open = not is_open  # True until the first tokens show whether the model opens a thought.
        self._was_opened = is_open
        self.token_ids: list[int] = []  # The tokens followed so far, including the markers.
        self.forced: list[int] = []  # The tokens that must be written next.

        self._header = renderer.shape.header if self.may_open else ""  # The header that is expected now, if any.
        self._header_start = 0  # The index in `token_ids` at which that header starts.
        # The start of the answer that came in the header's last token, often "". It is None until a header is complete.
        self._after_header: str | None = None
        self._force_closing_if_over_budget()

    @property
    def is_over(self) -> bool:
        """Whether all further tokens belong to the answer."""
        return not (self.is_open or self.may_open or self.forced or self._header)

    @property
    def num_free_tokens(self) -> int:
        """The number of tokens that may bypass `takes`. One that could complete the closing marker never may."""
        return _UNLIMITED_TOKENS if self.is_open and self._budget is None else 0

    @property
    def only_tokens(self) -> list[int]:
        """The only tokens allowed next. The list is empty if there is no such limit, or if the answer may start now."""
        if self.forced:
            return self.forced[:1]
        if self.may_open and self._is_constrained and (self._header or self.token_ids):
            return self._next_marker_or_header_tokens()
        return []

    @property
    def opening_token(self) -> int | None:
        """The token to allow in addition to those that the constraint allows, so that the model can open a thought."""
        if not self.may_open:
            return None
        tokens = self._next_marker_or_header_tokens()
        return tokens[0] if tokens else None

    def takes(self, token: int) -> bool:
        """Consume the reply's next token. Return False if it belongs to the answer, or may yet turn out to."""
        if self.may_open:
            return self._takes_leading_token(token)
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
        """Return the thought's text, and any start of the answer that came in the last token before the answer proper.

        The first is None if there was no thought. The second is None if there was neither a thought nor a header.
        """
        if not self._was_opened:
            return None, self._after_header
        text, _, after_closing = self._decode(self.token_ids).partition(self.markers.closing)
        if self.markers.gap.strip():  # What follows the closing marker is a header, and not the answer.
            after_closing = ""
        reasoning = text.removeprefix(self.markers.opening).strip()
        return reasoning, self._after_header or after_closing

    def text_until_answer(self) -> str:
        """Return the text to append to an unfinished reply so that the answer can follow, without trailing whitespace.

        For example, this is "\\n</think>" within an open thought, and the rest of the header within a header.
        """
        closing = self.markers.whole_closing.rstrip()
        if self.is_open:
            return closing
        written = self._text_outside_thought()
        header = self._header.strip()
        if header and header.startswith(written):  # The reply stopped before the end of a header.
            return header.removeprefix(written) if written else self._header.rstrip()
        if self.may_open and self._has_structural_token(self.token_ids):  # It stopped within the opening marker.
            return self.markers.opening.removeprefix(written) + closing
        return ""

    def _takes_leading_token(self, token: int) -> bool:
        """Consume one of the reply's first tokens, which may open a thought, form a header, or start the answer."""
        if self._is_constrained and token not in self._next_marker_or_header_tokens():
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
            # The marker is incomplete. Ordinary text such as "<" could still be the start of an unconstrained answer.
            return self._is_constrained or self._has_structural_token(self.token_ids)

        is_header = bool(self._header) and self._follow_header()
        self.may_open = bool(self._header)  # It stays undecided while the header is incomplete.
        return is_header

    def _follow_header(self) -> bool:
        """Match the new text against the expected header. Return True if it is header text, False if it may not be."""
        written = self._text_outside_thought()
        header = self._header.strip()
        stem = _LAST_TAG.sub("", header)  # The header without its last tag.
        last_tag = header.removeprefix(stem)
        # gpt-oss may insert extra text, such as the answer's format, before the header's last tag.
        may_be_extended = bool(stem and last_tag) and written.startswith(stem)
        is_within_extension = may_be_extended and len(written) < len(header) + _MAX_EXTRA_HEADER_LENGTH

        if written.startswith(header):
            self._after_header = written.removeprefix(header)
        elif may_be_extended and written.endswith(last_tag):
            self._after_header = ""
        elif header.startswith(written) or is_within_extension:
            # The header is incomplete. Without a structural token, this could still be an unconstrained answer.
            return self._is_constrained or self._has_structural_token(self.token_ids[self._header_start :])

        # The header is complete, or the model has written something else.
        if self._is_constrained:
            trailing_whitespace = self._header.removeprefix(self._header.rstrip())
            self.forced = self._renderer.tokens_of(trailing_whitespace)
        self._header = ""
        return self._after_header is not None

    def _next_marker_or_header_tokens(self) -> list[int]:
        """Return the next token of the opening marker and of the header, for each that matches the reply so far."""
        marker_tokens = self._renderer.marker_tokens
        if self._header:
            indent = self._header.removesuffix(self._header.lstrip())
            candidates = [marker_tokens(indent + self.markers.opening), marker_tokens(self._header.rstrip())]
        else:
            opening = marker_tokens(self.markers.opening)
            # Allow the marker only if it starts with a structural token. Otherwise it would look like an answer.
            candidates = [opening] if self._has_structural_token(opening[:1]) else []

        num_written = len(self.token_ids)
        next_tokens = []
        for candidate in candidates:
            if len(candidate) > num_written and candidate[:num_written] == self.token_ids:
                next_tokens.append(candidate[num_written])
        return next_tokens

    def _close_if_due(self) -> None:
        """Close the thought if the closing marker was written. Otherwise force that marker once the budget is spent."""
        if self.markers.closing not in self._recent_text():
            self._force_closing_if_over_budget()
            return
        self.is_open = False
        gap = self.markers.gap
        if self._is_constrained:
            # Force the rest of the gap. The marker's last token may already include the start of it.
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
        num_tokens = len(self.markers.closing) + DECODE_MARGIN  # Allow for one token per character of the marker.
        return self._renderer.decode(self.token_ids[-num_tokens:], keep_special=True)

    def _has_structural_token(self, token_ids: list[int]) -> bool:
        """Return whether any token is structural: a special or template token, which ordinary text never yields."""
        return not self._renderer.control.structural_ids.isdisjoint(token_ids)

    def _decode(self, token_ids: list[int]) -> str:
        return self._renderer.decode(token_ids, keep_special=True).lstrip()
