"""The output of one generating branch, and when it ends."""

from typing import Any

import numpy as np

from batchrun.core.errors import RowError
from batchrun.core.settings.table import Settings
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.sampling.constraints import Constraint
from batchrun.runtime.sampling.repetition import Repeats
from batchrun.runtime.sampling.thought import Thought

_DECODE_MARGIN = 4  # A decoder may drop a leading space or garble a leading partial character.


class Generation:
    def __init__(
        self, renderer: Renderer, settings: Settings, prompt: Prompt, key: str, constraint: Constraint | None = None
    ) -> None:
        """`key` seeds its random stream."""
        self.settings, self.key, self.constraint = settings, key, constraint
        self.max_tokens = prompt.max_tokens
        self._fills_length = len(prompt.token_ids) + prompt.max_tokens == renderer.max_length
        self._answer: str | None = None  # A constrained one's text, once it is whole and has been checked.
        has_rule = Repeats.are_needed(settings)
        self.repeats = Repeats(settings, prompt.token_ids) if has_rule else None
        self.adjusts_logits = bool(has_rule or constraint or settings.guidance != 1 or settings.sanitize_logits)
        self.thought: Thought | None = None
        if renderer.markers and prompt.is_thinking is not False:
            self.thought = Thought(renderer, bool(prompt.is_thinking), settings.thinking_budget, bool(constraint))
            self.adjusts_logits |= settings.thinking_budget is not None
        self._is_continued = prompt.is_continued
        self._after_answer = prompt.after_answer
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
    def is_thinking(self) -> bool:
        return bool(self.thought and (self.thought.is_open or self.thought.only_tokens))

    @property
    def watched_texts(self) -> tuple[str, ...]:
        """Those that it must see the last token of."""
        return (*self.settings.stop, self.thought.markers.closing) if self.thought else self.settings.stop

    @property
    def num_free_tokens(self) -> int:
        """How many tokens it may take through `extend`, before one must go through `append`."""
        is_free = self.token_ids and not (self.constraint or self.repeats)
        left = self.max_tokens - len(self.token_ids) - 1 if is_free else 0
        return min(left, self.thought.num_free_tokens) if self.thought and not self.thought.is_over else left

    def extend(self, tokens: list[int]) -> None:
        """With tokens that `Endings` has passed."""
        self.token_ids += tokens
        (self.thought.token_ids if self.thought and self.thought.is_open else self._text_ids).extend(tokens)

    def append(self, token: int) -> None:
        settings, thought = self.settings, self.thought
        is_eos = token in self.ends and not self._closes_thought(token)
        is_last = is_eos or token in settings.stop_token_ids
        is_thought = self.is_thinking if is_last else bool(thought and not thought.is_over and thought.takes(token))
        if is_thought:
            self._text_ids = []  # They were the start of its opening marker.
        elif self.constraint:
            self.error = self.constraint.accept(token)
            if self.error:
                return
        if self.repeats:
            self.repeats.append(token)
        self.token_ids.append(token)
        if is_eos:
            self.finish_reason = "eos"
        elif token in settings.stop_token_ids or (not is_thought and self._completes_stop(token)):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_tokens:
            is_whole = self.constraint and self.constraint.is_complete and not self.is_thinking
            self.finish_reason = "stop" if is_whole else "length"
        if self.constraint and self.finish_reason:
            outcome = self._constrained_answer(self.constraint)
            if isinstance(outcome, RowError):
                self.error = outcome
            else:
                self._answer = outcome

    def text(self) -> str | None:
        """None for a model without a tokenizer."""
        if self.constraint:
            return self.constraint.text(self._text_ids) if self._answer is None else self._answer
        text = self._uncut_text()
        if self._after_answer and text.rstrip().endswith(self._after_answer):
            text = text.rstrip().removesuffix(self._after_answer).rstrip()
        return text[: self._find_stop(text)] if self._renderer.has_tokenizer else None

    def reasoning(self) -> str | None:
        return self.thought.parts()[0] if self.thought else None

    def _uncut_text(self) -> str:
        start = self.thought.parts()[1] if self.thought else None
        if start is not None:
            return (start + self._renderer.decode_after(self._text_ids)).lstrip()
        return (self._renderer.decode_after if self._is_continued else self._renderer.decode)(self._text_ids)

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

    def _constrained_answer(self, constraint: Constraint) -> str | RowError:
        """Return the text of a generation that has ended, or an error unless that satisfies its constraint."""
        is_valid = not self.is_thinking and constraint.matcher.is_accepting()
        if self.finish_reason != "length":
            if is_valid:
                return constraint.answer(self._text_ids)
            return constraint.unfinished("the model ended its reply first; sample again with another seed")
        if is_valid and constraint.is_pattern:  # A JSON number that is cut is valid too, but is another number.
            return constraint.answer(self._text_ids)
        remedy = "shorten the prompt" if self._fills_length else "raise max_tokens"
        if self.is_thinking:
            remedy += ", or give a thinking_budget"
        elif not constraint.is_pattern:
            remedy += ", or bound the schema with maxLength and maxItems"
        limit = "the room that is left for max_tokens" if self._fills_length else "max_tokens"
        return constraint.unfinished(f"it was cut at {limit} ({self.max_tokens}); {remedy}")

    def _closes_thought(self, token: int) -> bool:
        """Some models end a thought with the token that also ends a turn."""
        thought = self.thought
        if thought is None or not thought.is_open:
            return False
        return self._renderer.marker_tokens(thought.markers.closing) == [token]

    def _completes_stop(self, token: int) -> bool:
        stop = self.settings.stop
        if control := self._renderer.control.by_id.get(token):
            return control.content in stop
        self._text_ids.append(token)
        if not stop or self._find_stop(self._renderer.decode_after(self._text_ids[-self._stop_reach :])) is None:
            return False
        if self.constraint:  # Within JSON, a stop string is part of the value.
            return False
        return (self.thought is None or self.thought.is_over) and self._find_stop(self._uncut_text()) is not None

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
        if new := {stop[-1] for stop in generation.watched_texts} - self._last_characters:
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
