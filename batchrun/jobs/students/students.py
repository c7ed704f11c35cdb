"""Gives a run its students: loads their model, has them taught if need be, and lets them answer.

Every mask here has one item for each request in the index of the run's shard.
"""

import time
from typing import Self

import numpy as np

from batchrun.core.shards import WHOLE
from batchrun.jobs import console
from batchrun.jobs.answering import Answerer
from batchrun.jobs.cohorts import Standing
from batchrun.jobs.command_line import default_encoder
from batchrun.jobs.heartbeat import Heartbeat
from batchrun.jobs.model_workers import ModelWorkers
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.signals import StopSignals
from batchrun.jobs.students.lease import take_lease
from batchrun.jobs.students.model_answers import ModelAnswers
from batchrun.jobs.students.reader import StudentReader
from batchrun.jobs.students.scoring import Scoring
from batchrun.jobs.students.teaching import Teaching, untested_places
from batchrun.jobs.summary import Summary

_WAITING_SECONDS = 0.2


class Students:
    """The students of one run. Use it in a `with` block."""

    def __init__(
        self, state: JobState, workers: ModelWorkers, heartbeat: Heartbeat, summary: Summary, signals: StopSignals
    ) -> None:
        self._state = state
        self._workers = workers
        self._heartbeat = heartbeat
        self._summary = summary
        self._signals = signals
        self._reader = StudentReader(state.job, workers)
        self._is_loaded = False
        self.need_teaching = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def load_for(self, standing: Standing, to_compute: np.ndarray) -> None:
        """Load the student's model, if it has any of these requests to learn from or to answer."""
        state = self._state
        job = state.job
        if not state.promises or not to_compute.any():
            return
        entries = state.own.index.entries[to_compute]
        whole_index = state.whole_index(state.own)
        for places in untested_places(state, whole_index, standing).values():
            self.need_teaching |= bool(np.isin(entries["number"], whole_index.entries["number"][places]).any())
        if self.need_teaching and (job.limit or job.sample):
            console.say("a student is taught on the whole table, so the model answers all the rows of this trial")
            self.need_teaching = False

        has_own_rows = standing.holds(entries, [cohort for cohort in standing.cohorts if cohort.bounds]).any()
        if self.need_teaching or has_own_rows:
            earlier = standing.register.student if standing.register and standing.cohorts else None
            self._reader.load(earlier.name if earlier else job.student or default_encoder(), earlier)
            self._summary.load_s += self._reader.load_seconds
            self._is_loaded = True

    def teach(self) -> None:
        """Teach the students, or wait until the shard that does so has finished."""
        state = self._state
        whole_index = state.whole_index(state.own)
        checked = None
        has_said_waiting = False
        while True:
            standing = state.standing()
            if standing is not checked and not untested_places(state, whole_index, standing):
                return
            checked = standing
            holder = take_lease(state.folder, self._heartbeat.run_name)
            if holder is None:
                break
            if not has_said_waiting:
                console.say(f"waiting for process {holder.pid} on {holder.host}, which is teaching the student")
                has_said_waiting = True
            time.sleep(_WAITING_SECONDS)
            self._heartbeat.beat_if_due()
            self._signals.check()
        del whole_index
        self._teach_untested()

    def _teach_untested(self) -> None:
        state = self._state
        standing = state.standing()  # The lease's last holder may have finished just before it ended.
        view = state.own if state.own.shard.count == 1 else state.view(WHOLE)
        state.refresh(view)
        untested = untested_places(state, view.index, standing)
        if not untested:
            return
        plan = state.plan_to_run(view, standing)
        answers = ModelAnswers(state.folder, view, plan)
        recorder = Recorder(state, view, plan, self._heartbeat, self._summary, self._signals, on_rows=answers.note)
        answerer = Answerer(state, view, self._workers, recorder, self._summary)
        try:
            Teaching(state, view.index, standing, self._reader, answerer, recorder, answers).run(untested)
        finally:
            recorder.writer.flush()

    def answer(self, standing: Standing, recorder: Recorder, to_answer: np.ndarray) -> None:
        """Store the rows that a student may take, and clear them from the mask `to_answer`."""
        if not (self._is_loaded and standing.register):
            return
        student_model = standing.register.student
        if (student_model.digest, student_model.precision) != (self._reader.model.digest, self._reader.model.precision):
            self._reader.close()  # The shard that taught has chosen otherwise, as on other hardware.
            self._reader = StudentReader(self._state.job, self._workers)
            self._reader.load(student_model.name, student_model)
        assert self._workers.identity is not None
        scoring = Scoring(self._state.folder, standing, self._reader, recorder, self._workers.identity)
        scoring.answer(self._state.own.index, to_answer)
        self._reader.close()  # The job's model has the rest of the run, and may use the memory.
