"""Runs a job, or one shard of it: plans the work, computes the missing rows, and marks the output complete.

A row's identity describes what produced it: the model (weights, tokenizer, precision, etc.) and the numerics (library
versions and devices). The row stores its hash, the fingerprint. The model's description is also "pinned": saved in the
output folder, so that all shards agree on it. A part is one Arrow file of result rows.
"""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.jobs import console, label_counts, records
from batchrun.jobs.answering import Answerer
from batchrun.jobs.copies import Copies
from batchrun.jobs.garbage import rare_collections, release_freed_memory
from batchrun.jobs.heartbeat import Heartbeat
from batchrun.jobs.job import Job
from batchrun.jobs.model_workers import ModelWorkers
from batchrun.jobs.promises import could_have_student
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.resume.adoption import recover_identities
from batchrun.jobs.resume.completion import conclude
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.model_files import refuse_other_kind_of_model
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.signals import Stopped, StopSignals
from batchrun.jobs.slurm.tasks import shard_of_task
from batchrun.jobs.sources import readers_of
from batchrun.jobs.student_accounts import accounts_of
from batchrun.jobs.students.students import Students
from batchrun.jobs.summary import Summary
from batchrun.runtime.engines import spec_of


@rare_collections()
def run_job(job: Job, signals: StopSignals) -> Summary:
    """Bring the job's output up to date with its manifest, or with this shard of it, and return what was done."""
    summary = Summary()
    started = time.monotonic()
    try:
        indexer = Indexer(job)
        shard = job.shard or shard_of_task(indexer.folder)
        if shard.count == 1 and not (job.limit or job.sample):
            # Save the parsed requests to disk during the scan, to avoid parsing them twice. That does not pay off
            # for a shard, --limit or --sample, which run only a few of them.
            indexer.manifest.spool_folder = _nearest_folder(indexer.folder.path)
        state = JobState(job, indexer, shard, recover=recover_identities)
        summary.load_s = state.model_seconds
        _Run(state, summary, signals).run()
        release_freed_memory()  # Concluding indexes every stored row, which is a large job's peak.
        conclude(state)
    except Stopped as stop:
        summary.stopped_by = str(stop)
    summary.run_s = time.monotonic() - started - summary.load_s
    return summary


def _nearest_folder(output: Path) -> Path:
    """Return the output folder or its nearest existing ancestor, since that disk has room for the results."""
    return next(path for path in (output, *output.absolute().parents) if path.is_dir())


class _Writing(NamedTuple):
    """What carries out one plan."""

    recorder: Recorder
    answerer: Answerer
    copies: Copies  # The stored answers to requests that equal missing ones.


