"""Stores an output's students with their tests, and decides which of them still keep a job's promises.

A cohort is the rows of one question that were taught and tested together. The first is the whole table, and rows that
are appended later make another. A cohort "stands" while its test proves the current promise for the current table. A
student's row counts as done only while its cohort stands, so a stricter promise, or none, makes the row stale.

_batchrun/pins/students.json            the register, which lists the cohorts
_batchrun/students/ID.safetensors       a cohort's members and its student
"""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from batchrun.core.errors import Refusal, one_line
from batchrun.core.settings.table import PLAIN_STUDENT
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts, differences
from batchrun.jobs.job import Job
from batchrun.jobs.promises import promises_of
from batchrun.manifests.index import ManifestIndex
from batchrun.quality.students.classifier import Examples, Student
from batchrun.quality.students.promises import Bound, Promise

REGISTER_PIN = "students"
_FIRST_SHARE_OF_DELTA = 0.9  # The first cohort's part of the chance of failure. All later ones share the rest.
_ROUNDING = 1e-12


class StudentModel(msgspec.Struct, frozen=True):
    """The model that turns rows into the features which a student reads."""

    kind: Literal["encoder", "language model", "plain"]
    name: str  # A name on the hub, a path, or "plain".
    commit: str | None = None
    digest: str | None = None  # A digest of all its files.
    precision: str | None = None


class Cohort(msgspec.Struct, frozen=True, kw_only=True):
    """Rows of one question, with the result of their test."""

    id: str
    question_id: str
    choices: list[str]
    promises: tuple[Promise, ...]
    bounds: tuple[Bound, ...]  # Without any, the student did not pay, and the model answers every row.
    delta: float  # The chance that its bounds are wrong.
    test_rows: int
    gamma: float | None  # That of the student's kernel, or None if no student could be fitted.
    review_reason: str | None  # The model's own, which its student's rows inherit.


class Timing(msgspec.Struct, frozen=True):
    """The seconds that were measured while teaching."""

    model_row: float = 0.0
    student_row: float = 0.0
    overhead: float = 0.0  # Loading the student's model, and fitting.


class Register(msgspec.Struct, frozen=True):
    """All that an output knows about its students, apart from their arrays."""

    student: StudentModel
    model: Facts  # The identity of the model that taught them.
    cohorts: list[Cohort]
    timing: Timing


def stored_name(name: str) -> str:
    """Return a student model's name in the form that means the same in any working directory."""
    return os.path.abspath(name) if name != PLAIN_STUDENT and os.path.exists(name) else name


def read_register(folder: OutputFolder) -> Register | None:
    stored = folder.pinned(REGISTER_PIN)
    try:
        return None if stored is None else msgspec.convert(stored, Register)
    except msgspec.ValidationError as error:
        path = folder.state / "pins" / f"{REGISTER_PIN}.json"
        raise Refusal(f"{path} is damaged ({error}); delete it, and the next run tests its students again") from error


def write_register(folder: OutputFolder, register: Register) -> None:
    """Put these cohorts in force, and delete the files of all others."""
    folder.pin(REGISTER_PIN, msgspec.to_builtins(register), replace=True)
    kept = {_file_of(folder, cohort.id) for cohort in register.cohorts}
    for path in set((folder.state / "students").glob("*.safetensors")) - kept:
        path.unlink(missing_ok=True)


def member_hashes(entries: np.ndarray) -> np.ndarray:
    """Return a number for each of an index's entries, which changes with its id, its question or its request."""
    return entries["key"].astype("S8").view(np.uint64) ^ entries["request"].copy().view(np.uint64)


def save_arrays(folder: OutputFolder, cohort_id: str, members: np.ndarray, student: Student | None) -> None:
    tensors = {"members": members}
    if student:
        tensors |= student.examples._asdict() | {"weight": student.weight}
    contiguous = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    folder.write(_file_of(folder, cohort_id), [save(contiguous)])


