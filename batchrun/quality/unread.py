"""Decisions whose gold values wait for a reading, which is chosen only when all rows have been seen."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.quality import readings
from batchrun.quality.graded import Decisions, Question, Questions
from batchrun.quality.ties import Cases

_EXAMPLES_SHOWN = 3


@dataclass(frozen=True)
class Unread:
    decisions: Decisions  # Without their gold.
    is_counted: bool  # False for rows that are examples, or that a head was fitted on.
    case_of: np.ndarray  # For each row.
    cases: Cases
    is_placeholder: np.ndarray  # For each case.
    is_minus_one: np.ndarray
    unmatched: dict[str, list[str]]  # By reading: a few values that it cannot explain.


def unread_of(
    block: Decisions,
    cases: list[tuple[Any, list[str], int]],
    case_of: np.ndarray,
    is_counted: bool,
    read_as: str | None,
    earlier_rules: bool,
) -> Unread:
    """Read each case in every way. A case is a gold value, its row's labels for the options, and their set's number."""
    option_sets = block.option_sets.to_pylist()
    is_multi_label = block.beliefs.is_multi_label
    no_option = [-1] * (len(option_sets[0]) if is_multi_label else 1)
    # For several labels, a dash may mean that none applies, so it is not taken for a missing value.
    is_placeholder = [not is_multi_label and readings.is_placeholder(value) for value, _, _ in cases]
    options = {}
    unmatched = {}
    for way in readings.WAYS:
        found = []
        for value, labels, number in cases:
            own_labels = [] if way == read_as else labels
            found.append(
                readings.right_options(value, option_sets[number], own_labels, is_multi_label, way, earlier_rules)
            )
        options[way] = np.array([right or no_option for right in found], np.int16)
        failed = sorted((at for at, right in enumerate(found) if right is None), key=is_placeholder.__getitem__)
        unmatched[way] = list(dict.fromkeys(str(cases[at][0]) for at in failed))[:_EXAMPLES_SHOWN]
    all_cases = Cases(
        options,
        np.bincount(case_of).astype(np.int32),
        all(map(readings.options_are_places, option_sets)),
        any(map(readings.starts_with_yes, option_sets)),
    )
    is_minus_one = [not is_multi_label and readings.is_minus_one(value) for value, _, _ in cases]
    return Unread(block, is_counted, case_of, all_cases, np.array(is_placeholder), np.array(is_minus_one), unmatched)


def resolved(blocks: list[Unread], way: str) -> Question:
    """Return one question's rows with their gold values in that reading, and the counts of those without."""
    # Datasets write -1 for a row without a label. But while an option is never named, -1 may be that one.
    named = {option for block in blocks for option in np.unique(block.cases.options[way][:, 0]).tolist()}
    num_options = max(len(block.decisions.option_sets[0]) for block in blocks)
    minus_one_is_missing = named >= set(range(num_options))

    question = Question(read_as=way)
    for block in blocks:
        if not block.is_counted:
            continue
        decisions = replace(block.decisions, gold=block.cases.options[way][block.case_of])
        matched = np.flatnonzero(decisions.gold[:, 0] >= 0)
        is_missing = block.is_placeholder | (block.is_minus_one & minus_one_is_missing)
        is_unreadable = (block.cases.options[way][:, 0] < 0) & ~is_missing
        part = Question(
            unmatched=len(decisions) - len(matched),
            unreadable=int(block.cases.num_rows[is_unreadable].sum()),
            unmatched_examples=block.unmatched[way],
        )
        if len(matched):
            part.decisions.append(decisions.take(matched) if part.unmatched else decisions)
        question.include(part)
    return question


def refuse_unreadable(questions: Questions) -> None:
    """Refuse gold values that name no option. They are seldom a random sample, so the other rows' figures mislead."""
    faulty = {name: question for name, question in questions.items() if question.unreadable}
    if not faulty:
        return
    name, question = next(iter(faulty.items()))
    of_question = f" of the question '{name}'" if name else ""
    examples = ", ".join(f"'{value[:40]}'" for value in question.unmatched_examples)
    raise Refusal(
        f"{question.unreadable:,} gold values{of_question} name no option, or not in one way only, like {examples} "
        f"(read as {readings.READING_NAMES[question.read_as or 'text']}); correct them, name another field with "
        "--gold or another reading with --gold-as, or give --skip-unmatched to judge only the other rows"
    )
