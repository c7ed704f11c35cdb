"""Holds decisions until it is known how their gold values should be interpreted.

A decision is an answer chosen among options, and a gold value is a row's known right answer. A reading is one way to
interpret that value: 1 may be the option "1", the first option or the second. The reading can only be chosen after all
rows have been seen, and until then the rows are "pending". Each distinct gold value is interpreted in every
reading up front, so that the rows' metadata need not be kept.

A value that names no option is "unmatched". Unless it marks a missing label, like "n/a", it is also "unreadable".

`gold_rows.py` calls `pending_gold_of` for each block (batch) of rows, and `apply_reading` once the reading is chosen.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.quality import readings
from batchrun.quality.graded import MAX_UNMATCHED_EXAMPLES, Decisions, GradedQuestion, GradedQuestions
from batchrun.quality.ties import NO_OPTION, CaseOptions


class Case(NamedTuple):
    """A distinct combination of a gold value and a list of options. Many rows may share one case."""

    value: Any
    option_labels: list[str]  # The dataset's own labels for the options, such as A and B.
    option_set: int  # An index into the block's `option_sets`, its distinct lists of options.


@dataclass(frozen=True)
class PendingGold:
    """A block of decisions, with the options that their gold values name in each possible reading."""

    decisions: Decisions  # Their `gold` array is not filled in until `apply_reading`.
    is_evaluated: bool  # False for rows that are few-shot examples, or that a linear probe was fitted on.
    case_of_row: np.ndarray  # The index of each row's case.
    cases: CaseOptions  # The correct options of each case, in each reading.
    is_placeholder: np.ndarray  # Whether each case's value marks a missing label, like "n/a".
    is_minus_one: np.ndarray  # Whether each case's value is -1, which may also mark a missing label.
    unmatched_examples: dict[str, list[str]]  # For each reading, a few values that name no option in it.


def pending_gold_of(
    block: Decisions,
    cases: list[Case],
    case_of_row: np.ndarray,
    is_evaluated: bool,
    read_as: str | None,
    earlier_rules: bool,
) -> PendingGold:
    """Interpret the gold value of each of the block's cases in every reading.

    `read_as` is the reading that the user asked for, if any. With `earlier_rules`, values are interpreted as in
    releases up to 0.3.
    """
    option_sets = block.option_sets.to_pylist()
    is_multi_label = block.probabilities.is_multi_label
    # A multi-label question has a yes/no part for each label. Any other question has one part. A part holds the index
    # of its correct option. An unmatched case has NO_OPTION in every part, so looking at the first part is enough.
    num_parts = len(option_sets[0]) if is_multi_label else 1
    no_options = [NO_OPTION] * num_parts
    # In a multi-label question, a value like "-" may mean that no label applies, so it does not count as missing.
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
                # The user's chosen reading ignores the dataset's labels. Otherwise, with labels 1, 2 and 3, the value 1
                # would mean the first option even under `--gold-as index`.
                option_labels=[] if reading == read_as else case.option_labels,
                is_multi_label=is_multi_label,
                reading=reading,
                earlier_rules=earlier_rules,
            )
            options_of_cases.append(no_options if options is None else options)
            if options is None:
                unmatched_cases.append(index)
        # int16 saves memory: there is one array per reading, and `apply_reading` expands one of them to all rows.
        options_by_reading[reading] = np.array(options_of_cases, np.int16)
        # Put placeholders last, since values that are really wrong make better examples in a message.
        unmatched_cases.sort(key=lambda index: is_placeholder[index])
        unmatched_values = dict.fromkeys(str(cases[index].value) for index in unmatched_cases)
        unmatched_examples[reading] = list(unmatched_values)[:MAX_UNMATCHED_EXAMPLES]

    return PendingGold(
        decisions=block,
        is_evaluated=is_evaluated,
        case_of_row=case_of_row,
        cases=CaseOptions(
            options=options_by_reading,
            num_rows=np.bincount(case_of_row).astype(np.int32),
            # These two help `ties.py` to choose a reading when several fit.
            options_are_positions=all(map(readings.options_are_positions, option_sets)),
            starts_with_yes=any(map(readings.starts_with_yes, option_sets)),
        ),
        is_placeholder=np.array(is_placeholder),
        is_minus_one=np.array(is_minus_one),
        unmatched_examples=unmatched_examples,
    )


def apply_reading(blocks: list[PendingGold], reading: str) -> GradedQuestion:
    """Apply the chosen reading to one question's blocks. Keep the rows whose gold names an option; count the rest."""
    # Datasets often write -1 for an unlabelled row. But if some option never appears as a gold value, -1 may stand for
    # that option (as with the labels -1 and 1), so it cannot be treated as missing.
    minus_one_is_missing = _names_every_option(blocks, reading)
    question = GradedQuestion(read_as=reading)
    for block in blocks:
        if not block.is_evaluated:
            continue
        options_of_cases = block.cases.options[reading]
        decisions = replace(block.decisions, gold=options_of_cases[block.case_of_row])
        matched_rows = np.flatnonzero(decisions.gold[:, 0] != NO_OPTION)
        is_missing = block.is_placeholder | (block.is_minus_one & minus_one_is_missing)
        is_unreadable = (options_of_cases[:, 0] == NO_OPTION) & ~is_missing
        block_summary = GradedQuestion(
            unmatched=len(decisions) - len(matched_rows),
            unreadable=int(block.cases.num_rows[is_unreadable].sum()),
            unmatched_examples=block.unmatched_examples[reading],
        )
        if len(matched_rows):
            # `take` copies the block, so skip it if every row matched.
            matched = decisions.take(matched_rows) if block_summary.unmatched else decisions
            block_summary.decisions.append(matched)
        question.include(block_summary)
    return question


def _names_every_option(blocks: list[PendingGold], reading: str) -> bool:
    """Return whether, in this reading, each option is the gold value of some row."""
    named_options = set()
    for block in blocks:
        named_options.update(np.unique(block.cases.options[reading][:, 0]).tolist())
    # All option lists in a block have the same length.
    num_options = max(len(block.decisions.option_sets[0]) for block in blocks)
    return named_options >= set(range(num_options))


def refuse_unreadable(questions: GradedQuestions) -> None:
    """Raise if any gold value names no option and is not a placeholder for a missing label.

    Such rows are seldom a random sample, so metrics over only the other rows would be misleading.
    """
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
