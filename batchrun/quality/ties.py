"""Chooses how to interpret all of a question's gold values, and raises an error if that is ambiguous.

A gold value is a row's known right answer. A value of 1 may be the option "1", the first option or the second. Each
such interpretation is called a reading (`readings.py`), and a reading "explains" a value if it maps it to an option.
The reading that explains the most rows wins. Several readings are tied if they explain equally many.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.quality.readings import READING_NAMES, READINGS

NO_OPTION = -1  # Replaces the option index where a reading cannot explain a value.


class AmbiguousGold(Refusal):
    """Two readings explain equally many gold values, and name different options."""


@dataclass(frozen=True)
class CaseOptions:
    """The cases in one block (batch) of rows. A case is a distinct pair of a gold value and a list of options."""

    # For each reading, the correct option indices as [cases, parts], or NO_OPTION. A multi-label question has a yes/no
    # part for each label, and any other question has one part.
    options: dict[str, np.ndarray]
    num_rows: np.ndarray  # The number of rows in each case.
    # Whether every list of options runs like 1, 2, 3 or no, yes. A value equal to an option's text then means it.
    options_are_positions: bool
    # Whether some list of options starts with "yes" or "true". Then 1 may mean "yes" or the option at index 1.
    starts_with_yes: bool


def num_explained(blocks: Sequence[CaseOptions], reading: str) -> int:
    """Return the number of rows whose gold value names an option in this reading."""
    total = 0
    for cases in blocks:
        names_option = cases.options[reading][:, 0] != NO_OPTION
        total += int(cases.num_rows[names_option].sum())
    return total


def best_readings(blocks: Sequence[CaseOptions]) -> list[str]:
    """Return the readings that explain the most rows."""
    row_counts = {reading: num_explained(blocks, reading) for reading in READINGS}
    most_rows = max(row_counts.values())
    return [reading for reading in READINGS if row_counts[reading] == most_rows]


def choose_reading(
    blocks: Sequence[CaseOptions],
    read_as: str | None,
    preferred: Sequence[str],
    sibling_readings: Sequence[Sequence[str]],
    subject: str,
) -> str:
    """Return the reading of one question's gold values, or raise AmbiguousGold with `subject` in its message.

    `read_as` is the user's choice. It applies to every question of a task, so it is ignored for a question in which it
    explains no value. A tie is broken first by the order of `preferred`, and then by `sibling_readings`, which holds
    the best readings of each question that has the same gold field.
    """
    if read_as and num_explained(blocks, read_as):
        return read_as
    tied = best_readings(blocks)
    if _readings_agree(blocks, tied):
        return tied[0]
    if "text" in tied and all(cases.options_are_positions for cases in blocks):
        return "text"

    # With the options yes and no, 1 is yes as text and no as an index. A preference for text does not settle that.
    text_is_doubtful = "index" in tied and any(cases.starts_with_yes for cases in blocks)
    for reading in preferred:
        if reading == "text" and text_is_doubtful:
            continue
        if reading in tied:
            return reading

    shared = _shared_with_siblings(tied, sibling_readings)
    if shared and _readings_agree(blocks, shared):
        return shared[0]

    reading_names = " or as ".join(READING_NAMES[reading] for reading in tied)
    flag_values = " or ".join(reading for reading in tied if reading != "flags")
    raise AmbiguousGold(
        f"{subject} can be read as {reading_names}, and those name different options; give --gold-as {flag_values}"
    )


def _shared_with_siblings(tied: list[str], sibling_readings: Sequence[Sequence[str]]) -> list[str]:
    """Return the tied readings that are also best for every sibling question, ignoring siblings that share none."""
    shared = tied
    for best_for_sibling in sibling_readings:
        if any(reading in best_for_sibling for reading in tied):
            shared = [reading for reading in shared if reading in best_for_sibling]
    return shared


def _readings_agree(blocks: Sequence[CaseOptions], readings: Sequence[str]) -> bool:
    """Return whether all these readings map every gold value to the same options."""
    for cases in blocks:
        for reading in readings[1:]:
            if not np.array_equal(cases.options[readings[0]], cases.options[reading]):
                return False
    return True
