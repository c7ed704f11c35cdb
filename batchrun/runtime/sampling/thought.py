"""What a reasoning model writes before its answer: a thought, its markers, and a header that leads to the answer."""

import re

from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.prompts.reply_shape import TAG

_DECODE_MARGIN = 4
_MOST_EXTRA_CHARACTERS = 40  # In a header that holds more than the template's.
_LAST_TAG = re.compile(rf"({TAG})$")


class Thought:
    """It sees each token first, until the answer has begun."""

    def __init__(self, renderer: Renderer, is_open: bool, budget: int | None, is_constrained: bool) -> None:
        """Under a constraint the answer must start at a known token, so the way to it is written for the model."""
        assert renderer.shape is not None and renderer.shape.markers is not None
        self._renderer = renderer
        self._budget = budget
        self._is_constrained = is_constrained
        self.markers = renderer.shape.markers
        self.is_open = self._was_opened = is_open
        self.may_open = not is_open
        self.token_ids: list[int] = []  # With the markers that the model wrote.
        self.forced: list[int] = []  # What must be written next.
        self._header = renderer.shape.header if self.may_open else ""  # The one that is expected now.
        self._header_start = 0  # Its place among the tokens.
        self._after_header: str | None = None  # What a header's last token holds of the answer.
        self._close_if_spent()

    @property
    def is_over(self) -> bool:
        return not (self.is_open or self.may_open or self.forced or self._header)

    @property
    def num_free_tokens(self) -> int:
        """How many more it need not see, unless they may complete the closing marker."""
        return 1 << 30 if self.is_open and self._budget is None else 0

    @property
    def only_tokens(self) -> list[int]:
        """Return the tokens of which one must come next. It is empty where the model is free, or may answer."""
        if self.forced:
            return self.forced[:1]
        if self.may_open and self._is_constrained and (self._header or self.token_ids):
            return self._next_of_beginnings()
        return []

    @property
    def opening_token(self) -> int | None:
        """Return the token that a constraint must allow as well, so that the model can start to think."""
        return next(iter(self._next_of_beginnings()), None) if self.may_open else None

    def takes(self, token: int) -> bool:
        """Return False if the token is the answer's, or may prove to be."""
        if self.may_open:
            return self._takes_first(token)
        self.token_ids.append(token)
        if self._header:
            return self._reads_header()
        if self.forced:
            del self.forced[0]
            self.is_open = self.is_open and self.markers.closing not in self._ending()
        else:
            self._close_if_due()
        return True

    def parts(self) -> tuple[str | None, str | None]:
        """Return its text if there was a thought, and the answer's start if a thought or a header came before it."""
        if not self._was_opened:
            return None, self._after_header
        text, _, rest = self._written(self.token_ids).partition(self.markers.closing)
        rest = "" if self.markers.gap.strip() else rest
        return text.removeprefix(self.markers.opening).strip(), self._after_header or rest

    def way_out(self) -> str:
        """Return the text that leads from what has been written to where the answer stands, less any line breaks."""
        closing = self.markers.whole_closing.rstrip()
        if self.is_open:
            return closing
        written = self._outside_thought()
        header = self._header.strip()
        if header.startswith(written) and header:
            return header.removeprefix(written) if written else self._header.rstrip()
        if self.may_open and self._holds_marker(self.token_ids):
            return self.markers.opening.removeprefix(written) + closing
        return ""

    def _takes_first(self, token: int) -> bool:
        """Follow the reply's first tokens, which may open a thought, form a header, or be the answer's own."""
        if self._is_constrained and token not in self._next_of_beginnings():
            self.may_open = False
            return False
        self.token_ids.append(token)
        written = self._written(self.token_ids)
        if written.startswith(self.markers.opening):
            self.is_open = self._was_opened = True
            self.may_open = False
            self._header = ""
            self._close_if_due()
            return True
        if self.markers.opening.startswith(written):
            return self._is_constrained or self._holds_marker(self.token_ids)
        is_header = bool(self._header) and self._reads_header()
        self.may_open = bool(self._header)
        return is_header

    def _reads_header(self) -> bool:
        """Follow the header that is expected. Return whether the tokens so far are its own, and not the answer's."""
        token_ids = self.token_ids[self._header_start :]
        written = self._outside_thought()
        header = self._header.strip()
        stem = _LAST_TAG.sub("", header)
        last_tag = header.removeprefix(stem)
        # gpt-oss may put more into its header, such as the answer's format.
        is_longer_kind = bool(stem and last_tag) and written.startswith(stem)
        if written.startswith(header):
            self._after_header = written.removeprefix(header)
        elif is_longer_kind and written.endswith(last_tag):
            self._after_header = ""
        elif header.startswith(written) or (is_longer_kind and len(written) < len(header) + _MOST_EXTRA_CHARACTERS):
            return self._is_constrained or self._holds_marker(token_ids)
        if self._is_constrained:
            self.forced = self._renderer.tokens_of(self._header.removeprefix(self._header.rstrip()))
        self._header = ""
        return self._after_header is not None

    def _outside_thought(self) -> str:
        """Return what has been written since the thought closed, or since the start if there was none."""
        written = self._written(self.token_ids)
        return written.partition(self.markers.closing)[2].lstrip() if self._was_opened else written

    def _next_of_beginnings(self) -> list[int]:
        """Return the tokens that go on with the opening marker or with the header, under a constraint."""
        tokens_of = self._renderer.marker_tokens
        if self._header:
            indent = self._header.removesuffix(self._header.lstrip())
            beginnings = [tokens_of(indent + self.markers.opening), tokens_of(self._header.rstrip())]
        else:  # A marker that is spelt with ordinary tokens could not be told from an answer.
            opening = tokens_of(self.markers.opening)
            beginnings = [opening] if self._holds_marker(opening[:1]) else []
        count = len(self.token_ids)
        return [ids[count] for ids in beginnings if len(ids) > count and ids[:count] == self.token_ids]

    def _holds_marker(self, token_ids: list[int]) -> bool:
        return not self._renderer.control.structural_ids.isdisjoint(token_ids)

    def _written(self, token_ids: list[int]) -> str:
        return self._renderer.decode(token_ids, keep_special=True).lstrip()

    def _ending(self) -> str:
        return self._renderer.decode(self.token_ids[-len(self.markers.closing) - _DECODE_MARGIN :], keep_special=True)

    def _close_if_due(self) -> None:
        if self.markers.closing not in self._ending():
            self._close_if_spent()
            return
        self.is_open = False
        gap = self.markers.gap
        if self._is_constrained:
            written = self._ending().partition(self.markers.closing)[2]  # The marker's last token may hold more.
            self.forced = self._renderer.tokens_of(gap.removeprefix(written)) if gap.startswith(written) else []
        elif gap.strip():
            self._header = gap
            self._header_start = len(self.token_ids)

    def _close_if_spent(self) -> None:
        if self.is_open and self._budget is not None and len(self.token_ids) >= self._budget:
            self.forced = self._renderer.tokens_of(self.markers.whole_closing)
