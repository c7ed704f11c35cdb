"""Holds decisions whose gold values wait for a reading, which is chosen only when all rows have been seen.

A gold value is a row's known right answer. A reading is one way in which it may name an option, such as by its text or
by its position. Each distinct gold value is read in every way at once, so that the rows' metadata need not be kept.
`gold_rows.py` calls `unread_of` for each block of rows, and `resolved` once the reading has been chosen.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.quality import readings
from batchrun.quality.graded import MAX_UNMATCHED_EXAMPLES, Decisions, Question, Questions
from batchrun.quality.ties import NO_OPTION, Cases


class Case(NamedTuple):
    """A gold value with the options that it must name. Many rows may be the same case."""

    value: Any
    option_labels: list[str]  # The rows' own names for their options.
    option_set: int  # An index into the block's `option_sets`.


@dataclass(frozen=True)
class Unread:
    """A block of decisions, with what each reading would make of their gold values."""

    decisions: Decisions  # Without their gold.
    is_counted: bool  # False for rows that are few-shot examples, or that a linear probe was fitted on.
    case_of_row: np.ndarray
    cases: Cases
    is_placeholder: np.ndarray  # For each case.
    is_minus_one: np.ndarray  # For each case.
    unmatched_examples: dict[str, list[str]]  # By reading: a few values that it cannot explain.


def unread_of(
    block: Decisions,
    cases: list[Case],
    case_of_row: np.ndarray,
    is_counted: bool,
    read_as: str | None,
    earlier_rules: bool,
) -> Unread:
    """Read each case of a block in every way."""
    option_sets = block.option_sets.to_pylist()
    is_multi_label = block.probabilities.is_multi_label
    num_parts = len(option_sets[0]) if is_multi_label else 1
    no_options = [NO_OPTION] * num_parts
    # For several labels, a dash may mean that none applies, so it is not taken for a missing value.
    is_placeholder = [not is_multi_label and readings.is_placeholder(case.value) for case in cases]
    is_minus_one = [not is_multi_label and readings.is_minus_one(case.value) for case in cases]

    options_by_reading = {}
    unmatched_examples = {}
    for reading in readings.READINGS:
        options_of_cases = []
        unmatched_cases = []
        for index, case in enumerate(cases):
            options = readings.correct_options(
                case.value,
                option_sets[case.option_set],
                # The reading that the user asks for overrides the row's own labels.
                option_labels=[] if reading == read_as else case.option_labels,
                is_multi_label=is_multi_label,
                reading=reading,
                earlier_rules=earlier_rules,
            )
            options_of_cases.append(options or no_options)
            if options is None:
                unmatched_cases.append(index)
        # The type is narrow because there is a copy for each reading, and later one with an item for each row.
        options_by_reading[reading] = np.array(options_of_cases, np.int16)
        unmatched_cases.sort(key=lambda index: is_placeholder[index])  # Real faults make better examples.
        unmatched_values = dict.fromkeys(str(cases[index].value) for index in unmatched_cases)
        unmatched_examples[reading] = list(unmatched_values)[:MAX_UNMATCHED_EXAMPLES]

    return Unread(
        decisions=block,
        is_counted=is_counted,
        case_of_row=case_of_row,
        cases=Cases(
            options=options_by_reading,
            num_rows=np.bincount(case_of_row).astype(np.int32),
            options_are_positions=all(map(readings.options_are_positions, option_sets)),
            starts_with_yes=any(map(readings.starts_with_yes, option_sets)),
        ),
        is_placeholder=np.array(is_placeholder),
        is_minus_one=np.array(is_minus_one),
        unmatched_examples=unmatched_examples,
    )


def resolved(blocks: list[Unread], reading: str) -> Question:
    """Return one question's rows with their gold values in that reading, and the counts of those without."""
    # Datasets write -1 for a row without a label. But while an option is never named, -1 may be that one.
    minus_one_is_missing = _names_every_option(blocks, reading)
    question = Question(read_as=reading)
    for block in blocks:
        if not block.is_counted:
            continue
        options_of_cases = block.cases.options[reading]
        decisions = replace(block.decisions, gold=options_of_cases[block.case_of_row])
        matched_rows = np.flatnonzero(decisions.gold[:, 0] != NO_OPTION)
        is_missing = block.is_placeholder | (block.is_minus_one & minus_one_is_missing)
        is_unreadable = (options_of_cases[:, 0] == NO_OPTION) & ~is_missing
        of_block = Question(
            unmatched=len(decisions) - len(matched_rows),
            unreadable=int(block.cases.num_rows[is_unreadable].sum()),
            unmatched_examples=block.unmatched_examples[reading],
        )
        if len(matched_rows):
            # A block whose rows all match is not copied.
            matched = decisions.take(matched_rows) if of_block.unmatched else decisions
            of_block.decisions.append(matched)
        question.include(of_block)
    return question


def _names_every_option(blocks: list[Unread], reading: str) -> bool:
    """Return whether, in this reading, each option is the gold value of some row."""
    named_options = set()
    for block in blocks:
        named_options.update(np.unique(block.cases.options[reading][:, 0]).tolist())
    num_options = max(len(block.decisions.option_sets[0]) for block in blocks)
    return named_options >= set(range(num_options))


def refuse_unreadable(questions: Questions) -> None:
    """Refuse gold values that name no option. They are seldom a random sample, so the other rows' metrics mislead."""
    faulty_ids = [question_id for question_id, question in questions.items() if question.unreadable]
    if not faulty_ids:
        return
    question_id = faulty_ids[0]
    question = questions[question_id]
    of_question = f" of the question '{question_id}'" if question_id else ""
    examples = ", ".join(f"'{value[:40]}'" for value in question.unmatched_examples)
    raise Refusal(
        f"{question.unreadable:,} gold values{of_question} name no option, or not in one way only, like {examples} "
        f"(read as {readings.READING_NAMES[question.read_as or 'text']}); correct them, name another field with "
        "--gold or another reading with --gold-as, or give --skip-unmatched to judge only the other rows"
    )
