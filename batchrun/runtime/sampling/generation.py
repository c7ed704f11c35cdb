"""Collects the tokens of one generation, decides when it ends, and builds its text and result columns.

It lives on the host, and knows nothing of how its tokens were chosen, so every engine uses it. A reasoning model's
reply starts with a "thought", such as <think>...</think>, which is kept apart from the answer (see `thought.py`).
"""

from typing import Any

from batchrun.core.errors import RowError
from batchrun.core.settings.table import Settings
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.sampling.constraints import Constraint
from batchrun.runtime.sampling.repetition import Repeats
from batchrun.runtime.sampling.thought import DECODE_MARGIN, Thought


class Generation:
    """Takes the tokens of one reply, until `finish_reason` or `error` is set."""

    def __init__(
        self, renderer: Renderer, settings: Settings, prompt: Prompt, key: str, constraint: Constraint | None = None
    ) -> None:
        """`key` is the seed for this generation's random numbers."""
        self.settings = settings
        self.key = key
        self.max_tokens = prompt.max_tokens
        self._renderer = renderer
        self._is_continued = prompt.is_continued  # The reply continues the prompt's text, so a leading space is kept.
        self._after_answer = prompt.after_answer  # The chat template's text after an answer, which `text` strips.
        # Whether the prompt and `max_tokens` fill the context, so that raising `max_tokens` would not help.
        self._fills_context = len(prompt.token_ids) + prompt.max_tokens == renderer.max_length

        # These decide which tokens may come next, and which of them end the generation.
        self.constraint = constraint
        self.repeats = Repeats(settings, prompt.token_ids) if Repeats.are_needed(settings) else None
        self.thought: Thought | None = None
        if renderer.markers and prompt.is_thinking is not False:  # None means that the model may open a thought itself.
            self.thought = Thought(
                renderer,
                is_open=bool(prompt.is_thinking),
                budget=settings.thinking_budget,
                is_constrained=bool(constraint),
            )
        has_thinking_budget = self.thought is not None and settings.thinking_budget is not None
        # Picking the best token obeys a constraint by itself, so that alone needs no adjusted copy of the logits.
        masks_logits = constraint and (settings.temperature > 0 or self.thought)
        self.adjusts_logits = bool(
            self.repeats or masks_logits or has_thinking_budget or settings.guidance != 1 or settings.sanitize_logits
        )
        # The ids of the EOS tokens.
        self.ends = frozenset() if settings.ignore_eos else renderer.eos_token_ids | prompt.extra_end_token_ids
        # Every text token holds at least one byte, so a new stop string lies within the last `_stop_window` tokens.
        longest_stop_bytes = max((len(text.encode()) for text in settings.stop), default=0)
        self._stop_window = longest_stop_bytes + DECODE_MARGIN

        # These hold the output so far.
        self.token_ids: list[int] = []
        self._text_ids: list[int] = []  # The answer's tokens, without the thought and without control tokens.
        self._checked_answer: str | None = None  # A constrained answer's text, once it is whole and has been checked.
        # Each token adds 1 + 2k values: its own log-probability, the ids of the k likeliest tokens, and their
        # log-probabilities. The list is flat, so that the garbage collector has few objects to visit.
        self.logprobs: list[Any] = []
        self.num_sanitized = 0  # The number of NaN or infinite logits that were replaced.
        self.num_passes = 0  # The number of forward passes that it took.
        self.finish_reason: str | None = None
        self.error: RowError | None = None

    @property
    def is_writing(self) -> bool:
        return not (self.finish_reason or self.error)

    @property
    def is_thinking(self) -> bool:
        """Whether the next token belongs to a thought, or to a forced marker or header before the answer."""
        return bool(self.thought and (self.thought.is_open or self.thought.only_tokens))

    @property
    def watched_texts(self) -> tuple[str, ...]:
        """The texts whose last token must go through `append`: the stop strings, and a thought's closing marker."""
        if self.thought:
            return (*self.settings.stop, self.thought.markers.closing)
        return self.settings.stop

    @property
    def num_free_tokens(self) -> int:
        """The number of tokens that may take the fast path, `extend`, before one must go through `append`."""
        # The first token always goes through `append`. A constraint or a penalty needs to see every token.
        if not self.token_ids or self.constraint or self.repeats:
            num_free = 0
        else:
            num_free = self.max_tokens - len(self.token_ids) - 1  # `append` must see the token that hits the limit.
        if self.thought and not self.thought.is_over:
            return min(num_free, self.thought.num_free_tokens)
        return num_free

    def forced_token(self) -> int | None:
        """Return the next token if the constraint leaves no choice, and nothing else needs its logits."""
        settings = self.settings
        reads_logits = settings.logprobs is not None or settings.sanitize_logits or settings.guidance != 1
        may_think = self.thought is not None and (self.is_thinking or not self.thought.is_over)
        if self.constraint is None or reads_logits or may_think or settings.no_repeat_ngram:
            return None
        return self.constraint.forced_token()

    def extend(self, tokens: list[int]) -> None:
        """Take tokens without examining them. `Endings` must have found that none of them can end the generation."""
        self.token_ids += tokens
        if self.thought and self.thought.is_open:
            self.thought.token_ids.extend(tokens)
        else:
            self._text_ids.extend(tokens)

    def append(self, token: int) -> None:
        """Take one token, and end the generation on EOS, a stop token, a stop string or `max_tokens`."""
        is_eos = token in self.ends and not self._closes_thought(token)
        is_stop_token = token in self.settings.stop_token_ids
        # `is_thought` says that the token belongs to the thought, and not to the answer.
        if is_eos or is_stop_token:
            is_thought = self.is_thinking
        elif self.thought is not None and not self.thought.is_over:
            is_thought = self.thought.takes(token)  # This also advances the thought's state.
        else:
            is_thought = False

        if is_thought:
            self._text_ids = []  # Any tokens collected so far were really the start of the thought's opening marker.
        elif self.constraint:
            self.error = self.constraint.accept(token)
            if self.error:
                return
        if self.repeats:
            self.repeats.append(token)
        self.token_ids.append(token)

        if is_eos:
            self.finish_reason = "eos"
        elif is_stop_token or (not is_thought and self._add_text_and_check_stop(token)):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_tokens:
            is_whole = self.constraint and self.constraint.is_complete and not self.is_thinking
            self.finish_reason = "stop" if is_whole else "length"

        if self.constraint and self.finish_reason:
            outcome = self._constrained_answer(self.constraint)
            if isinstance(outcome, RowError):
                self.error = outcome
            else:
                self._checked_answer = outcome

    def text(self) -> str | None:
        """Return the answer's text, up to the first stop string. Return None for a model without a tokenizer."""
        if self.constraint:
            if self._checked_answer is not None:
                return self._checked_answer
            return self.constraint.text(self._text_ids)

        text = self._uncut_text()
        if self._after_answer and text.rstrip().endswith(self._after_answer):
            text = text.rstrip().removesuffix(self._after_answer).rstrip()
        if not self._renderer.has_tokenizer:
            return None
        return text[: self._find_stop(text)]

    def reasoning(self) -> str | None:
        """Return the text of the thought, if there was one."""
        if not self.thought:
            return None
        reasoning, _ = self.thought.parts()
        return reasoning

    def columns(self) -> dict[str, Any]:
        """Return the generation's columns of the output row."""
        columns: dict[str, Any] = {
            "text": self.text(),
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
        }
        if self.settings.logprobs is not None:
            num_top = min(self.settings.logprobs, self._renderer.config.vocab_size)
            columns |= self._logprob_columns(num_top)
        return columns

    def _logprob_columns(self, num_top: int) -> dict[str, Any]:
        """Unpack `logprobs`, which has the `num_top` likeliest tokens at each position, into result columns."""
        spelling = self._renderer.spelling  # This maps a token id to its text.
        values_per_token = 1 + 2 * num_top
        top_logprobs = []
        for tokens_start in range(1, len(self.logprobs) + 1, values_per_token):
            logprobs_start = tokens_start + num_top
            tokens = self.logprobs[tokens_start:logprobs_start]
            logprobs = self.logprobs[logprobs_start : logprobs_start + num_top]
            alternatives = [
                {"token_id": token, "token": spelling(token), "logprob": logprob}
                for token, logprob in zip(tokens, logprobs, strict=True)
            ]
            top_logprobs.append(alternatives)
        return {
            "tokens": list(map(spelling, self.token_ids)),
            "logprobs": self.logprobs[::values_per_token],
            "top_logprobs": top_logprobs,
        }

    def _uncut_text(self) -> str:
        """Return the answer's text, with any stop string still in it."""
        if self.thought:
            # The last token before the answer may also contain the answer's first characters.
            _, answer_start = self.thought.parts()
            if answer_start is not None:
                return (answer_start + self._renderer.decode_after(self._text_ids)).lstrip()
        if self._is_continued:
            return self._renderer.decode_after(self._text_ids)
        return self._renderer.decode(self._text_ids)

    def _constrained_answer(self, constraint: Constraint) -> str | RowError:
        """Return the text of a finished generation, or an error if it does not satisfy the constraint."""
        is_valid = not self.is_thinking and constraint.matcher.is_accepting()
        if self.finish_reason != "length":
            if is_valid:
                return constraint.answer(self._text_ids)
            return constraint.unfinished(
                "the model ended its reply first; sample at a temperature above 0, with a new seed"
            )
        # A truncated output is accepted only for a regex. Truncated JSON can be valid but wrong, like 12 cut from 123.
        if is_valid and constraint.is_pattern:
            return constraint.answer(self._text_ids)

        if self._fills_context:
            limit = "the room that is left for max_tokens"
            remedy = "shorten the prompt"
        else:
            limit = "max_tokens"
            remedy = "raise max_tokens"
        if self.is_thinking:
            remedy += ", or give a thinking_budget"
        elif not constraint.is_pattern:
            remedy += ", or bound the schema with maxLength and maxItems"
        return constraint.unfinished(f"it was cut at {limit} ({self.max_tokens}); {remedy}")

    def _closes_thought(self, token: int) -> bool:
        """Return whether the token ends an open thought. Some models do that with the token that also ends a turn."""
        thought = self.thought
        if thought is None or not thought.is_open:
            return False
        return self._renderer.marker_tokens(thought.markers.closing) == [token]

    def _add_text_and_check_stop(self, token: int) -> bool:
        """Add a token to the answer's text, unless it is a control token. Return whether it completes a stop string."""
        stop_strings = self.settings.stop
        control_token = self._renderer.control.by_id.get(token)
        if control_token:
            return control_token.content in stop_strings
        self._text_ids.append(token)
        if not stop_strings:
            return False

        # Check the last few tokens first. That is cheap, and usually shows that there is no stop string.
        recent_text = self._renderer.decode_after(self._text_ids[-self._stop_window :])
        if self._find_stop(recent_text) is None:
            return False
        if self.constraint:  # Within JSON, a stop string is part of the value.
            return False
        if self.thought is not None and not self.thought.is_over:  # This text may yet prove to open a thought.
            return False
        return self._find_stop(self._uncut_text()) is not None

    def _find_stop(self, text: str) -> int | None:
        """Return the index of the earliest stop string in the text, or None if it has none."""
        indices = map(text.find, self.settings.stop)
        return min((index for index in indices if index >= 0), default=None)
