"""Sorts an object's fields into those that batchrun reads and those that pass through."""

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.manifests.record import Fields, folded

_CONTENT = ("prompt", "messages", "prompt_token_ids", "document", "document_path", "question", "questions", "choices")
KNOWN_FIELDS = frozenset(("id", *_CONTENT, *RECORD_SETTINGS))

_MAX_REMEMBERED_NAMES = 10_000


class FieldSorter:
    def __init__(self) -> None:
        self._known_as: dict[str, str] = {}  # Empty for a field that passes through.

    def split(self, fields: Fields) -> tuple[Fields, Fields, RowError | None]:
        """The known fields under their lower-case names, the rest as written, and an error if a name came twice."""
        known: Fields = {}
        metadata: Fields = {}
        clash = None
        for written, value in fields.items():
            if value is None:
                continue
            name = self._known_as.get(written)
            if name is None:
                name = self._learn(written)
            if not name:
                metadata[written] = value
            elif value != value:  # NaN is how pandas writes a gap.
                continue
            elif name in known:
                clash = RowError(ErrorCode.BAD_FIELD, written, "it is given twice, in different cases; keep one")
            else:
                known[name] = value
        return known, metadata, clash

    def _learn(self, written: str) -> str:
        lower = folded(written)
        name = lower if lower in KNOWN_FIELDS else ""
        if len(self._known_as) < _MAX_REMEMBERED_NAMES:
            self._known_as[written] = name
        return name
