"""The output of one generating request, and when it ends."""

from batchrun.requests import Settings
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.sampling import Noise

_DECODE_MARGIN = 4  # A decoder may drop a leading space or garble a leading partial character.


class Generation:
    def __init__(self, renderer: Renderer, settings: Settings, noise: Noise) -> None:
        self.settings, self.noise, stop = settings, noise, settings.stop
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self._renderer = renderer
        self._stop = stop
        self._text_ids: list[int] = []
        # Every text token holds at least one byte, so a stop string lies within this many of them.
        self._stop_reach = max((len(text.encode()) for text in stop), default=0) + _DECODE_MARGIN

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        self.noise.advance()
        if token in self._renderer.eos_token_ids:
            self.finish_reason = "eos"
        elif self._completes_stop(token):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self.settings.max_tokens:
            self.finish_reason = "length"

    def text(self) -> str:
        text = self._renderer.decode(self._text_ids)
        return text[: self._find_stop(text)]

    def _completes_stop(self, token: int) -> bool:
        if control := self._renderer.control.by_id.get(token):
            return control.content in self._stop
        self._text_ids.append(token)
        if not self._stop or self._find_stop(self._renderer.decode(self._text_ids[-self._stop_reach :])) is None:
            return False
        return self._find_stop(self._renderer.decode(self._text_ids)) is not None

    def _find_stop(self, text: str) -> int | None:
        return min((index for stop in self._stop if (index := text.find(stop)) >= 0), default=None)
