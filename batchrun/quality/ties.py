"""Chooses the one reading in which all of a question's gold values are taken, or refuses a tie.

A gold value is a row's known right answer. A value of 1 may be the option "1", the first option or the second. Each of
these ways to take it is a reading (`readings.py`), and a reading explains a value if it finds an option for it. A tie
is when several readings explain equally many values.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.quality.readings import READING_NAMES, READINGS

NO_OPTION = -1


class AmbiguousGold(Refusal):
    """Two readings explain equally many gold values, and name different options."""


@dataclass(frozen=True)
class Cases:
    """One block's distinct pairs of a gold value and its row's options, with what each reading makes of them."""

    options: dict[str, np.ndarray]  # By reading: the correct options as [cases, parts], or NO_OPTION.
    num_rows: np.ndarray  # Of each case.
    options_are_positions: bool  # They run like 1, 2, 3 or like no, yes, so a value that spells one means that one.
    starts_with_yes: bool  # Then 1 may be "yes" or the second option.


def num_explained(blocks: Sequence[Cases], reading: str) -> int:
    """Return the number of rows whose gold value names an option in this reading."""
    total = 0
    for cases in blocks:
        names_option = cases.options[reading][:, 0] != NO_OPTION
        total += int(cases.num_rows[names_option].sum())
    return total


def best_readings(blocks: Sequence[Cases]) -> list[str]:
    """Return the readings that explain the most rows."""
    row_counts = {reading: num_explained(blocks, reading) for reading in READINGS}
    most_rows = max(row_counts.values())
    return [reading for reading in READINGS if row_counts[reading] == most_rows]


def choose_reading(
    blocks: Sequence[Cases],
    read_as: str | None,
    preferred: Sequence[str],
    sibling_readings: Sequence[Sequence[str]],
    subject: str,
) -> str:
    """Return the reading of one question's gold values, or raise AmbiguousGold with `subject` in its message.

    `read_as` is the user's choice. It holds for a whole task, so a question whose values it cannot read at all is
    left to its own. `preferred` settles a tie, and so do `sibling_readings`: the best readings of the questions that
    have the same gold field.
    """
    if read_as and num_explained(blocks, read_as):
        return read_as
    tied = best_readings(blocks)
    if _name_same_options(blocks, tied):
        return tied[0]
    if "text" in tied and all(cases.options_are_positions for cases in blocks):
        return "text"

    # With the options yes and no, 1 is yes as text and no as an index. A preference for text does not settle that.
    text_is_doubtful = "index" in tied and any(cases.starts_with_yes for cases in blocks)
    for reading in preferred:
        if reading in tied and not (reading == "text" and text_is_doubtful):
            return reading

    shared = _shared_with_siblings(tied, sibling_readings)
    if shared and _name_same_options(blocks, shared):
        return shared[0]

    reading_names = " or as ".join(READING_NAMES[reading] for reading in tied)
    flag_values = " or ".join(reading for reading in tied if reading != "flags")
    raise AmbiguousGold(
        f"{subject} can be read as {reading_names}, and those name different options; give --gold-as {flag_values}"
    )


def _shared_with_siblings(tied: list[str], sibling_readings: Sequence[Sequence[str]]) -> list[str]:
    """Return the tied readings that suit every sibling. A sibling that none of them suits has no say."""
    shared = tied
    for of_sibling in sibling_readings:
        if any(reading in of_sibling for reading in tied):
            shared = [reading for reading in shared if reading in of_sibling]
    return shared


def _name_same_options(blocks: Sequence[Cases], readings: Sequence[str]) -> bool:
    for cases in blocks:
        for reading in readings[1:]:
            if not np.array_equal(cases.options[readings[0]], cases.options[reading]):
                return False
    return True
