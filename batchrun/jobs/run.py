"""One run of a job or of a shard: plan, compute what is missing, and conclude."""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.core.requests import Answer, Outcome, Request
from batchrun.core.shards import WHOLE
from batchrun.io.files import unique_name
from batchrun.io.identity import Facts, Identity, differences
from batchrun.io.permissions import Readers
from batchrun.io.revise import with_new_metadata
from batchrun.io.schema import Result, tap_path
from batchrun.io.writer import PartWriter
from batchrun.jobs import console, records
from batchrun.jobs.copies import Copies
from batchrun.jobs.faults import FaultGate
from batchrun.jobs.job import Job
from batchrun.jobs.repeats import Repeats
from batchrun.jobs.resume.adoption import recover_identities
from batchrun.jobs.resume.completion import conclude
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.signals import Stopped, StopSignals
from batchrun.jobs.slurm.tasks import shard_of_task
from batchrun.jobs.sources import readers_of
from batchrun.jobs.summary import Summary
from batchrun.jobs.workers.devices import DeviceAssignment, choose_devices
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import Load, Work
from batchrun.jobs.workers.units import UnitQueue
from batchrun.manifests.index import IS_DETERMINISTIC, READS_FILE
from batchrun.runtime.engines import spec_of

_METADATA_ROWS_AT_ONCE = 65_536
_DUTY_SECONDS = 0.01


def run_job(job: Job, signals: StopSignals) -> Summary:
    summary = Summary()
    started = time.monotonic()
    try:
        indexer = Indexer(job)
        state = JobState(job, indexer, job.shard or shard_of_task(indexer.folder), recover=recover_identities)
        summary.load_s = state.model_seconds
        _Run(state, summary, signals).run()
        conclude(state)
    except Stopped as stop:
        summary.stopped_by = str(stop)
    summary.run_s = time.monotonic() - started - summary.load_s
    return summary


