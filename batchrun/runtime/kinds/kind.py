"""What a kind of request provides, and what all decisions have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from batchrun.core.requests import Example, Query, scale_of
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Prompt, Renderer

Columns = dict[str, Any]


class Reading(NamedTuple):
    """The logits of some tokens. Without a mass, nothing is known of the others."""

    logits: list[float]
    mass: float | None = None
    top_is_letter: bool | None = None
    states: bytes | None = None  # In fp32, where a head is yet to be fitted.

    @property
    def probabilities(self) -> list[float]:
        return softmax(self.logits)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self.probabilities) + (self.mass or 0))


Readout = Callable[[], Iterable[Reading]]  # Waits for work that has been launched, and gives each prompt's reading.


def softmax(logits: list[float]) -> list[float]:
    with np.errstate(invalid="ignore"):
        return np.exp(np.array(logits) - np.logaddexp.reduce(logits)).tolist()


def right_options(example: Example) -> tuple[int, ...]:
    assert not isinstance(example.answer, str)
    return example.answer


class Kind(ABC):
    @abstractmethod
    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]: ...

    @abstractmethod
    def columns(self, query: Query, results: list[Any]) -> Columns:
        """From each branch's generation or reading, in the order of the prompts."""


class Decision(Kind):
    @abstractmethod
    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        """Only launches work. There is a row for each of a prompt's `scored_ids`, or else one."""

    def interpreted(self, prompt: Prompt, reading: Reading) -> Reading:
        """What `weigh` takes, from the reading of the prompt's `choice_token_ids`."""
        return reading

    @abstractmethod
    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        """The options' `probabilities`, and how they came about."""

    def verdict(self, query: Query, probabilities: list[float]) -> Columns:
        choices, index = query.choices or [], int(np.argmax(probabilities))
        expected = float(np.dot(probabilities, scale_of(choices))) if query.question_type == "ordered" else None
        yes = probabilities[0] if query.question_type == "noul" else None
        return {"choice": choices[index], "choice_index": index, "expected_value": expected, "yes_probability": yes}

    def columns(self, query: Query, results: list[Reading]) -> Columns:
        columns: Columns = {
            "type": query.primitive or query.question_type,
            "calibrated": False,
            "projection": "full_head",
        }
        columns |= {"scoring": query.settings.scoring} | self.weigh(query, results)
        columns |= {"projection": "fitted_head"} if query.head else {}
        return columns | self.verdict(query, columns["probabilities"])
