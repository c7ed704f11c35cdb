"""Tokenises long documents on other threads, before the engine's thread renders their prompts.

The tokenizer releases the GIL, so this work overlaps with launching steps. splicing.py then joins a document's tokens
to those of the text around it.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from batchrun.core.requests import Query
from batchrun.runtime.prompts.control_tokens import PIECE_CHARACTERS, Tokens

_MIN_CHARACTERS = 1000  # Splicing tokenises some 100 tokens, so it does not pay for a shorter text.
_THREADS = 4


class Passage(NamedTuple):
    """A part of a prompt, which is being tokenised by itself."""

    text: str
    encodings: Future[list[Any]]

    def tokens(self) -> Tokens:
        """Wait for the tokens."""
        (encoding,) = self.encodings.result()
        return Tokens(encoding.ids, encoding.offsets)


class ReadAhead:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tokenise")
        self._previous_text = ""

    def start(self, query: Query) -> Passage | None:
        """Start tokenising the query's document or prompt, unless it is short or the previous query had it too."""
        text = query.document or query.prompt or ""
        if text == self._previous_text or not _MIN_CHARACTERS <= len(text) <= PIECE_CHARACTERS:
            return None
        self._previous_text = text
        stripped = text.strip()  # Many chat templates trim a message.
        # Unlike `encode`, `encode_batch` releases the GIL.
        return Passage(
            stripped, self._threads.submit(self._tokenizer.encode_batch, [stripped], add_special_tokens=False)
        )
