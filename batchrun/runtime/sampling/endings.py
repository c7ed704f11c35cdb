"""A vectorised test of which tokens in a batch might end their generation. `Batch` just buffers all the others."""

import numpy as np

from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.sampling.generation import Generation

# What a token decodes to if it holds only some of a character's bytes.
_PARTIAL_CHARACTER = "\ufffd"


class Endings:
    """Flags the tokens that might end any generation passed to `include`. It has false positives, but misses none."""

    def __init__(self, renderer: Renderer, num_logits: int) -> None:
        self._renderer = renderer
        self._ending_ids: set[int] = set()  # Control tokens, EOS tokens and stop tokens.
        self._last_characters: set[str] = set()  # The last character of each stop string.

        # These lookup tables are indexed by token id.
        self._is_ending = np.zeros(num_logits, bool)
        self._may_complete_stop = np.zeros(num_logits, bool)
        self._is_cached = np.zeros(num_logits, bool)  # Whether its `_may_complete_stop` entry is up to date.

        self._include_ids(set(renderer.control.by_id))

    def include(self, generation: Generation) -> None:
        """Watch for this generation's EOS tokens, stop tokens and stop strings too."""
        self._include_ids({*generation.ends, *generation.settings.stop_token_ids})
        # `watched_texts` are the stop strings, and any marker that ends the model's reasoning, such as </think>.
        new_characters = {text[-1] for text in generation.watched_texts} - self._last_characters
        if new_characters:
            self._last_characters |= new_characters
            if not "".join(new_characters).isascii():  # A multi-byte character may be split across tokens.
                self._last_characters.add(_PARTIAL_CHARACTER)
            self._is_cached[:] = False

    def may_end(self, tokens: np.ndarray, has_stop: np.ndarray) -> np.ndarray:
        """Return whether each token might end its generation. `has_stop` says which ones have `watched_texts`.

        Only a token that contains a stop string's last character can complete that string. A token is decoded the
        first time that it appears, and the result is cached.
        """
        uncached = tokens[has_stop & ~self._is_cached[tokens]]
        for token in set(uncached.tolist()):
            text = self._renderer.decode([token, token])  # Twice, since a decoder may drop a leading space.
            self._may_complete_stop[token] = not self._last_characters.isdisjoint(text)
            self._is_cached[token] = True
        return self._is_ending[tokens] | (has_stop & self._may_complete_stop[tokens])

    def _include_ids(self, token_ids: set[int]) -> None:
        new_ids = token_ids - self._ending_ids
        if new_ids:
            self._ending_ids |= new_ids
            ids_with_logits = [token for token in new_ids if token < len(self._is_ending)]
            self._is_ending[ids_with_logits] = True
