"""Stores the students' answers to the rows that their tests allow them to take.

A request is identified by its "place" in the index of the run's shard.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Answer, Query
from batchrun.core.verdicts import verdict_of
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Identity
from batchrun.jobs import console
from batchrun.jobs.cohorts import Cohort, Standing, read_student
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.students.reader import Reading, StudentReader, features_of
from batchrun.manifests.index import ManifestIndex
from batchrun.quality.bias import softmax
from batchrun.quality.students.promises import are_taken

_WINDOW_REQUESTS = 4096
_WINDOW_CHARACTERS = 16 << 20
_NO_COHORT = -1


class Scoring:
    """One pass of the students over a shard."""

    def __init__(
        self, folder: OutputFolder, standing: Standing, reader: StudentReader, recorder: Recorder, teacher: Identity
    ) -> None:
        """Read the students. `teacher` is the identity of the job's own rows."""
        self._standing = standing
        self._reader = reader
        self._recorder = recorder
        self._cohorts = [cohort for cohort in standing.cohorts if cohort.bounds]
        self._students = [read_student(folder, cohort) for cohort in self._cohorts]
        self._identities = [replace(teacher, student=reader.facts(cohort)) for cohort in self._cohorts]

    def answer(self, index: ManifestIndex, to_answer: np.ndarray) -> None:
        """Store the rows that a student takes, and clear them from the mask `to_answer`."""
        cohort_numbers = np.full(len(to_answer), _NO_COHORT, np.int32)
        for number, cohort in enumerate(self._cohorts):
            cohort_numbers[self._standing.holds(index.entries, [cohort])] = number
        to_read = to_answer & (cohort_numbers != _NO_COHORT)
        if not to_read.any():
            return
        num_to_read = int(to_read.sum())
        console.say(f"the student reads {num_to_read:,} rows, and leaves the doubtful ones to the model")
        num_read = 0
        with contextlib.closing(console.Progress(0, num_to_read, unit="rows")) as progress:
            for places, requests in _windows(index, to_read):
                is_taken = self._answer_window(places, requests, cohort_numbers[places])
                to_answer[places[is_taken]] = False
                num_read += len(places)
                progress.show(num_read)

    def _answer_window(self, places: np.ndarray, requests: RequestBatch, cohort_numbers: np.ndarray) -> np.ndarray:
        """Store the students' answers among these requests, and return which they are."""
        queries = [request.query for request in requests.requests() if isinstance(request.query, Query)]
        choices = [self._cohorts[number].choices for number in cohort_numbers.tolist()]
        own_queries = list(map(self._reader.query_for, queries, choices))
        readings = self._reader.read(own_queries, self._recorder.flush_and_check_signals)

        is_taken = np.zeros(len(places), bool)
        for number in np.unique(cohort_numbers).tolist():
            cohort = self._cohorts[number]
            student = self._students[number]
            rows = np.flatnonzero(cohort_numbers == number)
            features = features_of([readings[row] for row in rows], width=student.examples.features.shape[1])
            logits = student.logits(features)
            are_own = are_taken(softmax(logits), cohort.bounds, cohort.choices)
            taken_rows = rows[are_own].tolist()
            if not taken_rows:
                continue
            answers = self._answers(cohort, logits[are_own], taken_rows, queries, readings)
            outcomes = OutcomeBatch.of_outcomes(answers)
            identity = self._identities[number]
            self._recorder.store(places[taken_rows].tolist(), requests.take(taken_rows), outcomes, identity)
            is_taken[taken_rows] = True
        return is_taken

    def _answers(
        self, cohort: Cohort, logits: np.ndarray, rows: list[int], queries: list[Query], readings: list[Reading | None]
    ) -> list[Answer]:
        answers = []
        for row, row_logits, probabilities in zip(rows, logits.tolist(), softmax(logits).tolist(), strict=True):
            reading = readings[row]
            assert reading is not None
            answer = Answer(
                prompt_tokens=reading.prompt_tokens,
                reused_tokens=reading.reused_tokens,
                executed_layers=reading.executed_layers,
                execution="student",
                logits=row_logits,
                probabilities=probabilities,
                projection="fitted_head",
                calibrated=False,
                type=queries[row].question_type,
                review_reason=cohort.review_reason,
                student=self._reader.model.name,
                **verdict_of(queries[row], probabilities),
            )
            answers.append(answer)
        return answers


def _windows(index: ManifestIndex, is_chosen: np.ndarray) -> Iterator[tuple[np.ndarray, RequestBatch]]:
    """Yield the chosen requests with their places, in batches that are large enough to keep the workers busy."""
    places: list[np.ndarray] = []
    batches: list[RequestBatch] = []
    num_characters = 0
    for batch_places, batch in index.request_batches(is_chosen):
        places.append(batch_places)
        batches.append(batch)
        num_characters += sum(len(document or "") for document in batch.documents)
        if sum(map(len, places)) >= _WINDOW_REQUESTS or num_characters >= _WINDOW_CHARACTERS:
            yield np.concatenate(places), RequestBatch.joined(batches)
            places = []
            batches = []
            num_characters = 0
    if places:
        yield np.concatenate(places), RequestBatch.joined(batches)
