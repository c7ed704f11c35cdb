"""Compares a manifest with what is stored, and decides what each request needs."""

from dataclasses import dataclass

import numpy as np

from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts, Identity, differences
from batchrun.io.stored import StoredIndex
from batchrun.manifests.hashes import RELEASES_WITH_SPELT_DEFAULTS, known_hashes
from batchrun.manifests.index import ManifestIndex
from batchrun.requests import request_digest

PIN = "meaning"


@dataclass(frozen=True)
class Plan:
    """Each array has one item per request."""

    stored: np.ndarray  # The current entry of its key; zeros if there is none.
    needs_answer: np.ndarray
    needs_metadata: np.ndarray

    @property
    def needs_work(self) -> np.ndarray:
        return self.needs_answer | self.needs_metadata

    @property
    def has_error(self) -> np.ndarray:
        return self.stored["is_error"] & ~self.needs_answer


def make_plan(
    folder: OutputFolder, index: ManifestIndex, stored: StoredIndex, accepted: np.ndarray, retry_errors: bool = False
) -> Plan:
    """`accepted` says, for each of the stored fingerprints, whether rows that bear it may stand."""
    entries = index.entries
    stands, rows = stored.find(entries["key"])
    stands[stands] = accepted[rows["identity"][stands]]
    differing = np.flatnonzero(stands & (rows["request"] != entries["request"]))
    stands[differing] = False
    if len(differing):
        releases = {name: each.numerics.get("batchrun") for name, each in folder.identities().items()}
        is_early = np.array([releases.get(name) in RELEASES_WITH_SPELT_DEFAULTS for name in stored.fingerprints])
        for at, request in index.requests(differing[is_early[rows["identity"][differing]]]):
            stands[at] = rows["request"][at : at + 1].tobytes() in map(request_digest, known_hashes(request))
    if retry_errors:
        stands &= ~rows["is_error"]
    return Plan(rows, ~stands, stands & (rows["metadata"] != entries["metadata"]))


def plan_as_last_run(folder: OutputFolder, index: ManifestIndex, stored: StoredIndex, on_mismatch: str) -> Plan:
    """Without a model, rows are stale if their meaning is not that of the latest run."""
    accepted = accepted_fingerprints(stored, folder.identities(), folder.pinned(PIN) or {}, on_mismatch)
    return make_plan(folder, index, stored, accepted)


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
