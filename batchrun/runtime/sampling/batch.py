"""The running generations as arrays, so that a token which ends nothing costs no Python.

A generation has the same batch slot ("lane") as its sequence in the scheduler. Most tokens cannot end it, and are only
written to that slot's buffer. The `Generation` object gets them later, all at once: when a token comes that it must
examine, or when the buffer is full. So a Generation lags behind its batch slot, and `Batch.sync` brings it up to date.
"""

import numpy as np

from batchrun.core.errors import RowError
from batchrun.runtime.kernels import streams
from batchrun.runtime.kernels.filters import filters_of
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.sampling.endings import Endings
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.sampling.race import numbers_per_token

_BUFFER_TOKENS = 256
_FILTER_COLUMNS = 4  # In a row of `filters_of`.
_STREAM_WORDS = 4  # In the state of a random stream.


class Batch:
    """The generations that are running, with what sampling needs of them, indexed by batch slot."""

    def __init__(self, num_lanes: int, num_logits: int, renderer: Renderer) -> None:
        self.generations = np.full(num_lanes, None, object)
        self.is_writing = np.zeros(num_lanes, bool)  # The batch slot has a generation, which has not ended.
        self.newest = np.zeros(num_lanes, np.int64)  # Its latest token.
        self.num_passes = np.zeros(num_lanes, np.int64)  # Forward passes since it entered.

        self.is_sampled = np.zeros(num_lanes, bool)  # Otherwise it is greedy.
        self.adjusts_logits = np.zeros(num_lanes, bool)
        self.has_logprobs = np.zeros(num_lanes, bool)
        self.filters = np.zeros((num_lanes, _FILTER_COLUMNS), np.float32)
        self.streams = np.zeros((num_lanes, _STREAM_WORDS), np.int64)
        self._has_stop = np.zeros(num_lanes, bool)

        # The tokens that each Generation has not been given yet, their number, and the most that there may be.
        self._buffers = np.zeros((num_lanes, _BUFFER_TOKENS), np.int64)
        self._num_buffered = np.zeros(num_lanes, np.int64)
        self._buffer_limits = np.zeros(num_lanes, np.int64)

        self._numbers_per_token = numbers_per_token(num_logits)
        self._endings = Endings(renderer, num_logits)

    def enter(self, lane: int, generation: Generation) -> None:
        """Put a generation into a batch slot. It may have tokens already, as after preemption."""
        settings = generation.settings
        self.generations[lane] = generation
        self.is_writing[lane] = True
        self.num_passes[lane] = 0
        self.is_sampled[lane] = settings.temperature > 0
        self.adjusts_logits[lane] = generation.adjusts_logits
        self.has_logprobs[lane] = settings.logprobs is not None
        self._has_stop[lane] = bool(generation.watched_texts)
        if settings.temperature > 0:
            num_drawn = len(generation.token_ids) * self._numbers_per_token
            self.filters[lane] = filters_of([settings])
            self.streams[lane] = streams.seeded(generation.key, num_drawn)
        self._endings.include(generation)
        self._num_buffered[lane] = 0
        self._buffer_limits[lane] = min(generation.num_free_tokens, _BUFFER_TOKENS)

    def leave(self, lane: int) -> None:
        """Empty a batch slot, once its generation, if it has one, is up to date."""
        generation = self.sync(lane)
        if generation:
            generation.num_passes += int(self.num_passes[lane])
            self.generations[lane] = None
            self.is_writing[lane] = False

    def sync(self, lane: int) -> Generation | None:
        """Hand a batch slot's buffered tokens to its generation, and return that."""
        generation = self.generations[lane]
        num_buffered = self._num_buffered[lane]
        if generation and num_buffered:
            generation.extend(self._buffers[lane, :num_buffered].tolist())
            self._num_buffered[lane] = 0
            self._buffer_limits[lane] -= num_buffered
        return generation

    def among(self, lanes: np.ndarray, has_feature: np.ndarray) -> dict[int, Generation]:
        """Return the generations that have a feature, by their indices in `lanes`. `has_feature` is by batch slot."""
        rows = np.flatnonzero(has_feature[lanes])
        generations = self.generations[lanes[rows]]
        return dict(zip(rows.tolist(), generations.tolist(), strict=True))

    def fail(self, lane: int, error: RowError) -> None:
        """End the generation in a batch slot with an error."""
        self.generations[lane].error = error
        self.is_writing[lane] = False

    def append(self, lanes: np.ndarray, tokens: np.ndarray) -> None:
        """Give the generation in each batch slot its next token, which may end it."""
        self.newest[lanes] = tokens
        sampled_lanes = lanes[self.is_sampled[lanes]]
        if len(sampled_lanes):
            self.streams[sampled_lanes] = streams.advanced(self.streams[sampled_lanes], self._numbers_per_token)

        num_buffered = self._num_buffered[lanes]
        is_buffer_full = num_buffered == self._buffer_limits[lanes]
        is_examined = is_buffer_full | self._endings.may_end(tokens, self._has_stop[lanes])
        is_buffered = ~is_examined
        self._buffers[lanes[is_buffered], num_buffered[is_buffered]] = tokens[is_buffered]
        self._num_buffered[lanes] = num_buffered + is_buffered

        self._examine(lanes[is_examined], tokens[is_examined])

    def _examine(self, lanes: np.ndarray, tokens: np.ndarray) -> None:
        """Have each Generation take its token itself, after those in its buffer. This costs Python for each one."""
        for lane in lanes[self._num_buffered[lanes] > 0].tolist():
            self.sync(lane)
        generations = self.generations[lanes].tolist()
        for generation, token in zip(generations, tokens.tolist(), strict=True):
            generation.append(token)
        self.is_writing[lanes] = [generation.is_writing for generation in generations]
        self._buffer_limits[lanes] = [min(generation.num_free_tokens, _BUFFER_TOKENS) for generation in generations]
