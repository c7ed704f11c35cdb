"""Keeps the state of the running generations in NumPy arrays, so that most tokens need no per-token Python code.

A generation's index in the arrays is its batch slot, the same as that of its sequence in the scheduler.

Most tokens cannot end a generation, and are only written to its batch slot's buffer. The `Generation` object gets them
later, all at once: when a token comes that it must examine, or when the buffer is full. So a Generation lags behind its
batch slot, and `Batch.sync` brings it up to date.
"""

import numpy as np

from batchrun.core.errors import RowError
from batchrun.runtime.kernels import streams
from batchrun.runtime.kernels.filters import filters_of
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.sampling.draw import numbers_per_token
from batchrun.runtime.sampling.endings import Endings
from batchrun.runtime.sampling.generation import Generation

_BUFFER_TOKENS = 256
_FILTER_COLUMNS = 4  # `filters_of` gives a temperature, min-p, top-k and top-p for each generation.
_STREAM_WORDS = 4  # The state of a random number stream is four int64 words.


class Batch:
    """The generations that are running, with what sampling needs of them, indexed by batch slot."""

    def __init__(self, num_batch_slots: int, num_logits: int, renderer: Renderer) -> None:
        self.generations = np.full(num_batch_slots, None, object)
        self.is_writing = np.zeros(num_batch_slots, bool)  # Whether the batch slot has an unfinished generation.
        self.newest = np.zeros(num_batch_slots, np.int64)  # The generation's latest token.
        self.num_passes = np.zeros(num_batch_slots, np.int64)  # The number of forward passes since `enter`.

        self.is_sampled = np.zeros(num_batch_slots, bool)  # Whether it samples at random rather than greedily.
        self.adjusts_logits = np.zeros(num_batch_slots, bool)  # Whether it has penalties, guidance and the like.
        self.is_constrained = np.zeros(num_batch_slots, bool)
        self.has_logprobs = np.zeros(num_batch_slots, bool)
        # Its temperature, min-p, top-k and top-p, and the state of its stream of random numbers.
        self.filters = np.zeros((num_batch_slots, _FILTER_COLUMNS), np.float32)
        self.streams = np.zeros((num_batch_slots, _STREAM_WORDS), np.int64)
        # Whether it watches for a stop string, or for a marker that ends its reasoning, such as </think>.
        self._has_stop = np.zeros(num_batch_slots, bool)

        # The tokens that each Generation has not been given yet, their number, and the limit on that number. The limit
        # is lower than the buffer's size if the Generation must examine a token sooner, as when it nears `max_tokens`.
        self._buffers = np.zeros((num_batch_slots, _BUFFER_TOKENS), np.int64)
        self._num_buffered = np.zeros(num_batch_slots, np.int64)
        self._buffer_limits = np.zeros(num_batch_slots, np.int64)

        self._numbers_per_token = numbers_per_token(num_logits)
        self._endings = Endings(renderer, num_logits)

    def enter(self, batch_slot: int, generation: Generation) -> None:
        """Put a generation into a batch slot. It may have tokens already, as after preemption."""
        settings = generation.settings
        self.generations[batch_slot] = generation
        self.is_writing[batch_slot] = True
        self.num_passes[batch_slot] = 0
        self.is_sampled[batch_slot] = settings.temperature > 0
        self.adjusts_logits[batch_slot] = generation.adjusts_logits
        self.is_constrained[batch_slot] = generation.constraint is not None
        self.has_logprobs[batch_slot] = settings.logprobs is not None
        self._has_stop[batch_slot] = bool(generation.watched_texts)
        if settings.temperature > 0:
            # Skip the random numbers that its existing tokens used, so that it resumes where it left off.
            num_drawn = len(generation.token_ids) * self._numbers_per_token
            self.filters[batch_slot] = filters_of([settings])
            self.streams[batch_slot] = streams.seeded(generation.key, num_drawn)
        self._endings.include(generation)
        self._num_buffered[batch_slot] = 0
        self._buffer_limits[batch_slot] = min(generation.num_free_tokens, _BUFFER_TOKENS)

    def leave(self, batch_slot: int) -> None:
        """Bring the batch slot's generation up to date, if it has one, and empty the batch slot."""
        generation = self.sync(batch_slot)
        if generation:
            generation.num_passes += int(self.num_passes[batch_slot])
            self.generations[batch_slot] = None
            self.is_writing[batch_slot] = False

    def sync(self, batch_slot: int) -> Generation | None:
        """Hand a batch slot's buffered tokens to its generation, and return the generation."""
        generation = self.generations[batch_slot]
        num_buffered = self._num_buffered[batch_slot]
        if generation and num_buffered:
            generation.extend(self._buffers[batch_slot, :num_buffered].tolist())
            self._num_buffered[batch_slot] = 0
            self._buffer_limits[batch_slot] -= num_buffered
        return generation

    def among(self, batch_slots: np.ndarray, has_feature: np.ndarray) -> dict[int, Generation]:
        """Return the generations that have a feature, keyed by their index in `batch_slots`.

        `has_feature` is one of this class's arrays of flags, such as `has_logprobs`.
        """
        rows = np.flatnonzero(has_feature[batch_slots])
        generations = self.generations[batch_slots[rows]]
        return dict(zip(rows.tolist(), generations.tolist(), strict=True))

    def fail(self, batch_slot: int, error: RowError) -> None:
        """End the generation in a batch slot with an error."""
        self.generations[batch_slot].error = error
        self.is_writing[batch_slot] = False

    def append(self, batch_slots: np.ndarray, tokens: np.ndarray) -> None:
        """Give the generation in each batch slot its next token, which may end it."""
        self.newest[batch_slots] = tokens
        sampled_batch_slots = batch_slots[self.is_sampled[batch_slots]]
        if len(sampled_batch_slots):
            used_streams = self.streams[sampled_batch_slots]
            self.streams[sampled_batch_slots] = streams.advanced(used_streams, self._numbers_per_token)

        num_buffered = self._num_buffered[batch_slots]
        is_buffer_full = num_buffered == self._buffer_limits[batch_slots]
        needs_examining = is_buffer_full | self._endings.may_end(tokens, self._has_stop[batch_slots])
        is_buffered = ~needs_examining
        self._buffers[batch_slots[is_buffered], num_buffered[is_buffered]] = tokens[is_buffered]
        self._num_buffered[batch_slots] = num_buffered + is_buffered

        self._examine(batch_slots[needs_examining], tokens[needs_examining])

    def append_forced(self, batch_slot: int, max_count: int) -> list[int]:
        """Give a generation up to `max_count` tokens that its constraint forces, as if drawn. Return those tokens."""
        generation = self.generations[batch_slot]
        tokens: list[int] = []
        while len(tokens) < max_count and generation.is_writing:
            token = generation.forced_token()
            if token is None:
                break
            self.append(np.array([batch_slot]), np.array([token]))
            tokens.append(token)
        return tokens

    def _examine(self, batch_slots: np.ndarray, tokens: np.ndarray) -> None:
        """Flush each buffer, and pass the new token to `Generation.append`. This is the slow path, a Python loop."""
        has_buffered = self._num_buffered[batch_slots] > 0
        for batch_slot in batch_slots[has_buffered].tolist():
            self.sync(batch_slot)
        generations = self.generations[batch_slots].tolist()
        for generation, token in zip(generations, tokens.tolist(), strict=True):
            generation.append(token)
        self.is_writing[batch_slots] = [generation.is_writing for generation in generations]
        buffer_limits = [min(generation.num_free_tokens, _BUFFER_TOKENS) for generation in generations]
        self._buffer_limits[batch_slots] = buffer_limits
