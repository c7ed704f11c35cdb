"""One run of a job: plan, compute what is missing, and mark the output complete."""

import contextlib
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np

from batchrun.errors import JobError, RowError
from batchrun.io.folder import OutputFolder, unique_name
from batchrun.io.identity import Identity, differences
from batchrun.io.revise import set_aside, with_new_metadata
from batchrun.io.schema import result_row
from batchrun.io.stored import load_index
from batchrun.io.writer import PartWriter
from batchrun.jobs import console, dispatch
from batchrun.jobs.devices import choose_seats
from batchrun.jobs.job import Job
from batchrun.jobs.plan import Plan, accepted_fingerprints, make_plan, meaning_of, newest_identity
from batchrun.jobs.pool import Pool
from batchrun.jobs.protocol import Load
from batchrun.jobs.signals import Stopped, StopSignals
from batchrun.jobs.summary import Summary
from batchrun.jobs.units import UnitQueue, Work
from batchrun.manifests.index import scan
from batchrun.manifests.manifest import Manifest
from batchrun.requests import Outcome, Request
from batchrun.runtime.models.checkpoint import find_checkpoint

_METADATA_ROWS_AT_ONCE = 65_536


def run_job(job: Job) -> Summary:
    summary = Summary()
    started = time.monotonic()
    try:
        with StopSignals() as signals:
            _Run(job, summary, signals).run()
    except Stopped as stop:
        summary.stopped_by = str(stop)
    summary.run_s = time.monotonic() - started - summary.load_s
    return summary


