"""Grades the samples of a generation against its gold value, by their whole texts or by the answers in them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.columns import column_of
from batchrun.core.extraction import NUMBER
from batchrun.io.keys import strings_of
from batchrun.quality.answers import are_equal, extract, majority, number_in
from batchrun.quality.decisions import lengths_of
from batchrun.quality.graded import GradedQuestion, GradedQuestions, Texts, count_of
from batchrun.quality.matching import final_answer, match_of
from batchrun.quality.readings import acceptable_texts

_MIN_NUMERIC_ROWS = 20  # This many gold numbers show that a question asks for one, even beside questions that do not.


class Grade(NamedTuple):
    """How right one row is."""

    is_correct: bool  # This is of the majority's answer if answers are extracted, and otherwise of the first sample.
    f1: float
    num_samples: int
    num_correct_samples: int
    has_answer: bool = True


def samples_in(table: pa.Table, rows: np.ndarray) -> list[list[str | None]]:
    """Return the texts of the samples of each of these rows. A row without `samples` has only its own text."""
    samples: list[list[str | None]] = [[text] for text in strings_of(table["text"].take(rows))]
    lists = column_of(table, "samples").take(rows)
    sample_texts = iter(strings_of(lists.flatten().field("text")))
    for index, count in enumerate(lengths_of(lists).tolist()):
        if count:
            samples[index] = list(islice(sample_texts, count))
    return samples


def grade_whole_texts(texts: Sequence[str | None], encoded_gold: bytes) -> Grade:
    """Compare each sample's whole text with a gold value, which is given as JSON."""
    matches = [match_of(text or "", encoded_gold) for text in texts]
    num_correct = sum(match.is_exact for match in matches)
    return Grade(matches[0].is_exact, matches[0].f1, len(texts), num_correct)


def grade_answers(texts: Sequence[str | None], encoded_gold: bytes, rule: str) -> Grade:
    """Extract each sample's answer by the rule, and compare those and their majority with the gold value."""
    gold_answers = _gold_answers(msgspec.json.decode(encoded_gold), rule)

    def is_right(answer: str | None) -> bool:
        return answer is not None and any(are_equal(answer, gold) for gold in gold_answers)

    answers = [extract(text, rule) for text in texts]
    voted = majority(answers).answer
    is_correct = is_right(voted)
    f1 = 1.0 if is_correct else match_of(voted or "", encoded_gold).f1
    return Grade(is_correct, f1, len(texts), sum(map(is_right, answers)), has_answer=voted is not None)


def is_number(encoded_gold: bytes) -> bool:
    """Return whether every answer that a gold value accepts is a number, perhaps at the end of a worked solution."""
    texts = acceptable_texts(msgspec.json.decode(encoded_gold))
    return all(number_in(final_answer(text)) is not None for text in texts)


def _gold_answers(gold: Any, rule: str) -> list[str]:
    """Return the answers that a gold value accepts. It may be a short answer, or a whole reply that holds one."""
    answers = []
    for text in acceptable_texts(gold):
        answer = final_answer(text)
        # In a formula such as 2x+1, the last number is not the answer.
        may_hold_answer = rule != NUMBER or " " in answer.strip()
        if answer == text and may_hold_answer and number_in(answer) is None:
            answer = extract(text, rule) or text
        answers.append(answer.strip())
    return answers


def extract_numbers_by_default(questions: GradedQuestions) -> None:
    """Grade by their last numbers the texts of questions that have no rule, and whose gold values are all numbers."""
    numeric = [question for question in questions.values() if question.texts and _has_only_numbers(question)]
    are_all_numeric = len(numeric) == sum(bool(question.texts) for question in questions.values())
    for question in numeric:
        if are_all_numeric or count_of(question.texts) >= _MIN_NUMERIC_ROWS:
            question.texts = [_by_number(block) for block in question.texts]


def _has_only_numbers(question: GradedQuestion) -> bool:
    return all(block.grades_by_number is not None for block in question.texts)


def _by_number(block: Texts) -> Texts:
    assert block.grades_by_number is not None
    return replace(block, grades=block.grades_by_number, rule=NUMBER)
