"""The output of one generating branch, and when it ends."""

from typing import Any

import numpy as np

from batchrun.errors import RowError
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.sampling.constraints import Constraint
from batchrun.runtime.sampling.repetition import Repeats
from batchrun.settings.table import Settings

_DECODE_MARGIN = 4  # A decoder may drop a leading space or garble a leading partial character.


class Generation:
    def __init__(
        self, renderer: Renderer, settings: Settings, prompt: Prompt, key: str, constraint: Constraint | None = None
    ) -> None:
        """`key` seeds its random stream."""
        self.settings, self.key, self.constraint = settings, key, constraint
        has_rule = Repeats.are_needed(settings)
        self.repeats = Repeats(settings, prompt.token_ids) if has_rule else None
        self.adjusts_logits = bool(has_rule or constraint or settings.guidance != 1 or settings.sanitize_logits)
        self.token_ids: list[int] = []
        # For each token: its log-probability, the likeliest tokens, and theirs. Flat, so the collector has few objects.
        self.logprobs: list[Any] = []
        self.num_sanitized = self.num_passes = 0
        self.finish_reason: str | None = None
        self.error: RowError | None = None
        self._renderer = renderer
        self.ends = frozenset() if settings.ignore_eos else renderer.eos_token_ids | prompt.more_ends
        self._text_ids: list[int] = []
        # Every text token holds at least one byte, so a stop string lies within this many of them.
        self._stop_reach = max((len(text.encode()) for text in settings.stop), default=0) + _DECODE_MARGIN

    @property
    def is_writing(self) -> bool:
        return not (self.finish_reason or self.error)

    @property
    def num_free_tokens(self) -> int:
        """How many tokens it may take through `extend`, before one must go through `append`."""
        is_free = self.token_ids and not (self.constraint or self.repeats)
        return self.settings.max_tokens - len(self.token_ids) - 1 if is_free else 0

    def extend(self, tokens: list[int]) -> None:
        """With tokens that `Endings` has passed."""
        self.token_ids += tokens
        self._text_ids += tokens

    def append(self, token: int) -> None:
        settings = self.settings
        if self.constraint and (error := self.constraint.accept(token)):
            self.error = error
            return
        if self.repeats:
            self.repeats.append(token)
        self.token_ids.append(token)
        if token in self.ends:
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
        spelt, count = self._renderer.spelling, min(self.settings.logprobs, self._renderer.config.vocab_size)
        starts = range(1, len(self.logprobs), 1 + 2 * count)
        return columns | {
            "tokens": list(map(spelt, self.token_ids)),
            "logprobs": self.logprobs[:: 1 + 2 * count],
            "top_logprobs": [
                [
                    {"token_id": token, "token": spelt(token), "logprob": self.logprobs[at + count]}
                    for at, token in enumerate(self.logprobs[start : start + count], start)
                ]
                for start in starts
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


class Endings:
    """Tells, for many tokens at once, which might end one of the generations that it has been shown."""

    def __init__(self, renderer: Renderer, num_logits: int) -> None:
        self._renderer = renderer
        self._ids: set[int] = set()
        self._last_characters: set[str] = set()  # Of stop strings.
        self._is_ending, self._is_read, self._may_stop = np.zeros((3, num_logits), bool)
        self._include_ids(set(renderer.control.by_id))

    def include(self, generation: Generation) -> None:
        self._include_ids({*generation.ends, *generation.settings.stop_token_ids})
        if new := {stop[-1] for stop in generation.settings.stop} - self._last_characters:
            self._last_characters |= new if "".join(new).isascii() else {*new, "\ufffd"}  # A part of any character.
            self._is_read[:] = False

    def may_end(self, tokens: np.ndarray, has_stop: np.ndarray) -> np.ndarray:
        """Only a token that holds a stop string's last character can complete it. Each is read once, when it comes."""
        for token in set(tokens[has_stop & ~self._is_read[tokens]].tolist()):
            text = self._renderer.decode([token, token])  # A decoder may drop a leading space.
            self._is_read[token], self._may_stop[token] = True, not self._last_characters.isdisjoint(text)
        return self._is_ending[tokens] | (has_stop & self._may_stop[tokens])

    def _include_ids(self, ids: set[int]) -> None:
        if new := ids - self._ids:
            self._ids |= new
            self._is_ending[[token for token in new if token < len(self._is_ending)]] = True
