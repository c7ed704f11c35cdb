"""The output of one generating branch, and when it ends."""

from typing import Any, NamedTuple

from batchrun.requests import Settings
from batchrun.runtime.constraints import Constraint
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.repetition import Repeats
from batchrun.runtime.sampling import Noise

_DECODE_MARGIN = 4  # A decoder may drop a leading space or garble a leading partial character.


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Generation:
    def __init__(
        self,
        renderer: Renderer,
        settings: Settings,
        prompt: Prompt,
        noise: Noise,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings, self.noise, self.constraint = settings, noise, constraint
        has_rule = settings.repetition_penalty != 1 or settings.no_repeat_ngram
        self.repeats = Repeats(settings, prompt.token_ids) if has_rule else None
        self.adjusts_logits = bool(has_rule or constraint or settings.guidance != 1 or settings.sanitize_logits)
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.num_sanitized = 0
        self.finish_reason: str | None = None
        self._renderer = renderer
        self._ends = frozenset() if settings.ignore_eos else renderer.eos_token_ids | prompt.more_ends
        self._text_ids: list[int] = []
        # Every text token holds at least one byte, so a stop string lies within this many of them.
        self._stop_reach = max((len(text.encode()) for text in settings.stop), default=0) + _DECODE_MARGIN

    def append(self, token: int) -> None:
        """Raises RowError if its constraint cannot be followed."""
        settings = self.settings
        if self.constraint:
            self.constraint.accept(token)
        if self.repeats:
            self.repeats.append(token)
        self.token_ids.append(token)
        self.noise.advance()
        if token in self._ends:
            self.finish_reason = "eos"
        elif token in settings.stop_token_ids or self._completes_stop(token):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= settings.max_tokens:
            self.finish_reason = "stop" if self.constraint and self.constraint.is_complete else "length"

    def text(self) -> str | None:
        """None for a model without a tokenizer."""
        if self.constraint:
            return self.constraint.text(self._text_ids)
        text = self._renderer.decode(self._text_ids)
        return text[: self._find_stop(text)] if self._renderer.has_tokenizer else None

    def columns(self) -> dict[str, Any]:
        columns = {"text": self.text(), "token_ids": self.token_ids, "finish_reason": self.finish_reason}
        if self.settings.logprobs is None:
            return columns

        def spelt(token: int) -> str:
            return self._renderer.decode([token], keep_special=True)

        return columns | {
            "tokens": list(map(spelt, self.token_ids)),
            "logprobs": [each.chosen for each in self.logprobs],
            "top_logprobs": [
                [{"token_id": token, "token": spelt(token), "logprob": value} for token, value in each.top]
                for each in self.logprobs
            ],
        }

    def _completes_stop(self, token: int) -> bool:
        stop = self.settings.stop
        if control := self._renderer.control.by_id.get(token):
            return control.content in stop
        self._text_ids.append(token)
        if not stop or self._find_stop(self._renderer.decode(self._text_ids[-self._stop_reach :])) is None:
            return False
        return self._find_stop(self._renderer.decode(self._text_ids)) is not None

    def _find_stop(self, text: str) -> int | None:
        return min((index for stop in self.settings.stop if (index := text.find(stop)) >= 0), default=None)
