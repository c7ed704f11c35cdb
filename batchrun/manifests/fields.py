"""Sorts an object's fields into those that batchrun reads and those that pass through."""

from collections.abc import Callable
from difflib import get_close_matches

from batchrun.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, folded
from batchrun.settings.table import RECORD_SETTINGS

_CONTENT = ("prompt", "messages", "prompt_token_ids", "document", "document_path", "question", "questions", "choices")
KNOWN_FIELDS = frozenset(("id", *_CONTENT, *RECORD_SETTINGS))

# What other tools call our fields.
_SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "temp": "temperature",
    "do_sample": "temperature",
    "system_prompt": "system",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "options": "choices",
    "context": "document",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "response_format": "json_schema",
}
_MAX_REMEMBERED_NAMES = 10_000


class FieldSorter:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._known_as: dict[str, str] = {}  # Empty for a field that passes through.

    def split(self, fields: Fields, origin: str) -> tuple[Fields, Fields, RowError | None]:
        """The known fields under their lower-case names, the rest as written, and an error if a name came twice."""
        known: Fields = {}
        metadata: Fields = {}
        clash = None
        for written, value in fields.items():
            if value is None:
                continue
            name = self._known_as.get(written)
            if name is None:
                name = self._learn(written, origin)
            if not name:
                metadata[written] = value
            elif value != value:  # NaN is how pandas writes a gap.
                continue
            elif name in known:
                clash = RowError(ErrorCode.BAD_FIELD, written, "it is given twice, in different cases; keep one")
            else:
                known[name] = value
        return known, metadata, clash

    def _learn(self, written: str, origin: str) -> str:
        lower = folded(written)
        name = lower if lower in KNOWN_FIELDS else ""
        if len(self._known_as) < _MAX_REMEMBERED_NAMES:
            self._known_as[written] = name
            if not name and (meant := _probably_meant(lower)):
                self._warn(f"{origin}: the field '{written}' is kept as metadata and not used; did you mean '{meant}'?")
        return name


def _probably_meant(name: str) -> str | None:
    if name in _SYNONYMS:
        return _SYNONYMS[name]
    if name.endswith(("_id", "_type", "_index", "_name")):
        return None
    candidates = sorted(known for known in KNOWN_FIELDS if len(known) > 3)
    return next(iter(get_close_matches(name, candidates, n=1, cutoff=0.8)), None)
