"""The thought with which a reasoning model's reply may start."""

from batchrun.runtime.prompts.renderer import Renderer

_DECODE_MARGIN = 4


class Thought:
    """It sees each token first, until the answer has begun."""

    def __init__(self, renderer: Renderer, is_open: bool, budget: int | None, needs_gap: bool) -> None:
        """With `needs_gap`, the line breaks that lead to the answer are written for the model."""
        assert renderer.markers is not None
        self._renderer, self.markers, self._budget, self._needs_gap = renderer, renderer.markers, budget, needs_gap
        self.is_open, self.may_open = is_open, not is_open
        self.token_ids: list[int] = []  # With the markers that the model wrote.
        self.forced: list[int] = []  # What must be written next.
        self._close_if_spent()

    @property
    def is_over(self) -> bool:
        return not (self.is_open or self.may_open or self.forced)

    @property
    def num_free_tokens(self) -> int:
        """How many more it need not see, unless they may complete the closing marker."""
        return 1 << 30 if self.is_open and self._budget is None else 0

    @property
    def opening_token(self) -> int | None:
        """One that a constraint must allow as well."""
        return self._renderer.tokenizer.token_to_id(self.markers.opening) if self.may_open else None

    def takes(self, token: int) -> bool:
        """False if the token is the answer's, or may prove to be."""
        self.token_ids.append(token)
        if self.forced:
            del self.forced[0]
            self.is_open = self.is_open and self.markers.closing not in self._ending()
            return True
        if self.may_open:
            start = self._renderer.decode(self.token_ids, keep_special=True).lstrip()
            self.is_open = start.startswith(self.markers.opening)
            self.may_open = not self.is_open and self.markers.opening.startswith(start)
            if not self.is_open:
                self.token_ids = self.token_ids if self.may_open else []
                return False
        if self.markers.closing in self._ending():
            self.is_open = False
            self.forced = self._renderer.tokens_of(self.markers.gap) if self._needs_gap and not self.parts()[1] else []
        self._close_if_spent()
        return True

    def parts(self) -> tuple[str | None, str]:
        """Its text, if there was a thought, and what its last token holds of the answer."""
        if self.may_open or not (self.is_open or self.token_ids):
            return None, ""
        text, _, rest = self._renderer.decode(self.token_ids, keep_special=True).partition(self.markers.closing)
        return text.lstrip().removeprefix(self.markers.opening).strip(), rest

    def _ending(self) -> str:
        return self._renderer.decode(self.token_ids[-len(self.markers.closing) - _DECODE_MARGIN :], keep_special=True)

    def _close_if_spent(self) -> None:
        if self.is_open and self._budget is not None and len(self.token_ids) >= self._budget:
            self.forced = self._renderer.tokens_of(self.markers.whole_closing)