class _Run:
    def __init__(self, state: JobState, summary: Summary, signals: StopSignals) -> None:
        self.state, self.summary, self.signals = state, summary, signals
        self.job, self.folder, self.meaning, self.index = state.job, state.folder, state.meaning, state.own.index
        self.plan = state.plan(state.own, self.job.retry_errors)
        self.name = f"{unique_name()}-{state.own.shard.tag}"
        self.identity = self.meaning.previous  # For the error rows that no worker sees.
        self.writer = PartWriter(self.folder, self.name)
        self.gate = FaultGate(self.plan, state.own.stored)

    def run(self) -> None:
        plan, summary = self.plan, self.summary
        wanted = self.state.indexer.wanted(self.index, self.job)
        to_answer, to_update = plan.needs_answer & wanted, plan.needs_metadata & wanted
        summary.requests = int(wanted.sum())
        summary.skipped = summary.requests - int(to_answer.sum())
        summary.errors = int((plan.has_error & wanted).sum())
        summary.left_out = self.index.num_left_out
        if self.job.sample:
            summary.whole_requests = self.index.num_requests
        if to_answer.any() or to_update.any():
            self.folder.check_writable()
            if spec_of(self.job.engine).refuses_requests:
                self._refuse_what_engine_lacks(to_answer)
            while not self._work(to_answer, to_update, self.index.has_flag(IS_DETERMINISTIC)):
                console.say("a shard that started at the same time chose another precision or date; loading again")
            if to_answer.any():  # They seemed to equal other requests, but got no answer from those.
                nothing = np.zeros_like(to_answer)
                self._work(to_answer, nothing, nothing)
        elif self.folder.exists:
            self.state.indexer.keep()
            self._remember()
        if self.folder.exists:
            with contextlib.suppress(JobError):  # The output may be read-only.
                self.folder.create(self._readers())
                self.folder.restore()
                self.meaning.pin_if_lost()
        summary.fingerprint = self.identity.fingerprint if self.identity else None

    def _refuse_what_engine_lacks(self, chosen: np.ndarray) -> None:
        """An error row would pass for done on the other engine too."""
        for _, request in self.index.requests(chosen):
            if not isinstance(request.query, RowError) and (
                refusal := spec_of(self.job.engine).refusal_of(request.query)
            ):
                raise Refusal(refusal.describe(request.origin))

    def _work(self, to_answer: np.ndarray, to_update: np.ndarray, can_share: np.ndarray) -> bool:
        """Write the rows, and clear those that it answers from `to_answer`.

        A request in `can_share` takes the answer of an equal one, if that is stored or comes earlier.
        Return False if another shard pinned a different precision or date. The caller then starts again.
        """
        stored_answers = self._find_copies(to_answer & can_share, self._parts_with_answers())
        to_compute = to_answer & ~stored_answers.is_found
        repeats = Repeats(self.index, to_compute & can_share)
        to_compute &= ~repeats.is_later

        has_identity = self.identity is not None and not differences(self.identity.meaning, self.meaning.facts)
        needs_model = to_compute.any() and not (has_identity and self.index.entries["is_bad"][to_compute].all())
        assignments = choose_devices(self.job, console.warn) if needs_model else []
        with WorkerPool(assignments, self.job.stall_timeout) as pool:
            if assignments:
                self._load(pool, assignments)
            if not self._begin():
                return False
            with self.signals.deferred():
                try:
                    self._update_metadata(to_update)
                    self._copy(stored_answers, to_answer)
                    self._answer(to_compute, repeats, pool, len(assignments))
                    to_answer &= ~to_compute
                    self._answer_repeats(repeats, to_answer)
                    self.gate.close()
                finally:
                    self.writer.flush()
                    self._save_record(ended=True)
        return True

    def _parts_with_answers(self) -> list[Path]:
        """Equal requests are in one shard, so the other shards of the same split have nothing for this one."""
        # The split was made when the index was, and the files that the records name may have changed since.
        shard = WHOLE if self.index.has_flag(READS_FILE).any() else self.state.own.shard
        return [*self.folder.parts(shard), *self.folder.replaced_parts(shard)]

    def _find_copies(self, is_sought: np.ndarray, parts: Collection[Path]) -> Copies:
        copies = Copies(self.folder, self.index, is_sought)
        copies.search(parts, None if self.job.on_mismatch == "keep" else self.meaning.facts)
        return copies

    def _load(self, pool: WorkerPool, assignments: list[DeviceAssignment]) -> None:
        started, meaning = time.monotonic(), self.meaning
        gpus = len(assignments) * (self.job.gpus_per_worker or 1)
        where = f"{gpus} GPU(s)" if assignments[0].gpu else f"the CPU ({len(assignments)} worker(s))"
        engine = spec_of(self.job.engine)
        with_engine = "" if engine.runs_own_networks else f" with {engine.title}"
        console.say(f"loading {self.job.model}{with_engine} on {where}")

        def identify(numerics: Facts) -> Identity:
            meaning.check_files_unchanged()
            return Identity(dict(meaning.facts), numerics)

        try:
            native_precision = pool.start(meanwhile=PartWriter.warm_up)
            meaning.facts["precision"] = meaning.facts["precision"] or native_precision
            self.identity, *_ = pool.load(
                lambda assignment: Load(meaning.load_config, assignment.memory_sharers), identify
            )
        finally:
            self.summary.load_s += time.monotonic() - started
        self.summary.fingerprint = self.identity.fingerprint
        if meaning.previous and (changes := differences(meaning.previous.numerics, self.identity.numerics)):
            console.say(f"new rows may differ from stored ones in rounding, because of: {', '.join(changes)}")

    def _readers(self) -> Readers:
        """The results hold the manifest's columns, so they are for those who may read it."""
        return readers_of([self.job])

    def _new_record(self) -> records.RunRecord:
        job = replace(self.job.with_absolute_paths(), shard=self.state.own.shard)
        job = job.with_task(self.job.task_content)
        return records.RunRecord(job=job, manifest_sha256=self.index.digest, commit=self.meaning.checkpoint.commit)

    def _remember(self) -> None:
        """A run with nothing to do may ask for other things than the last, and other commands go by the latest."""
        self.record, last = self._new_record(), records.latest(self.folder)
        is_same = last and records.asks_alike(last.job, self.record.job) and records.has_task_of(self.folder, self.job)
        if not is_same:
            with contextlib.suppress(JobError):  # The output may be read-only.
                self._save_record(ended=True)

    def _begin(self) -> bool:
        """The record is written before others' are read, so of two runs that start together, one sees the other."""
        shard, self.record = self.state.own.shard, self._new_record()
        self.folder.create(self._readers())
        self._save_record()
        try:
            if not self.meaning.claim():
                return False
        except Refusal:
            records.path_of(self.folder, self.name, self.record).unlink()
            raise
        for other in records.live_runs(self.folder, shard)[:1]:
            console.warn(
                f"process {other.pid} on {other.host} seems to be running the same rows (shard {other.job.shard}). "
                "Nothing is lost or repeated in the end, but work is done twice"
            )
        self.folder.success.clear()
        self.state.indexer.keep()
        return True

    def _save_record(self, ended: bool = False) -> None:
        self.record.computed, self.record.updated_at, self.record.ended = self.summary.computed, time.time(), ended
        records.save(self.folder, self.name, self.record)

    def _attend_to_duties(self) -> None:
        self.writer.flush_if_due()
        if time.time() - self.record.updated_at > records.HEARTBEAT_SECONDS:
            self._save_record()
        self.signals.check()

    def _update_metadata(self, chosen: np.ndarray) -> None:
        requests, stored = self.index.requests(chosen), self.state.own.stored
        while batch := dict(islice(requests, _METADATA_ROWS_AT_ONCE)):
            entries = stored.current[self.plan.places[list(batch)]]
            for table in with_new_metadata(self.folder, stored, entries, [*batch.values()]):
                self.writer.add_table(table)
                self.summary.metadata_updates += len(table)
                self._attend_to_duties()

    def _next_versions(self, places: np.ndarray) -> np.ndarray:
        """Return the `row_version` of new rows for the requests at these places in the index."""
        stored_places = self.plan.places[places]
        is_stored = stored_places >= 0
        versions = np.ones(len(places), np.int32)
        versions[is_stored] += self.state.own.stored.current["version"][stored_places[is_stored]]
        return versions

    def _copy(self, copies: Copies, to_answer: np.ndarray) -> None:
        for places, table in copies.tables(self._next_versions):
            self.writer.add_table(table)
            to_answer[places] = False
            self.gate.count_copies(len(table))
            self.summary.count_copies(table)
            self._attend_to_duties()

    def _store(self, at: int, request: Request, outcome: Outcome, identity: Identity) -> None:
        if (fingerprint := identity.fingerprint) not in self.record.fingerprints:
            self.folder.save_identity(identity)
            self.record.fingerprints.append(fingerprint)
        for name, content in outcome.taps.items() if isinstance(outcome, Answer) and outcome.taps else ():
            if content is not None:
                self.folder.write(self.folder.path / tap_path(fingerprint, name), [content])
        place = self.plan.places.item(at)
        version = self.state.own.stored.current["version"].item(place) + 1 if place >= 0 else 1
        for result in self.gate.admit(Result(request, outcome, fingerprint, version)):
            self.writer.add(result)
            self.summary.count(result)

    def _answer(self, chosen: np.ndarray, repeats: Repeats, pool: WorkerPool, num_workers: int) -> None:
        summary = self.summary
        in_progress: dict[int, Request] = {}

        def store(at: int, outcome: Outcome, identity: Identity) -> None:
            request = in_progress.pop(at)
            if isinstance(outcome, RowError):
                repeats.note_error(at, request, outcome)
            self._store(at, request, outcome, identity)

        def work() -> Iterator[Work]:
            attended_at = 0.0
            for at, request in self.index.requests(chosen):
                if (now := time.monotonic()) - attended_at > _DUTY_SECONDS:
                    attended_at = now
                    self._attend_to_duties()
                in_progress[at] = request
                if isinstance(request.query, RowError):
                    assert self.identity is not None
                    store(at, request.query, self.identity)
                else:
                    yield at, (request.id, request.question_id), request.query

        started = time.monotonic()
        total = summary.requests - int(repeats.is_later.sum())
        with contextlib.closing(console.Progress(summary.skipped + summary.computed, total)) as progress:
            try:
                for finished in pool.answer(UnitQueue(work(), int(chosen.sum()), num_workers)):
                    for each in finished:
                        store(*each)
                    progress.show(summary.skipped + summary.computed)
                    self._attend_to_duties()
            except (Stopped, JobError):
                for each in pool.leftovers():
                    store(*each)
                raise
            progress.show(summary.skipped + summary.computed)
        summary.answer_s = time.monotonic() - started

    def _answer_repeats(self, repeats: Repeats, to_answer: np.ndarray) -> None:
        """Give each later one of equal requests what the first has just got."""
        if not repeats.is_later.any():
            return
        self.writer.flush()
        self._copy(self._find_copies(repeats.is_later, self.writer.written), to_answer)
        for at, request in self.index.requests(repeats.is_later & to_answer):
            if error := repeats.error_of(request):
                assert self.identity is not None
                self._store(at, request, error, self.identity)
                to_answer[at] = False
                self._attend_to_duties()