def read_student(folder: OutputFolder, cohort: Cohort) -> Student:
    assert cohort.gamma is not None
    path = _file_of(folder, cohort.id)
    try:
        with safe_open(path, "np") as file:
            examples = Examples(*map(file.get_tensor, Examples._fields))
            return Student(examples, cohort.gamma, file.get_tensor("weight"))
    except (OSError, SafetensorError) as error:
        raise Refusal(f"cannot read the student {path} ({one_line(error)}); run the job again") from error


def _file_of(folder: OutputFolder, cohort_id: str) -> Path:
    return folder.state / "students" / f"{cohort_id}.safetensors"


@dataclass
class Standing:
    """The cohorts that stand."""

    register: Register | None = None
    cohorts: list[Cohort] = field(default_factory=list)
    # These two are keyed by the cohort's id.
    members: dict[str, np.ndarray] = field(default_factory=dict)
    num_removed: dict[str, int] = field(default_factory=dict)  # How many of its members have left the table.

    def of_question(self, question_id: str) -> list[Cohort]:
        return [cohort for cohort in self.cohorts if cohort.question_id == question_id]

    def holds(self, entries: np.ndarray, cohorts: list[Cohort]) -> np.ndarray:
        """Return which of an index's entries are members of any of these cohorts."""
        if not cohorts:
            return np.zeros(len(entries), bool)
        return np.isin(member_hashes(entries), np.concatenate([self.members[cohort.id] for cohort in cohorts]))

    def vouches_for(self, folder: OutputFolder, fingerprints: list[str]) -> np.ndarray:
        """Return, for each fingerprint, whether its rows are the model's own or those of a cohort that stands."""
        students = {identity.fingerprint: identity.student for identity in folder.identities_of(fingerprints)}
        of_fingerprints = map(students.get, fingerprints)
        return np.array([not student or student["cohort"] in self.members for student in of_fingerprints], bool)

    def next_delta(self, question_id: str, confidence: float) -> float:
        """Return the chance of failure that a new cohort may have, so that any number of them stay within the whole."""
        spent = [cohort.delta for cohort in self.of_question(question_id) if cohort.delta]
        left = 1 - confidence - sum(spent)
        return left / (len(spent) + 1) if spent else _FIRST_SHARE_OF_DELTA * left


def standing_of(
    folder: OutputFolder, register: Register | None, job: Job, whole_index: ManifestIndex, model: Facts
) -> Standing:
    """Return the register's cohorts that keep the job's promises about this table and this model."""
    promises = promises_of(job, whole_index.questions)
    if register is None or not promises or (differences(register.model, model) and job.on_mismatch != "keep"):
        return Standing()
    standing = Standing(register)
    in_table = member_hashes(whole_index.entries)
    for cohort in register.cohorts:
        with contextlib.suppress(OSError, SafetensorError):  # Without its file, a cohort is simply taught again.
            with safe_open(_file_of(folder, cohort.id), "np") as file:
                members = file.get_tensor("members")
            num_removed = int(np.isin(members, in_table, invert=True).sum())
            spent = sum(earlier.delta for earlier in standing.of_question(cohort.question_id))
            is_sure_enough = spent + cohort.delta < 1 - job.confidence - _ROUNDING
            is_in_table = num_removed < len(members)
            if is_in_table and is_sure_enough and _keeps(cohort, promises.get(cohort.question_id, ()), num_removed):
                standing.cohorts.append(cohort)
                standing.members[cohort.id] = members
                standing.num_removed[cohort.id] = num_removed
    return standing


def _keeps(cohort: Cohort, promises: tuple[Promise, ...], num_removed: int) -> bool:
    if not cohort.bounds:  # It keeps any promise, but under another one a student might pay.
        return promises == cohort.promises
    are_kept = [any(bound.keeps(promise, num_removed) for bound in cohort.bounds) for promise in promises]
    return bool(are_kept) and all(are_kept)
