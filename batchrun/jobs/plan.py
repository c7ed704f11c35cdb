"""Compares a manifest with the stored rows to decide which requests still need work. This is how a job resumes.

Each stored row carries the hash of its request and a fingerprint. The fingerprint is the hash of an `Identity`: the
record of what produced the row. Its `model` part, the model identity, covers the weights, tokenizer, precision and
everything else that decides the answer. A "bad" request is one that is invalid, and so gets an error row.
"""

from dataclasses import dataclass

import numpy as np

from batchrun.core.requests import request_digest
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts, Identity, differences
from batchrun.io.keys import AT_ONCE
from batchrun.io.stored import StoredIndex
from batchrun.jobs.cohorts import read_register, standing_of
from batchrun.jobs.job import Job
from batchrun.manifests.hashes import RELEASES_WITH_SPELT_DEFAULTS, known_hashes
from batchrun.manifests.index import ManifestIndex

# The name of the small JSON file (a "pin") in which an output folder keeps the model identity of its latest run.
MODEL_IDENTITY_PIN = "meaning"


@dataclass(frozen=True)
class Plan:
    """What is left to do. Each array has one item for each request of the manifest's index."""

    places: np.ndarray  # The position of the request's row in `StoredIndex.current`, or -1 if it has none.
    needs_answer: np.ndarray  # The request has no stored row, or its row is out of date.
    needs_metadata: np.ndarray  # The stored answer is valid, but the request's metadata has been edited.
    has_error: np.ndarray  # The request counts as done, and its row is an error row.

    @property
    def needs_work(self) -> np.ndarray:
        return self.needs_answer | self.needs_metadata


def make_plan(
    folder: OutputFolder,
    index: ManifestIndex,
    stored: StoredIndex,
    accepted: np.ndarray,
    *,
    retry_errors: bool = False,
    renew_messages: bool = False,
) -> Plan:
    """Return what each request needs. It is done if its stored row has the same hash and an accepted fingerprint.

    `accepted` says, for each of `stored.fingerprints`, whether rows with that fingerprint count as done.

    The hash of a bad request is the hash of its error message. By default any error row counts as done for such a
    request, so that an output stays complete when a later release rewords a message. With `renew_messages`, the hash
    must match too. Runs set it, since rewriting an error row is cheap and needs no model.
    """
    places = stored.places(index.entries["key"])
    num_requests = len(places)
    is_done = np.zeros(num_requests, bool)
    has_other_hash = np.zeros(num_requests, bool)  # The row's fingerprint is accepted, but its hash differs.
    has_other_metadata = np.zeros(num_requests, bool)
    is_error = np.zeros(num_requests, bool)
    for start in range(0, num_requests, AT_ONCE):  # In slices, to bound the memory that the copies take.
        # The positions of the requests in this slice that have a stored row.
        positions = start + np.flatnonzero(places[start : start + AT_ONCE] >= 0)
        rows = stored.current[places[positions]]
        requests = index.entries[positions]
        is_accepted = accepted[rows["identity"]]
        row_matches = rows["request"] == requests["request"]
        if not renew_messages:
            row_matches |= rows["is_error"] & requests["is_bad"]
        is_done[positions] = is_accepted & row_matches
        has_other_hash[positions] = is_accepted & ~row_matches
        has_other_metadata[positions] = rows["metadata"] != requests["metadata"]
        is_error[positions] = rows["is_error"]

    if has_other_hash.any():
        # Early releases hashed a request differently, so a row of theirs may be valid despite its hash.
        is_early_row = _is_from_early_release(folder, stored)[places]
        for position, request in index.requests(has_other_hash & is_early_row):
            # Index with an array of one item, because a NumPy bytes scalar would drop trailing zero bytes.
            stored_digest = stored.current["request"][places[position : position + 1]].tobytes()
            is_done[position] = stored_digest in map(request_digest, known_hashes(request))
    if retry_errors:
        is_done &= ~is_error
    return Plan(
        places=places,
        needs_answer=~is_done,
        needs_metadata=is_done & has_other_metadata,
        has_error=is_done & is_error,
    )


def _is_from_early_release(folder: OutputFolder, stored: StoredIndex) -> np.ndarray:
    """Return, for each current row, whether a release wrote it that also hashed settings given at their defaults."""
    releases = {fingerprint: identity.numerics.get("batchrun") for fingerprint, identity in folder.identities().items()}
    is_early = [releases.get(fingerprint) in RELEASES_WITH_SPELT_DEFAULTS for fingerprint in stored.fingerprints]
    return np.array(is_early)[stored.current["identity"]]


def plan_as_last_run(folder: OutputFolder, index: ManifestIndex, stored: StoredIndex, job: Job) -> Plan:
    """Return the plan for the model identity of the latest run, for commands that do not have the model's files."""
    return plan_for_model(folder, index, stored, job, model_of_last_run(folder, stored))


def plan_for_model(folder: OutputFolder, index: ManifestIndex, stored: StoredIndex, job: Job, model: Facts) -> Plan:
    """Return the plan of a whole job that is only being read."""
    accepted = accepted_fingerprints(stored, folder.identities(), model, job.on_mismatch)
    register = read_register(folder)
    if register:  # If the state folder is lost, nothing speaks against the students' rows.
        accepted &= standing_of(folder, register, job, index, model).vouches_for(folder, stored.fingerprints)
    return make_plan(folder, index, stored, accepted)


def model_of_last_run(folder: OutputFolder, stored: StoredIndex) -> Facts:
    """Return the model identity of the latest run."""
    newest = folder.identities().get(stored.newest or "")
    return folder.pinned(MODEL_IDENTITY_PIN) or (newest.model if newest else {})


def accepted_by_last_run(folder: OutputFolder, stored: StoredIndex, on_mismatch: str) -> np.ndarray:
    """Return, for each of `stored.fingerprints`, whether its rows count as done for the latest run's model."""
    return accepted_fingerprints(stored, folder.identities(), model_of_last_run(folder, stored), on_mismatch)


def identity_changes(stored: StoredIndex, identities: dict[str, Identity], model_identity: Facts) -> list[list[str]]:
    """Return, for each of `stored.fingerprints`, the ways in which its model identity differs from `model_identity`."""
    changes = []
    for fingerprint in stored.fingerprints:
        if fingerprint in identities:
            changes.append(differences(identities[fingerprint].model, model_identity))
        else:
            changes.append(["identity (its record is missing)"])
    return changes


def accepted_fingerprints(
    stored: StoredIndex, identities: dict[str, Identity], model_identity: Facts, on_mismatch: str
) -> np.ndarray:
    """Return, for each of `stored.fingerprints`, whether its rows count as done for a run with this model identity."""
    if on_mismatch == "keep":
        return np.ones(len(stored.fingerprints), bool)
    return np.array([not changes for changes in identity_changes(stored, identities, model_identity)], bool)