class _Run:
    """Carries out a shard's plan. Every mask here has one item for each request in the shard's index."""

    def __init__(self, state: JobState, summary: Summary, signals: StopSignals) -> None:
        self.state = state
        self.summary = summary
        self.signals = signals
        self.job = state.job
        self.folder = state.folder
        self.model_identity = state.model_identity
        self.index = state.own.index
        self.is_wanted = state.indexer.wanted(self.index, self.job)
        self.heartbeat = Heartbeat(state, summary)

    def run(self) -> None:
        """Write every row that is missing or out of date."""
        previous = self.model_identity.previous
        self.summary.fingerprint = previous.fingerprint if previous else None
        self._make_plan()
        if self.to_answer.any() or self.to_update.any():
            self._write_missing_rows()
        elif self.folder.exists:
            self.state.indexer.keep()  # Cache the manifest's index.
            self._record_changed_job()
        if self.folder.exists:
            # Restrict the folder's permissions if needed, and restore any bookkeeping files that were deleted.
            with contextlib.suppress(JobError):  # The output may be read-only.
                self._create_folder()
                self.folder.restore()
                self.model_identity.pin_if_lost()
        self._account_for_students()

    def _make_plan(self) -> None:
        """Find out what is left to do, and count what is done."""
        state = self.state
        self.standing = state.standing()
        if state.promises:  # Another shard may have stored the rows that taught these students since we looked.
            state.refresh(state.own)
        self.plan = state.plan_to_run(state.own, self.standing)
        self.to_answer = self.plan.needs_answer & self.is_wanted
        self.to_update = self.plan.needs_metadata & self.is_wanted

        summary = self.summary
        summary.requests = int(self.is_wanted.sum())
        summary.skipped = summary.requests - int(self.to_answer.sum()) - (summary.computed - summary.for_other_shards)
        summary.copied = min(summary.copied, summary.skipped)  # Teaching may have copied rows of other shards.
        summary.errors = int((self.plan.has_error & self.is_wanted).sum())
        summary.left_out = self.index.num_left_out
        if self.job.sample:
            summary.whole_requests = self.index.num_requests
        summary.labels = label_counts.LabelCounts()
        for question_id, question in self.job.task_content.questions.items() if self.job.task_content else ():
            summary.labels.choices[question_id] = list(map(str, question.choices or ()))
        self._count_stored_labels(self.is_wanted & ~self.to_answer & self.index.entries["is_decision"])

    def _account_for_students(self) -> None:
        labels = self.summary.labels
        promises = self.state.promises
        if not (self.job.limit or self.job.sample):
            confidence = self.job.confidence
            self.summary.students = accounts_of(promises, confidence, self.standing, labels.rows, labels.student_rows)
        self.summary.could_have_student = not promises and could_have_student(self.job, self.index.questions)

    def _count_stored_labels(self, is_counted: np.ndarray) -> None:
        if not is_counted.any():
            return
        stored = self.state.own.stored
        # A mask over all entries takes far less memory than a copy of the counted ones.
        is_counted_entry = np.zeros(len(stored.current), bool)
        is_counted_entry[self.plan.places[is_counted]] = True
        try:
            for entry_indices, rows in stored.fetch(self.folder, stored.current, label_counts.COLUMNS):
                self.summary.labels.add_table(rows.filter(is_counted_entry[entry_indices]))
        except JobError:  # Another shard may merge parts at any time, and a count is no reason to stop.
            console.say("another process changed the output meanwhile, so the label counts lack some earlier rows")

    def _write_missing_rows(self) -> None:
        self.folder.check_writable()
        self._refuse_unsupported_requests(self.to_answer)
        while not self._try_to_write():
            console.say("a shard that started at the same time chose another precision or date; loading again")

    def _refuse_unsupported_requests(self, to_answer: np.ndarray) -> None:
        """Refuse the run if the engine does not support one of the requests.

        An error row is not used, since it would still count as done if the job were rerun on a more capable engine.
        """
        refuse_other_kind_of_model(self.index.questions, self.model_identity.load_config)
        engine = spec_of(self.job.engine)
        if not engine.refuses_requests:
            return
        for _, request in self.index.requests(to_answer):
            refusal = None if isinstance(request.query, RowError) else engine.refusal_of(request.query)
            if refusal:
                raise Refusal(refusal.describe(request.origin))

    def _try_to_write(self) -> bool:
        """Write the rows in `to_answer` and the new metadata in `to_update`.

        Return False if another shard pinned a different precision or date (the one that a chat template shows). The
        caller then tries again with those.
        """
        with (
            ModelWorkers(self.state, self.summary) as workers,
            Students(self.state, workers, self.heartbeat, self.summary, self.signals) as students,
        ):
            writing = self._prepare_writing(workers)
            to_compute = self.to_answer & ~writing.copies.is_found
            students.load_for(
                self.standing, to_compute
            )  # This comes first, as the model takes the memory that is left.
            workers.load_for(self.index, to_compute)
            if not self._begin():
                return False
            with self.signals.deferred():
                try:
                    if students.need_teaching:
                        students.teach()
                        self._make_plan()
                        writing = self._prepare_writing(workers)
                    recorder = writing.recorder
                    recorder.update_metadata(self.to_update)
                    recorder.copy(writing.copies, self.to_answer)
                    students.answer(self.standing, recorder, self.to_answer)
                    writing.answerer.compute(self.to_answer)
                    recorder.gate.close()
                finally:
                    writing.recorder.writer.flush()
                    self.heartbeat.save(ended=True)
        return True

    def _prepare_writing(self, workers: ModelWorkers) -> _Writing:
        view = self.state.own
        recorder = Recorder(self.state, view, self.plan, self.heartbeat, self.summary, self.signals)
        answerer = Answerer(self.state, view, workers, recorder, self.summary)
        return _Writing(recorder, answerer, answerer.find_copies(self.to_answer))

    def _create_folder(self) -> None:
        """Create the output folder. It will hold the manifest's data, so only the manifest's readers may read it."""
        self.folder.create(readers_of([self.job]))

    def _record_changed_job(self) -> None:
        """Record a run that had nothing to compute, if its settings or its task differ from the latest record's.

        Other commands, such as `export`, take the job's settings from the latest record.
        """
        latest = records.latest(self.folder)
        has_same_settings = latest is not None and records.have_same_settings(latest.job, self.heartbeat.record.job)
        if not (has_same_settings and records.task_copy_matches(self.folder, self.job)):
            with contextlib.suppress(JobError):  # The output may be read-only.
                self.heartbeat.save(ended=True)

    def _begin(self) -> bool:
        """Claim the output for this model. Return False if another shard has just pinned another precision or date."""
        self._create_folder()
        # Write this run's record before reading the others. If two runs start together, at least one sees the other.
        self.heartbeat.start()
        try:
            if not self.model_identity.claim():
                return False
        except Refusal:
            self.heartbeat.withdraw()
            raise
        rivals = records.live_runs(self.folder, self.state.own.shard)
        if rivals:
            rival = rivals[0]
            console.warn(
                f"process {rival.pid} on {rival.host} seems to be running the same rows (shard {rival.job.shard}). "
                "Nothing is lost or repeated in the end, but work is done twice"
            )
        self.folder.success.clear()
        self.state.indexer.keep()
        return True
