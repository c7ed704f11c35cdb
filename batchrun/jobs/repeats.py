"""The requests of a run that equal an earlier one, and so need not be computed."""

import numpy as np

from batchrun.core.errors import RowError
from batchrun.core.requests import Request
from batchrun.manifests.equal import equal_requests
from batchrun.manifests.index import ManifestIndex

_MOST_ERRORS = 100_000  # They are kept in memory. The repeats of any more are computed.


class Repeats:
    """A repeat copies the first request's row once that is stored. An error names its line, so it is kept here."""

    def __init__(self, index: ManifestIndex, is_chosen: np.ndarray) -> None:
        self.is_later = np.zeros(len(is_chosen), bool)
        self._is_first = np.zeros(len(is_chosen), bool)
        for later, first in equal_requests(index.entries["request"], is_chosen):
            self.is_later[later] = True
            self._is_first[first] = True
        self._errors: dict[str, RowError] = {}

    def note_error(self, at: int, request: Request, error: RowError) -> None:
        if self._is_first[at] and len(self._errors) < _MOST_ERRORS:
            self._errors[request.request_hash] = error

    def error_of(self, request: Request) -> RowError | None:
        return self._errors.get(request.request_hash)
