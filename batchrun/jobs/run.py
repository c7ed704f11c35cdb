"""Runs a job, or one shard of it: plans the work, computes the missing rows, and marks the output complete.

A row's identity describes what produced it: the model (weights, tokenizer, precision, etc.) and the numerics (library
versions and devices). The row stores its hash, the fingerprint. The model's description is also "pinned": saved in the
output folder, so that all shards agree on it. A part is one Arrow file of result rows.
"""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path

import numpy as np

from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.shards import WHOLE
from batchrun.io.identity import Facts, Identity, differences
from batchrun.io.writer import PartWriter
from batchrun.jobs import console, label_counts, records
from batchrun.jobs.copies import Copies
from batchrun.jobs.dispatch import Dispatcher
from batchrun.jobs.garbage import rare_collections, release_freed_memory
from batchrun.jobs.heartbeat import Heartbeat
from batchrun.jobs.job import Job
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.repeats import Repeats
from batchrun.jobs.resume.adoption import recover_identities
from batchrun.jobs.resume.completion import conclude
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.model_files import refuse_other_kind_of_model
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.signals import Stopped, StopSignals
from batchrun.jobs.slurm.tasks import shard_of_task
from batchrun.jobs.sources import readers_of
from batchrun.jobs.strategy.strategies import Strategies
from batchrun.jobs.strategy.trials import answer_trials
from batchrun.jobs.summary import Summary
from batchrun.jobs.workers.devices import DeviceAssignment, choose_devices
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import Load
from batchrun.manifests.entries import IS_DETERMINISTIC, READS_FILE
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
        self.plan = state.plan_to_run()
        # Until a model is loaded, use the newest stored row's identity. Invalid requests need one for their error rows.
        self.identity = self.model_identity.previous
        self.heartbeat = Heartbeat(state, summary)
        self.recorder = Recorder(state, self.plan, self.heartbeat, summary, signals)

    def run(self) -> None:
        """Write every row that is missing or out of date."""
        is_wanted = self.state.indexer.wanted(self.index, self.job)
        to_answer = self.plan.needs_answer & is_wanted
        to_update = self.plan.needs_metadata & is_wanted
        self._count_plan(is_wanted, to_answer)
        if to_answer.any() or to_update.any():
            self._write_missing_rows(to_answer, to_update)
        elif self.folder.exists:
            self.state.indexer.keep()  # Cache the manifest's index.
            self._record_changed_job()
        if self.folder.exists:
            # Restrict the folder's permissions if needed, and restore any bookkeeping files that were deleted.
            with contextlib.suppress(JobError):  # The output may be read-only.
                self._create_folder()
                self.folder.restore()
                self.model_identity.pin_if_lost()
        self.summary.fingerprint = self.identity.fingerprint if self.identity else None
        for question_id, question in self.job.task_content.questions.items() if self.job.task_content else ():
            self.summary.labels.choices[question_id] = list(map(str, question.choices or ()))

    def _count_plan(self, is_wanted: np.ndarray, to_answer: np.ndarray) -> None:
        summary = self.summary
        summary.requests = int(is_wanted.sum())
        summary.skipped = summary.requests - int(to_answer.sum())
        summary.errors = int((self.plan.has_error & is_wanted).sum())
        summary.left_out = self.index.num_left_out
        if self.job.sample:
            summary.whole_requests = self.index.num_requests
        self._count_stored_labels(is_wanted & ~to_answer & self.index.entries["is_decision"])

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

    def _write_missing_rows(self, to_answer: np.ndarray, to_update: np.ndarray) -> None:
        self.folder.check_writable()
        self._refuse_unsupported_requests(to_answer)
        while not self._try_to_write(to_answer, to_update, can_share=self.index.has_flag(IS_DETERMINISTIC)):
            console.say("a shard that started at the same time chose another precision or date; loading again")
        if to_answer.any():
            # These requests were expected to get a copy of an equal request's answer, but did not. Compute them.
            nothing = np.zeros_like(to_answer)
            self._try_to_write(to_answer, to_update=nothing, can_share=nothing)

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

    def _try_to_write(self, to_answer: np.ndarray, to_update: np.ndarray, can_share: np.ndarray) -> bool:
        """Write the rows in `to_answer` and the new metadata in `to_update`. Clear answered requests from `to_answer`.

        A request in `can_share` copies the answer of an equal request, if that is stored or comes earlier in the run.
        Return False if another shard pinned a different precision or date (the one that a chat template shows). The
        caller then tries again with those.
        """
        stored_answers = self._find_copies(to_answer & can_share, self._parts_with_answers())
        to_compute = to_answer & ~stored_answers.is_found
        repeats = Repeats(self.index, to_compute & can_share)
        to_compute &= ~repeats.is_later

        assignments = choose_devices(self.job, console.warn) if self._needs_model(to_compute) else []
        with WorkerPool(assignments, self.job.stall_timeout) as pool:
            if assignments:
                self._load(pool, assignments)
            if not self._begin():
                return False
            with self.signals.deferred():
                try:
                    self.recorder.update_metadata(to_update)
                    self.recorder.copy(stored_answers, to_answer)
                    self._compute(to_compute, repeats, pool, len(assignments))
                    to_answer &= ~to_compute
                    self._answer_repeats(repeats, to_answer)
                    self.recorder.gate.close()
                finally:
                    self.recorder.writer.flush()
                    self.heartbeat.save(ended=True)
        return True

    def _needs_model(self, to_compute: np.ndarray) -> bool:
        """Return whether workers must be started.

        Invalid requests become error rows without a model. They need one only if their fingerprint is not yet known.
        """
        if not to_compute.any():
            return False
        knows_identity = self.identity is not None and not differences(self.identity.model, self.model_identity.facts)
        if not knows_identity:
            return True
        are_all_invalid = self.index.entries["is_bad"][to_compute].all()
        return not are_all_invalid

    def _parts_with_answers(self) -> list[Path]:
        """Return the files that may hold answers to requests equal to this shard's."""
        # Equal requests go to the same shard, so this shard's parts normally suffice. But if records name document
        # files, those may have changed since the job was split, so search the parts of all shards.
        shard = WHOLE if self.index.has_flag(READS_FILE).any() else self.state.own.shard
        return [*self.folder.parts(shard), *self.folder.replaced_parts(shard)]

    def _find_copies(self, is_sought: np.ndarray, parts: Collection[Path]) -> Copies:
        copies = Copies(self.folder, self.index, is_sought)
        takes_any_model = self.job.on_mismatch == "keep"
        copies.search(parts, None if takes_any_model else self.model_identity.facts)
        return copies

    def _load(self, pool: WorkerPool, assignments: list[DeviceAssignment]) -> None:
        """Start the workers and have them load the model, which determines the identity of the new rows."""
        started = time.monotonic()
        model_identity = self.model_identity
        self._say_loading(assignments)

        def load_for(assignment: DeviceAssignment) -> Load:
            return Load(model_identity.load_config, assignment.memory_sharers)

        def identify(numerics: Facts) -> Identity:
            model_identity.check_files_unchanged()
            return Identity(dict(model_identity.facts), numerics)

        try:
            native_precision = pool.start(meanwhile=PartWriter.warm_up)
            model_identity.facts["precision"] = model_identity.facts["precision"] or native_precision
            self.identity = pool.load(load_for, identify)[0]
        finally:
            self.summary.load_s += time.monotonic() - started
        self.summary.fingerprint = self.identity.fingerprint
        previous = model_identity.previous
        changes = differences(previous.numerics, self.identity.numerics) if previous else []
        if changes:
            console.say(f"new rows may differ from stored ones in rounding, because of: {', '.join(changes)}")

    def _say_loading(self, assignments: list[DeviceAssignment]) -> None:
        engine = spec_of(self.job.engine)
        with_engine = "" if engine.runs_own_networks else f" with {engine.title}"
        num_gpus = len(assignments) * (self.job.gpus_per_worker or 1)
        where = f"{num_gpus} GPU(s)" if assignments[0].gpu else f"the CPU ({len(assignments)} worker(s))"
        console.say(f"loading {self.job.model}{with_engine} on {where}")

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

    def _compute(self, to_compute: np.ndarray, repeats: Repeats, pool: WorkerPool, num_workers: int) -> None:
        strategies = self._strategies_for(to_compute, pool, num_workers)
        dispatcher = Dispatcher(self.index, self.recorder, repeats, self.identity, strategies)
        if not self.job.sample:  # --sample times its rows, so it computes them all.
            to_compute = dispatcher.store_sampled(to_compute)
        self.summary.count_trials(strategies.remaining_answers())
        started = time.monotonic()
        dispatcher.compute(to_compute, pool, num_workers, self.summary)
        self.summary.answer_s = time.monotonic() - started

    def _strategies_for(self, to_compute: np.ndarray, pool: WorkerPool, num_workers: int) -> Strategies:
        """Return the strategies that these requests need, after choosing those that the output does not hold yet."""
        strategies = Strategies(self.folder, self.model_identity.facts)
        missing_keys = strategies.load(self.index, to_compute)
        if missing_keys:
            console.say(f"choosing how to ask {len(missing_keys):,} question(s), on a sample of the rows")
            is_whole = len(self.index.entries) == self.index.num_requests
            meanwhile = self.recorder.flush_and_check_signals
            strategies.choose(
                missing_keys,
                whole_index=self.index if is_whole else self.state.indexer.index(WHOLE),
                ask=lambda queries: answer_trials(queries, pool, num_workers, meanwhile),
            )
            self.state.indexer.keep()
        if strategies.are_outgrown(self.index):
            console.say(
                "this output chose how to ask on a much smaller table; for better and cheaper labels, give a new "
                "--output"
            )
        engine = spec_of(self.job.engine)
        if strategies.need_hidden_states and not engine.runs_own_networks:
            raise Refusal(
                f"the strategy in {self.folder.path} reads hidden states, which {engine.title} does not show; leave "
                "out --engine, or give another --output"
            )
        return strategies

    def _answer_repeats(self, repeats: Repeats, to_answer: np.ndarray) -> None:
        """Give each repeated request the answer or the error that its first occurrence got in this run."""
        if not repeats.is_later.any():
            return
        writer = self.recorder.writer
        writer.flush()
        self.recorder.copy(self._find_copies(repeats.is_later, writer.written), to_answer)
        # Error rows are not copied, so build new ones for the repeats that are still unanswered.
        for places, requests in self.index.request_batches(repeats.is_later & to_answer):
            errors = enumerate(map(repeats.error_of, requests.request_hashes))
            error_by_row = {row: error for row, error in errors if error}
            if error_by_row:
                assert self.identity is not None
                rows = list(error_by_row)
                outcomes = OutcomeBatch.of_outcomes(list(error_by_row.values()))
                self.recorder.store(places[rows].tolist(), requests.take(rows), outcomes, self.identity)
                to_answer[places[rows]] = False
            self.recorder.flush_and_check_signals()
