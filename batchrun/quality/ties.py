"""Chooses the one reading in which all of a question's gold values are taken, or refuses a tie."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.quality.readings import READING_NAMES, WAYS


class AmbiguousGold(Refusal):
    """Two readings explain equally many gold values, and name different options."""


@dataclass(frozen=True)
class Cases:
    """Distinct pairs of a gold value and its row's options, with what each reading makes of them."""

    options: dict[str, np.ndarray]  # By reading: [cases, parts]. -1 is no option.
    num_rows: np.ndarray  # Of each case.
    options_are_places: bool  # They run like 1, 2, 3 or like no, yes, so a value that spells one means that one.
    starts_with_yes: bool  # Then 1 may be "yes" or the second option.


def num_explained(values: Sequence[Cases], way: str) -> int:
    """Return the number of rows whose gold value names an option in this reading."""
    return sum(int(cases.num_rows[cases.options[way][:, 0] >= 0].sum()) for cases in values)


def best_readings(values: Sequence[Cases]) -> list[str]:
    """Return the readings that explain the most rows."""
    counts = {way: num_explained(values, way) for way in WAYS}
    most = max(counts.values())
    return [way for way in WAYS if counts[way] == most]


def choose_reading(
    values: Sequence[Cases],
    read_as: str | None,
    preferred: Sequence[str],
    of_siblings: Sequence[Sequence[str]],
    subject: str,
) -> str:
    """Return the reading of one question's gold values, or raise AmbiguousGold.

    `read_as` is the user's choice. It holds for a whole task, so a question whose values it cannot read at all is
    left to its own. `preferred` settles a tie, and so do `of_siblings`: the best readings of the questions that have
    the same gold field.
    """
    if read_as and num_explained(values, read_as):
        return read_as
    tied = best_readings(values)
    if _agree(values, tied):
        return tied[0]
    if "text" in tied and all(cases.options_are_places for cases in values):
        return "text"
    may_be_truths = "index" in tied and any(cases.starts_with_yes for cases in values)
    for way in preferred:
        if way in tied and not (way == "text" and may_be_truths):
            return way
    narrowed = tied
    for readings in of_siblings:
        if any(way in readings for way in tied):
            narrowed = [way for way in narrowed if way in readings]
    if narrowed and _agree(values, narrowed):
        return narrowed[0]
    meanings = " or as ".join(READING_NAMES[way] for way in tied)
    flags = " or ".join(way for way in tied if way != "flags")
    raise AmbiguousGold(
        f"{subject} can be read as {meanings}, and those name different options; give --gold-as {flags}"
    )


def _agree(values: Sequence[Cases], ways: Sequence[str]) -> bool:
    return all(np.array_equal(cases.options[ways[0]], cases.options[way]) for cases in values for way in ways[1:])
