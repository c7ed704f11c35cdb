"""Tells whether a stored calibration still describes an output's answers.

A calibration has a fit for each question, with its temperature and its review threshold. Each fit keeps a sample of the
rows that it was fitted on, its witnesses. A witness stands while its question still has an answer to the same request
from the same model. A corrected text or two do not outdate a fit, but another question, scoring or model does.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from batchrun.core.requests import REQUEST_TYPE, request_digest
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import differences
from batchrun.io.keys import keys_for, look_up, strings_of
from batchrun.io.stored import StoredIndex
from batchrun.quality.calibration import Fit

_MAX_LOST_SHARE = 0.25
_CORRECTED_TEXTS = 2  # A question may lose so many witnesses even if that is a larger share, but never all of them.


class _Witness(NamedTuple):
    """Names the parts of an entry of `Fit.witnesses`."""

    id: str
    question_id: str | None
    hash_prefix: str
    fingerprint: str


def witnesses_hold(fit: Fit, folder: OutputFolder, stored: StoredIndex) -> bool:
    """Return whether enough of the fit's witnesses stand, in all and for each of its questions."""
    witnesses = [_Witness(*witness) for witness in fit.witnesses]
    is_standing = _find_standing(witnesses, folder, stored)
    flags_by_question = defaultdict(list)
    for witness, stands in zip(witnesses, is_standing.tolist(), strict=True):
        flags_by_question[witness.question_id].append(stands)
    for flags in flags_by_question.values():
        num_lost = flags.count(False)
        max_lost = max(_CORRECTED_TEXTS, len(flags) * _MAX_LOST_SHARE)
        if num_lost == len(flags) or num_lost > max_lost:
            return False
    return bool(is_standing.mean() > 1 - _MAX_LOST_SHARE)


def _find_standing(witnesses: list[_Witness], folder: OutputFolder, stored: StoredIndex) -> np.ndarray:
    """Return a mask of the witnesses that stand."""
    model_identities = {fingerprint: identity.model for fingerprint, identity in folder.identities().items()}

    def is_same_model(witness: _Witness, fingerprint_index: int) -> bool:
        when_fitted = model_identities.get(witness.fingerprint, {})
        current = model_identities.get(stored.fingerprints[fingerprint_index], {})
        return not differences(when_fitted, current)

    digests = np.array([request_digest(witness.hash_prefix) for witness in witnesses], REQUEST_TYPE)
    is_standing = np.zeros(len(witnesses), bool)
    is_stored, entries = stored.find(keys_for((witness.id, witness.question_id) for witness in witnesses))
    has_same_request = is_stored & (entries["request"] == digests)
    for index in np.flatnonzero(has_same_request).tolist():
        is_standing[index] = is_same_model(witnesses[index], entries["identity"][index])
    if is_standing.all():
        return is_standing

    # After a table without ids was sorted, the same requests stand under other ids.
    lost_by_request = defaultdict(list)
    for index in np.flatnonzero(~is_standing).tolist():
        lost_by_request[witnesses[index].question_id, digests[index]].append(index)
    lost_digests = np.unique(digests[~is_standing])
    answers_lost_request = look_up(lost_digests, stored.current["request"]) >= 0
    candidates = stored.current[answers_lost_request]
    for places, table in stored.fetch(folder, candidates, ["question_id"]):
        for entry, question_id in zip(candidates[places], strings_of(table["question_id"]), strict=True):
            for index in lost_by_request.get((question_id, entry["request"]), ()):
                is_standing[index] |= is_same_model(witnesses[index], entry["identity"])
    return is_standing
