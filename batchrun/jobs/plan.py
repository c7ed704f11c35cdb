"""Compares a manifest with what is stored, and decides what each request needs."""

from dataclasses import dataclass

import numpy as np

from batchrun.core.requests import request_digest
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts, Identity, differences
from batchrun.io.keys import AT_ONCE
from batchrun.io.stored import StoredIndex
from batchrun.manifests.hashes import RELEASES_WITH_SPELT_DEFAULTS, known_hashes
from batchrun.manifests.index import ManifestIndex

PIN = "meaning"


@dataclass(frozen=True)
class Plan:
    """Each array has one item per request."""

    places: np.ndarray  # Of its key among the current entries, or -1.
    needs_answer: np.ndarray
    needs_metadata: np.ndarray
    has_error: np.ndarray  # In a row that stands.

    @property
    def needs_work(self) -> np.ndarray:
        return self.needs_answer | self.needs_metadata


def make_plan(
    folder: OutputFolder, index: ManifestIndex, stored: StoredIndex, accepted: np.ndarray, retry_errors: bool = False
) -> Plan:
    """`accepted` says, for each of the stored fingerprints, whether rows that bear it may stand."""
    places = stored.places(index.entries["key"])
    stands, differs, is_edited, is_error = np.zeros((4, len(places)), bool)
    for start in range(0, len(places), AT_ONCE):
        found = start + np.flatnonzero(places[start : start + AT_ONCE] >= 0)
        rows, own = stored.current[places[found]], index.entries[found]
        stands[found], differs[found] = accepted[rows["identity"]], rows["request"] != own["request"]
        is_edited[found], is_error[found] = rows["metadata"] != own["metadata"], rows["is_error"]
    differs &= stands
    stands &= ~differs
    if differs.any():
        releases = {name: each.numerics.get("batchrun") for name, each in folder.identities().items()}
        is_early = np.array([releases.get(name) in RELEASES_WITH_SPELT_DEFAULTS for name in stored.fingerprints])
        for at, request in index.requests(differs & is_early[stored.current["identity"]][places]):
            digest = stored.current["request"][places[at : at + 1]].tobytes()
            stands[at] = digest in map(request_digest, known_hashes(request))
    if retry_errors:
        stands &= ~is_error
    return Plan(places, ~stands, stands & is_edited, stands & is_error)


def plan_as_last_run(folder: OutputFolder, index: ManifestIndex, stored: StoredIndex, on_mismatch: str) -> Plan:
    return make_plan(folder, index, stored, accepted_by_last_run(folder, stored, on_mismatch))


def accepted_by_last_run(folder: OutputFolder, stored: StoredIndex, on_mismatch: str) -> np.ndarray:
    """Without a model, rows are stale if their meaning is not that of the latest run."""
    identities = folder.identities()
    meaning = folder.pinned(PIN) or (identities[stored.newest].meaning if stored.newest in identities else {})
    return accepted_fingerprints(stored, identities, meaning, on_mismatch)


def meaning_changes(stored: StoredIndex, identities: dict[str, Identity], meaning: Facts) -> list[list[str]]:
    """For each of the index's fingerprints, how its meaning differs from this one."""
    return [
        differences(identities[each].meaning, meaning) if each in identities else ["identity (its record is missing)"]
        for each in stored.fingerprints
    ]


def accepted_fingerprints(
    stored: StoredIndex, identities: dict[str, Identity], meaning: Facts, on_mismatch: str
) -> np.ndarray:
    return np.array(
        [not change or on_mismatch == "keep" for change in meaning_changes(stored, identities, meaning)], bool
    )
