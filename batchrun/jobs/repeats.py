"""Finds the requests of a run that equal an earlier one, and so need not be computed.

A request's place is its position in the manifest's index. Each mask here has one item for each place.
"""

import numpy as np

from batchrun.core.errors import RowError
from batchrun.manifests.equal import equal_requests
from batchrun.manifests.index import ManifestIndex

# The most errors that are kept in memory. Beyond this, the repeats of a failed request are computed themselves.
_MAX_ERRORS = 100_000


class Repeats:
    """Tracks which of the chosen requests repeat an earlier one. The mask `is_later` marks those repeats.

    A repeat gets a copy of the first request's row once that is stored. An error row cannot be copied, since its
    message includes the line number of its own request. So the first request's error is kept here instead, and each
    repeat builds its own error row from it.
    """

    def __init__(self, index: ManifestIndex, is_chosen: np.ndarray) -> None:
        self.is_later = np.zeros(len(is_chosen), bool)
        self._is_first = np.zeros(len(is_chosen), bool)
        for later_places, first_places in equal_requests(index.entries["request"], is_chosen):
            self.is_later[later_places] = True
            self._is_first[first_places] = True
        self._errors: dict[str, RowError] = {}

    def note_error(self, place: int, request_hash: str, error: RowError) -> None:
        """Keep the error of the request at this place in the index, if others repeat it."""
        if self._is_first[place] and len(self._errors) < _MAX_ERRORS:
            self._errors[request_hash] = error

    def error_of(self, request_hash: str) -> RowError | None:
        """Return the error that the first request with this hash got, if any."""
        return self._errors.get(request_hash)
