"""The running generations as arrays, so that a token which ends nothing costs no Python."""

import numpy as np

from batchrun.core.errors import RowError
from batchrun.runtime.kernels import streams
from batchrun.runtime.kernels.filters import filters_of
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.sampling.generation import Endings, Generation
from batchrun.runtime.sampling.race import numbers_per_token

_MOST_UNSEEN = 256


class Batch:
    """A generation has the lane of its sequence. Its tokens gather here until it must see one.

    So a Generation lags behind its lane, and `sync` brings it up to date.
    """

    def __init__(self, num_lanes: int, num_logits: int, renderer: Renderer) -> None:
        self.generations = np.full(num_lanes, None, object)
        self.is_writing = np.zeros(num_lanes, bool)  # The lane has a generation, which has not ended.
        self.newest = np.zeros(num_lanes, np.int64)
        self.num_passes = np.zeros(num_lanes, np.int64)
        self.is_sampled, self.adjusts_logits, self.has_logprobs, self._has_stop = np.zeros((4, num_lanes), bool)
        self.filters = np.zeros((num_lanes, 4), np.float32)
        self.streams = np.zeros((num_lanes, 4), np.int64)
        self._unseen = np.zeros((num_lanes, _MOST_UNSEEN), np.int64)
        self._num_unseen, self._most_unseen = np.zeros((2, num_lanes), np.int64)
        self._numbers_per_token = numbers_per_token(num_logits)
        self._endings = Endings(renderer, num_logits)

    def enter(self, lane: int, generation: Generation) -> None:
        """It may have tokens already."""
        settings = generation.settings
        self.generations[lane], self.is_writing[lane], self.num_passes[lane] = generation, True, 0
        self.adjusts_logits[lane], self.has_logprobs[lane] = generation.adjusts_logits, settings.logprobs is not None
        self.is_sampled[lane], self._has_stop[lane] = settings.temperature > 0, bool(generation.watched_texts)
        if settings.temperature > 0:
            num_drawn = len(generation.token_ids) * self._numbers_per_token
            self.filters[lane], self.streams[lane] = filters_of([settings]), streams.seeded(generation.key, num_drawn)
        self._endings.include(generation)
        self._num_unseen[lane], self._most_unseen[lane] = 0, min(generation.num_free_tokens, _MOST_UNSEEN)

    def leave(self, lane: int) -> None:
        if generation := self.sync(lane):
            generation.num_passes += int(self.num_passes[lane])
            self.generations[lane], self.is_writing[lane] = None, False

    def sync(self, lane: int) -> Generation | None:
        generation = self.generations[lane]
        if generation and (count := self._num_unseen[lane]):
            generation.extend(self._unseen[lane, :count].tolist())
            self._num_unseen[lane], self._most_unseen[lane] = 0, self._most_unseen[lane] - count
        return generation

    def among(self, lanes: np.ndarray, has_feature: np.ndarray) -> dict[int, Generation]:
        """The generations that have a feature, by their places in `lanes`."""
        places = np.flatnonzero(has_feature[lanes])
        return dict(zip(places.tolist(), self.generations[lanes[places]].tolist(), strict=True))

    def fail(self, lane: int, error: RowError) -> None:
        self.generations[lane].error, self.is_writing[lane] = error, False

    def append(self, lanes: np.ndarray, tokens: np.ndarray) -> None:
        """Gives each generation its next token, which may end it."""
        self.newest[lanes] = tokens
        if len(sampled := lanes[self.is_sampled[lanes]]):
            self.streams[sampled] = streams.advanced(self.streams[sampled], self._numbers_per_token)
        counts = self._num_unseen[lanes]
        must_see = (counts == self._most_unseen[lanes]) | self._endings.may_end(tokens, self._has_stop[lanes])
        self._unseen[lanes[~must_see], counts[~must_see]] = tokens[~must_see]
        self._num_unseen[lanes] = counts + ~must_see
        seeing = lanes[must_see]
        for lane in seeing[counts[must_see] > 0].tolist():
            self.sync(lane)
        generations = self.generations[seeing].tolist()
        for generation, token in zip(generations, tokens[must_see].tolist(), strict=True):
            generation.append(token)
        self.is_writing[seeing] = [each.is_writing for each in generations]
        self._most_unseen[seeing] = [min(each.num_free_tokens, _MOST_UNSEEN) for each in generations]
