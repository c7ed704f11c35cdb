"""Checks whether a stored calibration still applies to the answers in an output folder.

A calibration has a fit (a temperature and a review threshold) for each question. Each fit keeps a sample of the rows
that it was fitted on, called its witnesses. A witness is valid if the folder still holds an answer to the same request
from the same model, and is lost otherwise. Correcting one or two input texts loses few witnesses, so the fit is kept.
Changing the question, the scoring method or the model loses all of them, so the fit is out of date.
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
_ALWAYS_TOLERATED_LOSSES = 2  # A question may lose this number of witnesses even if that exceeds the share above.


class _Witness(NamedTuple):
    """One tuple of `Fit.witnesses`, with named fields."""

    id: str
    question_id: str | None
    hash_prefix: str  # The first hexadecimal digits of the request's hash.
    fingerprint: str  # This identifies the model that answered.


def witnesses_hold(fit: Fit, folder: OutputFolder, stored: StoredIndex) -> bool:
    """Return whether enough of the fit's witnesses are still valid, both overall and for each of its questions."""
    witnesses = [_Witness(*witness) for witness in fit.witnesses]
    is_valid = _valid_witness_mask(witnesses, folder, stored)
    validity_by_question = defaultdict(list)
    for witness, witness_is_valid in zip(witnesses, is_valid.tolist(), strict=True):
        validity_by_question[witness.question_id].append(witness_is_valid)
    for validity in validity_by_question.values():
        num_lost = validity.count(False)
        max_lost = max(_ALWAYS_TOLERATED_LOSSES, len(validity) * _MAX_LOST_SHARE)
        are_all_lost = num_lost == len(validity)
        if are_all_lost or num_lost > max_lost:
            return False
    return bool(is_valid.mean() > 1 - _MAX_LOST_SHARE)


def _valid_witness_mask(witnesses: list[_Witness], folder: OutputFolder, stored: StoredIndex) -> np.ndarray:
    """Return, for each witness, whether the same model's answer to the same request is still stored."""
    model_identities = {fingerprint: identity.model for fingerprint, identity in folder.identities().items()}

    def is_same_model(witness: _Witness, fingerprint_index: int) -> bool:
        when_fitted = model_identities.get(witness.fingerprint, {})
        current = model_identities.get(stored.fingerprints[fingerprint_index], {})
        return not differences(when_fitted, current)

    digests = np.array([request_digest(witness.hash_prefix) for witness in witnesses], REQUEST_TYPE)
    is_valid = np.zeros(len(witnesses), bool)
    # First look for each witness under its original id.
    is_stored, entries = stored.find(keys_for((witness.id, witness.question_id) for witness in witnesses))
    has_same_request = is_stored & (entries["request"] == digests)
    for index in np.flatnonzero(has_same_request).tolist():
        is_valid[index] = is_same_model(witnesses[index], entries["identity"][index])
    if is_valid.all():
        return is_valid

    # Sorting a table that has no id column gives its rows new ids. So look for the other witnesses by request hash.
    lost_by_request = defaultdict(list)
    for index in np.flatnonzero(~is_valid).tolist():
        lost_by_request[witnesses[index].question_id, digests[index]].append(index)
    lost_digests = np.unique(digests[~is_valid])
    matches_lost_witness = look_up(lost_digests, stored.current["request"]) >= 0
    candidates = stored.current[matches_lost_witness]
    for places, table in stored.fetch(folder, candidates, ["question_id"]):
        for entry, question_id in zip(candidates[places], strings_of(table["question_id"]), strict=True):
            for index in lost_by_request.get((question_id, entry["request"]), ()):
                is_valid[index] |= is_same_model(witnesses[index], entry["identity"])
    return is_valid
