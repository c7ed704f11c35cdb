"""Sorts a record's fields into those that batchrun reads and those that pass through as metadata."""

import math

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import INPUT_FIELDS, kind_named_by
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.manifests.record import Fields, folded

KNOWN_FIELDS = frozenset(("id", "questions", *INPUT_FIELDS, *RECORD_SETTINGS))

_MAX_REMEMBERED_NAMES = 10_000  # This bounds the cache, since every record may have different field names.


class FieldSorter:
    """Sorts fields by name, ignoring case. Names are cached, since most records have the same ones."""

    def __init__(self, first_format: float = math.inf) -> None:
        """`first_format` is the format in which the job's output was begun, which decides the kinds that it has."""
        self._first_format = first_format
        # Maps a name as written to batchrun's own name for the field, or to "" if the field is metadata.
        self._our_names: dict[str, str] = {}

    def split(self, fields: Fields) -> tuple[Fields, Fields, RowError | None]:
        """Return the known fields under our names, the rest as written, and an error if a known one came twice.

        A null counts as an absent field. Many datasets have their own `kind` column, so that field counts as known
        only if its value names one of batchrun's kinds of request.
        """
        known: Fields = {}
        metadata: Fields = {}
        error = None
        for written_name, value in fields.items():
            if value is None:
                continue
            name = self._our_names.get(written_name)
            if name is None:
                name = self._look_up_and_cache(written_name)
            if name == "kind":
                kind = kind_named_by(value, self._first_format)
                if kind:
                    known[name] = kind
                else:
                    metadata[written_name] = value
            elif not name:
                metadata[written_name] = value
            elif value != value:  # The value is NaN, which pandas writes for a missing value.
                continue
            elif name in known:
                error = RowError(ErrorCode.BAD_FIELD, written_name, "it is given twice, in different cases; keep one")
            else:
                known[name] = value
        return known, metadata, error

    def _look_up_and_cache(self, written_name: str) -> str:
        """Return and cache batchrun's name for a field, or "" if the field is metadata."""
        folded_name = folded(written_name)
        name = folded_name if folded_name in KNOWN_FIELDS or folded_name == "kind" else ""
        if len(self._our_names) < _MAX_REMEMBERED_NAMES:
            self._our_names[written_name] = name
        return name
