"""Teaches and tests a student for each question's untested rows, and puts the new cohorts in force.

It works on the whole table, whichever shard runs it, so the result does not depend on the number of shards. The model's
answers are stored as ordinary rows. After a kill, the same courses ask for the same rows, and find most of them stored.
A request is identified by its "place" in the index.
"""

import hashlib
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchrun.core.requests import Query, content_hash
from batchrun.jobs import console
from batchrun.jobs.answering import Answerer
from batchrun.jobs.cohorts import (
    Cohort,
    Register,
    Standing,
    Timing,
    member_hashes,
    read_student,
    save_arrays,
    write_register,
)
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.strategy.policy import wanted_sample_rows
from batchrun.jobs.strategy.strategies import SAMPLE_SEED
from batchrun.jobs.students.model_answers import ModelAnswers
from batchrun.jobs.students.reader import StudentReader, features_of
from batchrun.manifests.index import ManifestIndex
from batchrun.quality.students.classifier import NO_EXAMPLES, Examples
from batchrun.quality.students.course import MAX_EXAMPLES, Asking, Course, Graduation, Table

MIN_COHORT_ROWS = 300  # With fewer, the first sample and the test would take nearly all of them.
_TEST_SEED = -2
_MAX_READING_COST = 0.6
_MAX_INHERITED_EXAMPLES = 3 * MAX_EXAMPLES // 4  # This leaves room to learn from the new rows.
_FIRST_SAMPLE_OF_LATER_COHORTS = 64
_ROWS_READ_AT_ONCE = 4096


def untested_places(state: JobState, index: ManifestIndex, standing: Standing) -> dict[str, np.ndarray]:
    """Return the places of each promised question's requests that are in no cohort, if they are enough to make one."""
    is_untested = index.entries["is_decision"] & ~index.entries["is_bad"]
    is_untested &= ~standing.holds(index.entries, standing.cohorts)
    places = {}
    for question_id, number in index.questions.numbers.items():
        if (question_id or "") in state.promises:
            places[question_id or ""] = np.flatnonzero(is_untested & (index.entries["question"] == number))
    return {question_id: found for question_id, found in places.items() if len(found) >= MIN_COHORT_ROWS}


class _Class(NamedTuple):
    """The rows of one question that are being taught."""

    question_id: str
    places: np.ndarray
    choices: list[str]
    delta: float
    course: Asking[Graduation] | None  # None if its student would cost nearly as much as the model.


