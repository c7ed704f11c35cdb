"""Opens an output (a job's results folder) for reading. Every command that reads results starts from `Results`.

It gives access to the stored rows, the records of the runs that produced them, and two "corrections" to the rows'
probabilities. The batch prior divides each option's probability by its mean over a question's rows. The calibration has
a fit for each question: a temperature, and a confidence threshold below which a row needs review.

Each fit stores a sample of the rows that it was fitted on, called its witnesses, to detect that the answers have since
been replaced.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.errors import Refusal
from batchrun.io import export
from batchrun.io.folder import OutputFolder
from batchrun.io.keys import keys_for
from batchrun.io.schema import Row
from batchrun.io.stored import load_index
from batchrun.io.tables import in_batches
from batchrun.jobs import console, records
from batchrun.jobs.garbage import release_freed_memory
from batchrun.jobs.job import Job
from batchrun.jobs.targets import check_target, followed
from batchrun.quality.calibration import Calibration, Corrections, Fit
from batchrun.quality.priors import Priors
from batchrun.results.extracted import Extraction
from batchrun.results.students import StudentRows
from batchrun.results.witnesses import witnesses_hold

RowKey = tuple[str, str | None]  # A row's id and its question id.


class Origin(NamedTuple):
    """Identifies the request that a stored row answers, and the model that answered it."""

    hash_prefix: str  # The start of the request's hash, which is all that the index keeps.
    fingerprint: str  # A hash of the model, software and hardware that produced the row.


class Results:
    """An output that is open for reading."""

    def __init__(
        self, folder: OutputFolder, warns: bool = True, task: Path | None = None, extract: str | None = None
    ) -> None:
        """Load the output's index, and warn if the job is not complete.

        `task` replaces the latest run's task file, and `extract` its rules for the answers in generated texts.
        """
        folder.require()
        self.folder = folder
        self.stored = load_index(folder)  # It has a small entry for each row, not the rows themselves.
        self.is_complete = folder.success.read() is not None  # A job writes this marker when it finishes.
        self._task = task
        self._extract = extract
        self._calibration_file = folder.state / "calibration.json"
        if warns and not self.is_complete:
            console.warn("the job is not complete, so rows may be missing or stale; `batchrun status` shows how many")

    def rows(self, columns: list[str]) -> Iterator[Row]:
        """Return these columns of the latest version of every row, in storage order."""
        return export.as_rows(export.in_stored_order(self.folder, self.stored, columns))

    @cached_property
    def runs(self) -> list[records.RunRecord]:
        """The records of the output's runs, oldest first."""
        return list(records.load(self.folder, records.RunRecord))

    def model_names(self) -> dict[str, str]:
        """Return the model's name for each fingerprint. For a local model, that is the name of its folder."""
        names = {}
        for run in self.runs:
            model_path = Path(run.job.model)
            name = model_path.name if model_path.is_absolute() else run.job.model
            for fingerprint in run.fingerprints:
                names[fingerprint] = name
        for identity in self.folder.identities_of(names):
            if identity.student:
                names[identity.fingerprint] = f"a student of {names[identity.fingerprint]}"
        return names

    def origins(self, keys: list[RowKey]) -> list[Origin]:
        """Return the origin of each of these stored rows."""
        _, entries = self.stored.find(keys_for(keys))
        origins = []
        for index in range(len(keys)):
            # Take a slice of one item, because a NumPy bytes scalar would drop trailing zero bytes.
            digest = entries["request"][index : index + 1].tobytes()
            fingerprint = self.stored.fingerprints[entries["identity"][index]]
            origins.append(Origin(digest.hex(), fingerprint))
        return origins

    @contextlib.contextmanager
    def index_on_disk(self) -> Iterator[None]:
        """Move the index to a temporary file inside a `with` block, to make room for work that does not use it.

        Reading the output again afterwards would not do, since a run may have changed it meanwhile.
        """
        with tempfile.TemporaryFile() as file:
            np.save(file, self.stored.current)
            self.stored = replace(self.stored, current=self.stored.current[:0].copy())
            release_freed_memory()
            try:
                yield
            finally:
                file.seek(0)
                self.stored = replace(self.stored, current=np.load(file))

    def check_target(self, target: Path, job: Job | None) -> None:
        """Refuse to write a file inside the output, or over an input of `job` or of any of the output's runs."""
        if followed(target).is_relative_to(self.folder.path.resolve()):  # `followed` resolves symbolic links.
            raise Refusal(
                f"{target} is inside the results, where readers would take it for a part; name another folder"
            )
        jobs = [run.job for run in self.runs]
        if job is not None:
            jobs.append(job)
        check_target(target, jobs)

    @cached_property
    def priors(self) -> Priors:
        """The batch priors of the questions that have `prior: batch` in the task file.

        They are computed over all stored rows, so they do not depend on sharding or on the order of the rows.
        """
        task = records.last_task(self.folder, self._task)
        questions = task.questions if task else {}
        # A task's unnamed question has the name "" here, but the question id None in stored rows.
        question_ids = {name or None for name, question in questions.items() if question.prior == "batch"}
        priors = Priors(in_batches(self._probabilities_of(question_ids)))
        if priors.num_left:
            console.warn(f"{priors.num_left:,} rows have no batch prior: too few others have as many options")
        return priors

    @cached_property
    def extraction(self) -> Extraction:
        """The rules by which short answers are taken out of generated texts."""
        return Extraction.of_task(records.last_task(self.folder, self._task), for_all=self._extract)

    def _probabilities_of(self, question_ids: set[str | None]) -> Iterator[pa.Table]:
        """Yield the stored probabilities of these questions."""
        if not question_ids:
            return
        wanted_ids = pa.array(list(question_ids), pa.string())
        for table in export.in_stored_order(self.folder, self.stored, ["question_id", "type", "probabilities"]):
            yield table.filter(pc.is_in(table["question_id"], wanted_ids))

    def corrections(self, are_wanted: bool = True) -> Corrections:
        """Return the batch priors and the stored calibration. With `are_wanted=False`, return a no-op instead."""
        if not are_wanted:
            return Corrections()
        return Corrections(self.priors, self._load_fits())

    def save_calibration(self, calibration: Calibration) -> None:
        """Store a calibration, together with what is needed to detect later that it is out of date.

        Each fit is updated in place with the questions that have a batch prior, and with the origin of each witness.
        """
        for fit in calibration.fits:
            fit.with_prior = self._questions_with_prior(fit)
            fit.cohorts = self.students.cohorts_of(fit.question_ids)
            # A witness is (id, question id, hash prefix, fingerprint). The last two are filled in here.
            keys = [(request_id, question_id) for request_id, question_id, _, _ in fit.witnesses]
            fit.witnesses = [(*key, *origin) for key, origin in zip(keys, self.origins(keys), strict=True)]
        self.folder.write_json(self._calibration_file, msgspec.to_builtins(calibration))

    def _load_fits(self) -> dict[str | None, Fit]:
        """Return the stored fits by question id. Raise if the answers have changed since they were fitted."""
        content = self.folder.read_json(self._calibration_file)
        if content is None:
            return {}
        try:
            calibration = msgspec.convert(content, Calibration)
        except msgspec.ValidationError as error:
            raise Refusal(f"{self._calibration_file} is damaged ({error}); run `batchrun calibrate` again") from error
        if not all(self._still_holds(fit) for fit in calibration.fits):
            raise Refusal(
                "the calibration was fitted on answers that have since been replaced; run `batchrun calibrate` again, "
                "or give --uncalibrated"
            )
        return calibration.by_question()

    def _still_holds(self, fit: Fit) -> bool:
        """Return whether the answers, the students and the batch priors are those that the fit was made with."""
        has_same_students = fit.cohorts == self.students.cohorts_of(fit.question_ids)
        has_same_priors = fit.with_prior == self._questions_with_prior(fit)
        return has_same_students and has_same_priors and witnesses_hold(fit, self.folder, self.stored)

    @property
    def students(self) -> StudentRows:
        return StudentRows(self.folder, self.stored)

    def _questions_with_prior(self, fit: Fit) -> list[str | None]:
        return [question_id for question_id in fit.question_ids if question_id in self.priors.question_ids]
