"""Defines what the engine needs of an encoder, and the pieces that it works on."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns


class Piece(NamedTuple):
    """One sequence for the network. A query has several if it has several texts, or a long one."""

    content: Any  # What the encoder's `run` takes: a text, or token ids.
    num_tokens: int
    group: Hashable = None  # Only pieces of one group can share a batch.
    text_index: int = 0  # Which of the query's texts it comes from.
    end: int = 0  # The number of that text's characters that have been read by the end of this piece.


class Encoder(ABC):
    """A loaded encoder."""

    num_layers: int
    pads = True  # Whether the sequences of a batch are padded to one length.
    kernels_name: str | None = None  # It is set if the network runs through batchrun's kernels.

    @abstractmethod
    def pieces(self, query: Query) -> list[Piece]:
        """Return the sequences to run for a query, or raise RowError."""

    @abstractmethod
    def run(self, pieces: list[Piece]) -> np.ndarray:
        """Return the network's output for pieces of one group, as [pieces, width] in fp32."""

    @abstractmethod
    def columns(self, query: Query, pieces: list[Piece], outputs: np.ndarray) -> Columns:
        """Return the fields of a query's answer, given the outputs for all its pieces."""


def too_long(query: Query, num_tokens: int, limit: int, remedy: str) -> RowError:
    """Return the error for a text that the model cannot read whole."""
    problem = f"it has {num_tokens:,} tokens, and the model reads {limit:,}; {remedy}"
    return RowError(ErrorCode.TOO_LONG, query.input_field, problem)


def holds_special_token(text: str, tokenizer: Any) -> bool:
    """Return whether a text spells one of the tokenizer's own tokens, such as [SEP]."""
    return any(token in text for token in tokenizer.all_special_tokens)


def special_token_error(query: Query) -> RowError:
    """Return the error for a text whose [SEP] or the like cannot be told from those of the model's own template."""
    problem = "it holds one of the model's own tokens, which this model's template would obey; remove that from it"
    return RowError(ErrorCode.UNSUPPORTED, query.input_field, problem)