class Teaching:
    """The teaching of all the questions that need it. They advance together, and so share each document's prefill."""

    def __init__(
        self,
        state: JobState,
        index: ManifestIndex,
        standing: Standing,
        reader: StudentReader,
        answerer: Answerer,
        recorder: Recorder,
        answers: ModelAnswers,
    ) -> None:
        """Prepare to teach. The index, the answerer and the recorder must be those of the whole table.

        The recorder must report its rows to `answers`.
        """
        self._state = state
        self._index = index
        self._standing = standing
        self._reader = reader
        self._answerer = answerer
        self._recorder = recorder
        self._answers = answers
        self._asking_seconds = 0.0
        self._num_rounds = 0

    def run(self, untested: dict[str, np.ndarray]) -> None:
        """Teach the `untested_places`."""
        started = time.monotonic()
        all_places = np.sort(np.concatenate(list(untested.values())))
        sample_ranks = self._random_ranks(all_places, SAMPLE_SEED)  # A new strategy's sample is thus ours too.
        test_ranks = self._random_ranks(all_places, _TEST_SEED)
        classes = [self._class_of(name, places, sample_ranks, test_ranks) for name, places in untested.items()]
        graduations = self._run_courses(classes)
        self._recorder.gate.close()
        self._recorder.writer.flush()  # Whoever sees the new cohorts must also see these rows.

        cohorts = [self._saved_cohort(taught, graduations[taught.question_id]) for taught in classes]
        fitting_seconds = time.monotonic() - started - self._asking_seconds - self._reader.reading_seconds
        register = Register(
            student=self._reader.model,
            model=self._state.model_identity.facts,
            cohorts=self._standing.cohorts + cohorts,
            timing=self._timing(fitting_seconds, num_questions=len(classes)),
        )
        write_register(self._state.folder, register)

    def _random_ranks(self, places: np.ndarray, seed: int) -> np.ndarray:
        """Return each record's rank, by position, in a random order that does not depend on the table's own."""
        positions = self._index.sampled_positions(self._index.num_records, seed, places)
        ranks = np.zeros(self._index.num_records + 1, np.uint32)
        ranks[positions] = np.arange(len(positions))
        return ranks

    def _class_of(
        self, question_id: str, places: np.ndarray, sample_ranks: np.ndarray, test_ranks: np.ndarray
    ) -> _Class:
        entries = self._index.entries[places]
        sample_order = np.argsort(sample_ranks[entries["position"]], kind="stable")
        (first_query,) = self._queries_at(places[sample_order[:1]])
        choices = first_query.choices or []
        delta = self._standing.next_delta(question_id, self._state.job.confidence)
        cost = self._reader.cost_for(first_query, self._state.model_identity.checkpoint)
        if cost > _MAX_READING_COST or len(choices) < 2:
            return _Class(question_id, places, choices, delta, course=None)

        inherited = self._inherited_examples(question_id, choices)
        has_inherited = len(inherited.labels) > 0
        table = Table(
            choices=choices,
            twins=entries["request"].copy().view(np.uint64),
            sample_order=sample_order,
            test_order=np.argsort(test_ranks[entries["position"]], kind="stable"),
            first_sample_rows=_FIRST_SAMPLE_OF_LATER_COHORTS if has_inherited else wanted_sample_rows(len(choices)),
            read=self._feature_reader(places, choices),
            reading_cost=cost,
        )
        start = inherited if has_inherited else self._option_examples(first_query)
        course = Course(table, self._state.promises[question_id], delta, start)
        return _Class(question_id, places, choices, delta, course.run())

    def _queries_at(self, places: np.ndarray) -> list[Query]:
        query_at = {place: request.query for place, request in self._index.requests(places)}
        return [query for place in places.tolist() if isinstance(query := query_at[place], Query)]

    def _feature_reader(self, places: np.ndarray, choices: list[str]) -> Callable[[np.ndarray], np.ndarray]:
        width = None  # The number of features is known once a row has been read.

        def read(rows: np.ndarray) -> np.ndarray:
            nonlocal width
            readings = []
            for start in range(0, len(rows), _ROWS_READ_AT_ONCE):  # The texts may be long.
                queries = self._queries_at(places[rows[start : start + _ROWS_READ_AT_ONCE]])
                own_queries = [self._reader.query_for(query, choices) for query in queries]
                readings += self._reader.read(own_queries, self._recorder.flush_and_check_signals, remembers=True)
            features = features_of(readings, width)
            width = features.shape[1]
            return features

        return read

    def _inherited_examples(self, question_id: str, choices: list[str]) -> Examples:
        """Return the examples of the question's latest student. Its first rows, which were random, come first."""
        for cohort in reversed(self._standing.of_question(question_id)):
            if cohort.gamma is not None and cohort.choices == choices:
                return read_student(self._state.folder, cohort).examples.take(slice(_MAX_INHERITED_EXAMPLES))
        return NO_EXAMPLES

    def _option_examples(self, query: Query) -> Examples:
        """Return each option's own name as an example, so that the student has heard of the rare ones."""
        readings = self._reader.read(self._reader.queries_for_options(query), self._recorder.flush_and_check_signals)
        features = features_of(readings)
        examples = Examples.without_doubt(features, labels=np.arange(len(features)), num_options=len(features))
        return examples.take(np.isfinite(features).all(axis=1))

    def _run_courses(self, classes: list[_Class]) -> dict[str, Graduation]:
        graduations = {taught.question_id: Graduation(None, bounds=(), test_rows=0) for taught in classes}
        asked: dict[str, np.ndarray] = {}  # The places that each course has asked for last.
        running = [taught for taught in classes if taught.course]
        while running:
            for taught in list(running):
                try:
                    asked[taught.question_id] = self._next_places(taught, asked.get(taught.question_id))
                except StopIteration as end:
                    graduations[taught.question_id] = end.value
                    running.remove(taught)
                self._recorder.flush_and_check_signals()
            if running:
                self._ask_model(np.concatenate([asked[taught.question_id] for taught in running]))
        return graduations

    def _next_places(self, taught: _Class, last_asked: np.ndarray | None) -> np.ndarray:
        """Give a course the answers that it last asked for, and return what it asks next, or raise StopIteration."""
        assert taught.course is not None
        if last_asked is None:
            return taught.places[next(taught.course)]
        return taught.places[taught.course.send(self._answers.at(last_asked, len(taught.choices)))]

    def _ask_model(self, places: np.ndarray) -> None:
        started = time.monotonic()
        self._num_rounds += 1
        to_answer = np.zeros(len(self._index.entries), bool)
        to_answer[places] = self._answers.are_missing(places)
        if to_answer.any():
            num_rows = int(to_answer.sum())
            console.say(f"the model answers {num_rows:,} rows to teach and test the student (round {self._num_rounds})")
            self._recorder.writer.flush()
            self._recorder.copy(self._answerer.find_copies(to_answer), to_answer)
            self._answerer.compute(to_answer)
        self._asking_seconds += time.monotonic() - started

    def _saved_cohort(self, taught: _Class, graduation: Graduation) -> Cohort:
        student = graduation.student
        entries = self._index.entries[taught.places]
        members = np.sort(member_hashes(entries))
        promises = self._state.promises[taught.question_id]
        # Teaching the same rows again gives the same id, so the student's stored rows then count as done again.
        example_labels = student.examples.labels.tolist() if student else None
        lessons = [promises, taught.delta, example_labels, graduation.test_rows, self._reader.model.digest]
        cohort_id = content_hash([hashlib.sha256(members.tobytes()).hexdigest(), lessons])[:16]
        save_arrays(self._state.folder, cohort_id, members, student)
        return Cohort(
            id=cohort_id,
            question_id=taught.question_id,
            choices=taught.choices,
            promises=promises,
            bounds=graduation.bounds,
            delta=taught.delta if graduation.test_rows else 0.0,
            test_rows=graduation.test_rows,
            gamma=student.gamma if student else None,
            review_reason=self._answers.review_reason_among(taught.places),
        )

    def _timing(self, fitting_seconds: float, num_questions: int) -> Timing:
        reader = self._reader
        answerer = self._answerer
        if not answerer.num_timed:  # Every answer was stored already, so only an earlier run knows the model's speed.
            return self._standing.register.timing if self._standing.register else Timing()
        questions_per_reading = num_questions if reader.model.kind == "encoder" else 1
        return Timing(
            model_row=answerer.timed_seconds / answerer.num_timed,
            student_row=reader.reading_seconds / max(reader.num_read, 1) / questions_per_reading,
            overhead=reader.load_seconds + fitting_seconds,
        )
