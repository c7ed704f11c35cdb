"""Says who answered how many rows of each promised question, what the tests proved, and the time that was saved."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from math import floor

import msgspec

from batchrun.jobs.cohorts import Standing
from batchrun.jobs.promises import Promises
from batchrun.quality.students.promises import Promise


class Proven(msgspec.Struct):
    """A promise, and the lower bound that the tests give for its share."""

    kind: str
    option: str | None
    promised: float
    bound: float

    def __str__(self) -> str:
        at_least = f"at least {floor(1000 * self.bound) / 1000:.1%}"  # Rounding up would claim too much.
        if self.option is None:
            return f"{at_least} of the labels equal the model's"
        return f"the {self.kind} of '{self.option}' against the model is {at_least}"


class Account(msgspec.Struct):
    """The work on one question. It is what --json prints under `students`."""

    student: str | None  # The student's model, or None if the model answers every row.
    student_rows: int
    model_rows: int
    test_rows: int
    confidence: float
    bounds: list[Proven]
    seconds_saved: float | None  # An estimate, from the speeds of the model and the student while it was taught.

    def lines(self) -> Iterator[str]:
        if self.student is None:
            yield "the model answers every row, since no student would have saved enough under this promise"
            yield "a weaker promise or a larger table would give a student more room"
            return
        yield f"a student on {self.student} answered {self.student_rows:,} rows, and the model {self.model_rows:,}"
        proven = ", and ".join(map(str, self.bounds))
        yield f"with {100 * self.confidence:g}% confidence, {proven} (from a test on {self.test_rows:,} rows)"
        if self.seconds_saved is not None:
            duration = timedelta(seconds=round(abs(self.seconds_saved)))
            yield f"that {'saved' if self.seconds_saved >= 0 else 'lost'} about {duration}"


def accounts_of(
    promises: Promises, confidence: float, standing: Standing, rows: Mapping[str, int], student_rows: Mapping[str, int]
) -> dict[str, Account]:
    """Return each promised question's account, given how many labels it has, and how many of them a student gave."""
    accounts = {}
    for question_id, of_question in promises.items():
        cohorts = [cohort for cohort in standing.of_question(question_id) if cohort.bounds]
        num_rows = rows.get(question_id, 0)
        num_by_student = student_rows.get(question_id, 0)
        account = Account(
            student=None,
            student_rows=num_by_student,
            model_rows=num_rows - num_by_student,
            test_rows=sum(cohort.test_rows for cohort in cohorts),
            confidence=confidence,
            bounds=[_proven(promise, standing, question_id) for promise in of_question],
            seconds_saved=None,
        )
        if cohorts and standing.register:
            account.student = standing.register.student.name
            timing = standing.register.timing
            if timing.model_row:
                cost = num_rows * timing.student_row + timing.overhead / len(promises)
                account.seconds_saved = round(num_by_student * timing.model_row - cost, 1)
        accounts[question_id] = account
    return accounts


def _proven(promise: Promise, standing: Standing, question_id: str) -> Proven:
    max_errors = 0
    base = 0
    for cohort in standing.of_question(question_id):
        for bound in cohort.bounds:
            if (bound.promise.kind, bound.promise.option) == (promise.kind, promise.option):
                max_errors += bound.max_errors
                base += max(bound.base - standing.num_removed[cohort.id], 0)
    num_counted = base + max_errors if promise.kind == "precision" else base
    share = 1 - max_errors / num_counted if max_errors else 1.0
    return Proven(promise.kind, promise.option, promise.share, share)
