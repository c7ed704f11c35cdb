"""Starts the workers that hold a job's model, once a request needs them."""

import time
from dataclasses import replace
from typing import Self

import numpy as np

from batchrun.io.identity import Facts, Identity, differences
from batchrun.io.writer import PartWriter
from batchrun.jobs import console
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.summary import Summary
from batchrun.jobs.workers.devices import DeviceAssignment, choose_devices
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import Load
from batchrun.manifests.index import ManifestIndex
from batchrun.runtime.engines import spec_of


class ModelWorkers:
    """A run's pool of workers, which is empty until `load_for` finds a use for it. Use it in a `with` block."""

    def __init__(self, state: JobState, summary: Summary) -> None:
        self._job = state.job
        self._model_identity = state.model_identity
        self._summary = summary
        self._asks_in_rounds = bool(state.promises)
        self.pool = WorkerPool([], self._job.stall_timeout)
        # Until a model is loaded, use the newest stored row's identity. Invalid requests need one for their error rows.
        self.identity = state.model_identity.previous

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.__exit__()

    def load_for(self, index: ManifestIndex, to_compute: np.ndarray) -> None:
        """Load the model if these requests need it.

        Invalid requests become error rows without a model. They need one only if their fingerprint is not yet known.
        """
        if self.pool.num_workers or not to_compute.any():
            return
        knows_identity = self.identity is not None and not differences(self.identity.model, self._model_identity.facts)
        are_all_invalid = index.entries["is_bad"][to_compute].all()
        if not (knows_identity and are_all_invalid):
            self._load(choose_devices(self._job, console.warn))

    def _load(self, assignments: list[DeviceAssignment]) -> None:
        """Start the workers and have them load the model, which determines the identity of the new rows."""
        started = time.monotonic()
        model_identity = self._model_identity
        self._say_loading(assignments)

        def load_for(assignment: DeviceAssignment) -> Load:
            load_config = replace(model_identity.load_config, keeps_openings=self._asks_in_rounds)
            return Load(load_config, assignment.memory_sharers)

        def identify(numerics: Facts) -> Identity:
            model_identity.check_files_unchanged()
            return Identity(dict(model_identity.facts), numerics)

        self.pool = WorkerPool(assignments, self._job.stall_timeout)
        try:
            native_precision = self.pool.start(meanwhile=PartWriter.warm_up)
            model_identity.settle_precision(native_precision)
            self.identity = self.pool.load(load_for, identify)[0]
        finally:
            self._summary.load_s += time.monotonic() - started
        self._summary.fingerprint = self.identity.fingerprint
        previous = model_identity.previous
        changes = differences(previous.numerics, self.identity.numerics) if previous else []
        if changes:
            console.say(f"new rows may differ from stored ones in rounding, because of: {', '.join(changes)}")

    def _say_loading(self, assignments: list[DeviceAssignment]) -> None:
        engine = spec_of(self._job.engine)
        with_engine = "" if engine.runs_own_networks else f" with {engine.title}"
        num_gpus = len(assignments) * (self._job.gpus_per_worker or 1)
        where = f"{num_gpus} GPU(s)" if assignments[0].gpu else f"the CPU ({len(assignments)} worker(s))"
        console.say(f"loading {self._job.model}{with_engine} on {where}")