class _Run:
    def __init__(self, job: Job, summary: Summary, signals: StopSignals) -> None:
        """Does everything that can refuse the job without loading the model. Changes nothing on disk."""
        self.job, self.summary, self.signals = job, summary, signals
        self.name = unique_name()
        manifest = Manifest(job.manifest, job.defaults, console.warn)
        self.folder = OutputFolder(job.output_path)
        self.index = scan(manifest)
        self.stored = load_index(self.folder)
        self.previous = newest_identity(self.stored, self.folder.identities())
        precision: str | None = job.precision
        if precision == "auto":  # With nothing stored, it stays open until the workers say what they have.
            precision = self.previous.meaning["precision"] if self.previous else None
        with self._loading():
            revision = self.folder.pinned_commit(job.model, job.revision) or job.revision
            self.checkpoint = find_checkpoint(job.model, revision)
            self.meaning = meaning_of(self.checkpoint, precision)
        self.plan = self._make_plan(job.retry_errors)

    def run(self) -> None:
        plan, summary, limit = self.plan, self.summary, self.job.limit
        to_answer = np.flatnonzero(plan.needs_answer[:limit])
        to_update = np.flatnonzero(plan.needs_metadata[:limit])
        summary.requests = len(self.index.entries[:limit])
        summary.skipped = summary.requests - len(to_answer)
        summary.errors = int(plan.has_error[:limit].sum())
        summary.fingerprint = self.previous.fingerprint if self.previous else None
        if len(to_answer) or len(to_update):
            self.folder.check_writable()
            self._work(to_answer, to_update)
            self.stored = load_index(self.folder)
        self._conclude()

    def _make_plan(self, retry_errors: bool = False) -> Plan:
        entries = self.index.entries
        accepted = accepted_fingerprints(self.job, entries["key"], self.stored, self.folder.identities(), self.meaning)
        return make_plan(entries, self.stored, accepted, retry_errors)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.summary.load_s += time.monotonic() - started

    def _work(self, to_answer: np.ndarray, to_update: np.ndarray) -> None:
        writer = PartWriter(self.folder, self.name)
        # Error rows of the manifest's own making need no model, only an identity to bear.
        has_identity = self.previous is not None and not differences(self.previous.meaning, self.meaning)
        needs_model = len(to_answer) and not (has_identity and self.index.entries["is_bad"][to_answer].all())
        with Pool() as pool:
            identities = []
            if needs_model:
                with self._loading():
                    identities = self._load(pool)
            with self.signals.deferred():
                self._begin(identities)
                try:
                    self._update_metadata(to_update, writer)
                    self._answer(to_answer, pool, writer)
                finally:
                    writer.flush()
                    self._save_record(identities)

    def _load(self, pool: Pool) -> list[Identity]:
        job = self.job
        seats = choose_seats(job.devices, job.workers, console.warn)
        where = f"{len(seats)} GPU(s)" if seats[0].gpu else f"the CPU ({len(seats)} worker(s))"
        console.say(f"loading {job.model} on {where}")
        native_precision = dispatch.start_workers(pool, seats)
        precision = self.meaning["precision"] = self.meaning["precision"] or native_precision
        numerics = dispatch.load_model(
            pool, lambda seat: Load(self.checkpoint, precision, job.engine, seat.memory_sharers)
        )
        identities = [Identity(self.meaning, each) for each in numerics.values()]
        for worker, identity in zip(numerics, identities, strict=True):
            worker.fingerprint = identity.fingerprint
        self.summary.fingerprint = identities[0].fingerprint
        if self.previous and (changes := differences(self.previous.numerics, identities[0].numerics)):
            console.say(f"new rows may differ from stored ones in rounding, because of: {', '.join(changes)}")
        return identities

    def _begin(self, identities: list[Identity]) -> None:
        self.folder.clear_success()
        self.folder.create()
        if self.checkpoint.commit:
            self.folder.pin_commit(self.job.model, self.job.revision, self.checkpoint.commit)
        for identity in identities:
            self.folder.save_identity(identity)
        self._save_record(identities)

    def _save_record(self, identities: list[Identity]) -> None:
        record = {
            "manifest": str(self.job.manifest.absolute()),
            "manifest_sha256": self.index.digest,
            "model": self.job.model,
            "commit": self.checkpoint.commit,
            "defaults": self.job.defaults,
            "fingerprints": sorted({identity.fingerprint for identity in identities}),
            "computed": self.summary.computed,
        }
        self.folder.save_run_record(self.name, record)

    def _update_metadata(self, numbers: np.ndarray, writer: PartWriter) -> None:
        requests = self.index.requests(numbers)
        while batch := {number: request.metadata for number, request in islice(requests, _METADATA_ROWS_AT_ONCE)}:
            for row in with_new_metadata(self.folder, self.stored, self.plan.stored[list(batch)], [*batch.values()]):
                writer.add(row)
                self.summary.metadata_updates += 1
                self.signals.check()

    def _answer(self, numbers: np.ndarray, pool: Pool, writer: PartWriter) -> None:
        summary, versions = self.summary, self.plan.stored["version"]
        in_progress: dict[int, Request] = {}

        def record(number: int, request: Request, outcome: Outcome, fingerprint: str) -> None:
            writer.add(result_row(request, outcome, fingerprint, int(versions[number]) + 1))
            summary.count(request, outcome)
            progress.advance(1)

        def work() -> Iterator[Work]:
            for number, request in self.index.requests(numbers):
                self.signals.check()
                if isinstance(request.query, RowError):
                    record(number, request, request.query, summary.fingerprint or "")
                else:
                    in_progress[number] = request
                    yield number, (request.id, request.question_id), request.query

        with contextlib.closing(console.Progress(summary.skipped, summary.requests)) as progress:
            for finished in dispatch.outcomes(pool, UnitQueue(work(), len(numbers), len(pool.workers))):
                for number, outcome, fingerprint in finished:
                    record(number, in_progress.pop(number), outcome, fingerprint)
                progress.advance(0)
                writer.flush_if_due()
                self.signals.check()

    def _conclude(self) -> None:
        """Judges from what is on disk, not from what this run believes that it wrote."""
        plan = self._make_plan()
        if self.index.manifest.digest() != self.index.digest:
            self.folder.clear_success()
            raise JobError(f"{self.job.manifest} changed during the run; run the same command again")
        if not plan.is_complete:
            self.folder.clear_success()
            if missing := int((plan.needs_answer | plan.needs_metadata)[: self.job.limit].sum()):
                raise JobError(f"{missing:,} rows are not in {self.folder.path} after all; run the same command again")
            console.say(f"{int(plan.needs_answer.sum()):,} requests beyond --limit have no answer yet")
            return
        current = self.stored.current
        has_left = ~np.isin(current["key"], self.index.entries["key"], assume_unique=True)
        leaving = has_left & (current["is_stand_in"] | self.job.prune)
        if len(self.stored.replaced) or leaving.any():
            self.folder.clear_success()
            # Older versions go first, or a kill in between would make one of them current again.
            set_aside(self.folder, self.stored, self.stored.replaced)
            set_aside(self.folder, self.stored, current[leaving])
        if staying := int((has_left & ~leaving).sum()):
            console.say(f"{staying:,} stored rows are no longer in the manifest; --prune removes them")
        facts = {"manifest_sha256": self.index.digest, "requests": len(self.index.entries)}
        self.folder.mark_success(facts | {"errors": int(plan.has_error.sum())})
