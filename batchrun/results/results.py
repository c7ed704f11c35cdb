"""An output's current rows, with what belongs to them: the job that made them, and their corrections."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.errors import Refusal
from batchrun.core.requests import REQUEST_TYPE, request_digest
from batchrun.io import export
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import differences
from batchrun.io.keys import keys_for, look_up, strings_of
from batchrun.io.schema import Row
from batchrun.io.stored import load_index
from batchrun.io.tables import in_batches
from batchrun.jobs import console, records
from batchrun.jobs.job import Job
from batchrun.jobs.targets import check_target, followed
from batchrun.quality.calibration import Calibration, Corrections, Fit
from batchrun.quality.priors import Priors

_CORRECTED_TEXTS = 2


class Results:
    def __init__(self, folder: OutputFolder, warns: bool = True, task: Path | None = None) -> None:
        """`task` stands for the latest run's."""
        folder.require()
        self._task = task
        self.folder, self.stored = folder, load_index(folder)
        self.is_complete = folder.success.read() is not None
        self._calibration_file = folder.state / "calibration.json"
        if warns and not self.is_complete:
            console.warn("the job is not complete, so rows may be missing or stale; `batchrun status` shows how many")

    def rows(self, columns: list[str]) -> Iterator[Row]:
        return export.as_rows(export.in_stored_order(self.folder, self.stored, columns))

    @cached_property
    def runs(self) -> list[records.RunRecord]:
        return list(records.load(self.folder, records.RunRecord))

    def model_names(self) -> dict[str, str]:
        """By fingerprint."""
        names = (
            (run, Path(run.job.model).name if Path(run.job.model).is_absolute() else run.job.model) for run in self.runs
        )
        return {fingerprint: name for run, name in names for fingerprint in run.fingerprints}

    @cached_property
    def priors(self) -> Priors:
        """Over all stored rows of the questions that ask for one, so that shards and order change nothing."""
        task = records.last_task(self.folder, self._task)
        questions = task.questions if task else {}
        wanted = {name or None for name, question in questions.items() if question.prior == "batch"}
        tables = (
            export.in_stored_order(self.folder, self.stored, ["question_id", "type", "probabilities"]) if wanted else ()
        )
        names = pa.array(list(wanted), pa.string())
        priors = Priors(in_batches(each.filter(pc.is_in(each["question_id"], names)) for each in tables))
        if priors.num_left:
            console.warn(f"{priors.num_left:,} rows have no batch prior: too few others have as many options")
        return priors

    def corrections(self, are_wanted: bool = True) -> Corrections:
        return Corrections(self.priors, self._fits()) if are_wanted else Corrections()

    def _with_prior(self, fit: Fit) -> list[str | None]:
        return [name for name in fit.question_ids if name in self.priors.question_ids]

    def origins(self, keys: list[tuple[str, str | None]]) -> list[tuple[str, str]]:
        """Of those stored rows: the start of the request's hash, and the fingerprint."""
        _, entries = self.stored.find(keys_for(keys))
        digests = (entries["request"][at : at + 1].tobytes().hex() for at in range(len(keys)))
        return list(zip(digests, (self.stored.fingerprints[each] for each in entries["identity"]), strict=True))

    def save_calibration(self, calibration: Calibration) -> None:
        for fit in calibration.fits:
            fit.with_prior, keys = self._with_prior(fit), [each[:2] for each in fit.witnesses]
            fit.witnesses = [(*key, *origin) for key, origin in zip(keys, self.origins(keys), strict=True)]
        self.folder.write_json(self._calibration_file, msgspec.to_builtins(calibration))

    def _fits(self) -> dict[str | None, Fit]:
        """By question id. Refuses a calibration that was fitted on other answers than those now stored."""
        if (stored := self.folder.read_json(self._calibration_file)) is None:
            return {}
        try:
            calibration = msgspec.convert(stored, Calibration)
        except msgspec.ValidationError as error:
            raise Refusal(f"{self._calibration_file} is damaged ({error}); run `batchrun calibrate` again") from error
        if not all(map(self._still_holds, calibration.fits)):
            raise Refusal(
                "the calibration was fitted on answers that have since been replaced; run `batchrun calibrate` again, "
                "or give --uncalibrated"
            )
        return calibration.by_question()

    def _still_holds(self, fit: Fit) -> bool:
        """A corrected text or two do not outdate it. Another question, scoring, prior or model does."""
        stands = self._standing_witnesses(fit)
        by_question = defaultdict(list)
        for witness, is_standing in zip(fit.witnesses, stands.tolist(), strict=True):
            by_question[witness[1]].append(is_standing)
        for own in by_question.values():
            num_lost = own.count(False)
            if num_lost == len(own) or num_lost > max(_CORRECTED_TEXTS, len(own) / 4):
                return False
        return bool(stands.mean() > 0.75) and fit.with_prior == self._with_prior(fit)

    def _standing_witnesses(self, fit: Fit) -> np.ndarray:
        """Return, for each witness, whether its question still has that request's answer from the same model."""
        meanings = {name: identity.meaning for name, identity in self.folder.identities().items()}
        digests = np.array([request_digest(witness[2]) for witness in fit.witnesses], REQUEST_TYPE)

        def is_same_model(at: int, identity: int) -> bool:
            then = meanings.get(fit.witnesses[at][3], {})
            now = meanings.get(self.stored.fingerprints[identity], {})
            return not differences(then, now)

        stands = np.zeros(len(digests), bool)
        found, entries = self.stored.find(keys_for(witness[:2] for witness in fit.witnesses))
        for at in np.flatnonzero(found & (entries["request"] == digests)).tolist():
            stands[at] = is_same_model(at, entries["identity"][at])
        if stands.all():
            return stands

        # After a table without ids was sorted, the same requests stand under other ids.
        sought = defaultdict(list)
        for at in np.flatnonzero(~stands).tolist():
            sought[fit.witnesses[at][1], digests[at]].append(at)
        current = self.stored.current
        entries = current[look_up(np.unique(digests[~stands]), current["request"]) >= 0]
        for places, table in self.stored.fetch(self.folder, entries, ["question_id"]):
            for entry, question_id in zip(entries[places], strings_of(table["question_id"]), strict=True):
                for at in sought.get((question_id, entry["request"]), ()):
                    stands[at] |= is_same_model(at, entry["identity"])
        return stands

    def check_target(self, target: Path, job: Job | None) -> None:
        if followed(target).is_relative_to(self.folder.path.resolve()):
            raise Refusal(
                f"{target} is inside the results, where readers would take it for a part; name another folder"
            )
        check_target(target, [run.job for run in self.runs] + ([job] if job else []))
