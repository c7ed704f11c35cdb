"""Compares a manifest with what is stored, and decides what each request needs."""

from dataclasses import dataclass

import numpy as np

from batchrun.errors import Refusal
from batchrun.io.identity import Facts, Identity, differences
from batchrun.io.stored import StoredIndex
from batchrun.jobs.job import Job
from batchrun.runtime.models.checkpoint import Checkpoint
from batchrun.runtime.models.digests import checkpoint_digests
from batchrun.runtime.prompts.wording import Wording


@dataclass(frozen=True)
class Plan:
    """Each array has one item per request."""

    stored: np.ndarray  # The current entry of its key; zeros if there is none.
    needs_answer: np.ndarray
    needs_metadata: np.ndarray

    @property
    def is_complete(self) -> bool:
        return not (self.needs_answer.any() or self.needs_metadata.any())

    @property
    def has_error(self) -> np.ndarray:
        return self.stored["is_error"] & ~self.needs_answer


def make_plan(entries: np.ndarray, stored: StoredIndex, accepted: np.ndarray, retry_errors: bool = False) -> Plan:
    """`accepted` says, for each of the index's fingerprints, whether rows that bear it may stand."""
    found, rows = stored.find(entries["key"])
    stands = found & (rows["request"] == entries["request"])
    stands[stands] = accepted[rows["identity"][stands]]
    if retry_errors:
        stands &= ~rows["is_error"]
    return Plan(rows, ~stands, stands & (rows["metadata"] != entries["metadata"]))


def newest_identity(stored: StoredIndex, identities: dict[str, Identity]) -> Identity | None:
    if not len(stored.current):
        return None
    return identities.get(stored.fingerprints[stored.current["identity"][stored.current["created_at"].argmax()]])


def meaning_of(checkpoint: Checkpoint, precision: str | None) -> Facts:
    return {
        **checkpoint_digests(checkpoint),
        "prompt_format": Wording().digest,
        "adapter": None,
        "placement": None,
        "precision": precision,
    }


def accepted_fingerprints(
    job: Job, keys: np.ndarray, stored: StoredIndex, identities: dict[str, Identity], meaning: Facts
) -> np.ndarray:
    """Applies --on-mismatch. Rows that have left the manifest count only if no stored row has this meaning."""
    changes = [
        differences(identities[each].meaning, meaning) if each in identities else ["identity (its record is missing)"]
        for each in stored.fingerprints
    ]
    matches = np.array([not change for change in changes], bool)
    if job.on_mismatch == "keep":
        return np.ones_like(matches)
    if job.on_mismatch == "refuse" and not matches.all():
        found, rows = stored.find(keys)
        judged = rows[found] if matches[stored.current["identity"]].any() else stored.current
        if len(others := judged["identity"][~matches[judged["identity"]]]):
            raise Refusal(
                f"{job.output_path} holds {len(others):,} rows that differ from this run in: "
                f"{', '.join(changes[others[0]])}. Give another --output, or --on-mismatch keep or recompute"
            )
    return matches
