"""The base classes of the kinds of request.

A `Kind` makes a query's prompts and its answer. A `ReadingKind` generates nothing, and reads the model's output for
its prompts. A `Decision` is one of those, whose readings give a probability to each of the query's choices.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from batchrun.core.requests import Example, Query, scale_of
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Prompt, Renderer

Columns = dict[str, Any]  # Fields of an `Answer`, by name.


class Reading(NamedTuple):
    """What has been read from the model's output for one prompt."""

    # For a decision, the logits of some tokens. Another kind may put any numbers here, if they are finite.
    logits: list[float]
    # The probability of those tokens together. It is None if nothing is known of the rest of the vocabulary.
    mass: float | None = None
    # Whether the likeliest token of all is among them.
    top_is_letter: bool | None = None
    # The hidden states in fp32, where a linear probe is yet to be fitted.
    states: bytes | None = None

    @property
    def probabilities(self) -> list[float]:
        return softmax(self.logits)

    @property
    def is_finite(self) -> bool:
        """Whether an answer can be made of it. Some of the logits may be minus infinity, but not all."""
        return math.isfinite(sum(self.probabilities) + (self.mass or 0))


# Waits for work that has been launched on the device, and returns each prompt's reading.
Readout = Callable[[], Iterable[Reading]]


def softmax(logits: list[float]) -> list[float]:
    """Return the probabilities for these logits. Logits that are not finite may give NaN, without a warning."""
    with np.errstate(invalid="ignore"):
        logprobs = np.array(logits) - np.logaddexp.reduce(logits)
        return np.exp(logprobs).tolist()


def right_options(example: Example) -> tuple[int, ...]:
    """Return the indices of the right options of a decision's few-shot example."""
    assert not isinstance(example.answer, str)
    return example.answer


class Kind(ABC):
    """How one kind of request is answered. One instance serves all queries, so it keeps no state."""

    @abstractmethod
    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        """Return the prompts that the model must run for a query, or raise RowError."""

    @abstractmethod
    def columns(self, query: Query, results: list[Any]) -> Columns:
        """Return the answer's fields, given each branch's Generation or Reading in the order of the prompts."""


class ReadingKind(Kind):
    """A kind whose answer is read from the model's output for its prompts."""

    @abstractmethod
    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        """Launch the reading of prompts of any number of queries, and return a function that waits for it.

        `rows` are final hidden states, [rows, hidden], which `network.logits` takes. A prompt has one row for each of
        its `scored_ids`, or else that of its last token. `at_exit` says that they come from the model's early exit.
        """

    def interpreted(self, prompt: Prompt, reading: Reading) -> Reading:
        """Return the reading that `columns` takes, given the plain one of the prompt's `choice_token_ids`."""
        return reading


class Decision(ReadingKind):
    """A kind that gives a probability to each of a query's choices."""

    @abstractmethod
    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        """Return the options' `probabilities`, and the columns that tell how they came about."""

    def verdict(self, query: Query, probabilities: list[float]) -> Columns:
        """Return the columns that follow from the probabilities alone, such as the chosen option."""
        choices = query.choices or []
        best = int(np.argmax(probabilities))
        is_ordered = query.question_type == "ordered"
        is_true_or_false = query.question_type == "noul"
        return {
            "choice": choices[best],
            "choice_index": best,
            "expected_value": float(np.dot(probabilities, scale_of(choices))) if is_ordered else None,
            "yes_probability": probabilities[0] if is_true_or_false else None,
        }

    def columns(self, query: Query, results: list[Reading]) -> Columns:
        columns: Columns = {
            "type": query.primitive or query.question_type,
            "calibrated": False,
            "projection": "full_head",
            "scoring": query.settings.scoring,
        }
        columns |= self.weigh(query, results)
        if query.head:
            columns["projection"] = "fitted_head"
        return columns | self.verdict(query, columns["probabilities"])
