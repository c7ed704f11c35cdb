"""Defines the base classes for the kinds of request.

- A `Kind` builds a query's prompts, and turns the model's results for them into the answer's fields.
- A `ReadingKind` samples no tokens. It runs each prompt once and extracts a few numbers, a `Reading`, from the output.
- A `Decision` is a `ReadingKind` whose answer is a probability for each of the query's choices (also called options).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from batchrun.core.requests import Example, Query
from batchrun.core.verdicts import softmax, verdict_of
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Prompt, Renderer

Columns = dict[str, Any]  # Fields of an `Answer`, by name.


class TokenScore(NamedTuple):
    """How likely the model found one given token, after those before it."""

    logprob: float
    is_greedy: bool  # Whether greedy decoding would have chosen it.
    # These are set only if the prompt has `num_likeliest`. The likeliest token has the rank 1, and comes first.
    rank: int | None = None
    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()


class Reading(NamedTuple):
    """The numbers extracted from the model's output for one prompt."""

    # Usually the logits of the candidate tokens, such as the options' letters. A kind may store other finite scores.
    logits: list[float]
    # The candidate tokens' total probability under the whole vocabulary, or None if that was not computed.
    mass: float | None = None
    # Whether the most likely token in the whole vocabulary is one of the candidates.
    top_is_letter: bool | None = None
    # The last token's hidden states as fp32 bytes. They are set only when collecting data to fit a linear probe.
    states: bytes | None = None
    # These two serve a chosen strategy: which of its views the prompt belongs to, and the last layer's hidden state.
    view_index: int = 0
    final_state: np.ndarray | None = None
    token_scores: Sequence[TokenScore] = ()  # There is one for each of the prompt's `scored_ids`.

    @classmethod
    def of_scored_tokens(cls, scores: Sequence[TokenScore]) -> "Reading":
        """Return the reading of a prompt with `scored_ids`. Its only logit is their total log-probability."""
        return cls([sum(score.logprob for score in scores)], token_scores=scores)

    @property
    def probabilities(self) -> list[float]:
        return softmax(self.logits)

    @property
    def is_finite(self) -> bool:
        """Whether the probabilities and the mass are finite. This allows some logits, but not all, to be -inf."""
        return math.isfinite(sum(self.probabilities) + (self.mass or 0))


# A function that waits for work already launched on the device, and returns each prompt's reading.
Readout = Callable[[], Iterable[Reading]]


def right_options(example: Example) -> tuple[int, ...]:
    """Return the indices of the correct options in a decision's few-shot example."""
    assert not isinstance(example.answer, str)
    return example.answer


class Kind(ABC):
    """Handles one kind of request. A single instance serves all queries, so it must not keep state."""

    @abstractmethod
    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        """Return the prompts that the model must run for a query, or raise RowError."""

    @abstractmethod
    def columns(self, query: Query, results: list[Any]) -> Columns:
        """Return the answer's fields, given one Reading per prompt (in order) or one Generation per sample."""

    def token_columns(self, query: Query, prompts: list[Prompt], results: list[Any], renderer: Renderer) -> Columns:
        """Return any further fields that spell out the prompts' own tokens."""
        return {}


class ReadingKind(Kind):
    """A kind whose answer is read from the model's output for its prompts."""

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        """Start computing the readings on the device, and return a function that waits for them.

        The prompts may belong to different queries. Each has one of the `rows`, for its last token. `network.logits`
        turns rows into logits. They are final hidden states only if the model supports `Feature.HIDDEN_STATES`, and may
        otherwise be logits already. `at_exit` is true if they come from the model's early exit, not its last layer.

        The engine itself reads a prompt that has `scored_ids`, so a kind that makes no others needs no `read`.
        """
        raise NotImplementedError

    def interpreted(self, prompt: Prompt, reading: Reading) -> Reading:
        """Convert the raw logits of the prompt's `choice_token_ids` into the reading that `columns` expects."""
        return reading


class Decision(ReadingKind):
    """A kind that gives a probability to each of a query's choices."""

    @abstractmethod
    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        """Combine the readings into the options' `probabilities`, plus supporting columns such as `logits`."""

    def verdict(self, query: Query, probabilities: list[float]) -> Columns:
        """Return the columns that follow from the probabilities alone, such as the chosen option."""
        return verdict_of(query, probabilities)

    def columns(self, query: Query, results: list[Reading]) -> Columns:
        columns: Columns = {
            "type": query.primitive or query.question_type,
            "calibrated": False,
            "projection": "full_head",  # This says what produced the logits: by default, the whole LM head.
            "scoring": query.settings.scoring,
        }
        columns |= self.weigh(query, results)
        if query.head:  # A linear probe replaced the LM head.
            columns["projection"] = "fitted_head"
        return columns | self.verdict(query, columns["probabilities"])
