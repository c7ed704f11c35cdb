"""Warns when a record has a long text that the model will not see, although the user probably meant it to.

The parser and the tasks call this for each record. A record's `fields` make up its request. Its `metadata` is the other
columns, which are only copied to the results. A folded name is a column name that is trimmed and in lower case.
"""

from collections.abc import Callable, Collection

from batchrun.core.requests import GOLD_FIELDS
from batchrun.manifests.extras.record import IN_A_TASK
from batchrun.manifests.record import Fields, folded

# An unused text gets a warning if it has at least this many characters.
_LONG_WITHOUT_TEXT = 80  # This applies if the request has no document, prompt or messages.
LONG_BESIDE_TEXT = 200  # This applies to every other request.
_TEXT_FIELDS = frozenset(("document_path", "prompt", "messages"))  # Besides `document`, these supply a request's text.


class Advice:
    """Gives each warning about a manifest once."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned_subjects: set[object] = set()

    def once(self, subject: object, origin: str, warning: str) -> None:
        """Give the warning, unless this subject has already had one. `origin` is the record's file and line."""
        if subject not in self._warned_subjects:
            self._warned_subjects.add(subject)
            self._warn(f"{origin}: {warning}")

    def on_unused(self, metadata: Fields, used: Collection[str], fields: Fields, origin: str) -> None:
        """Warn about long texts in the metadata, except in gold labels and in the columns in `used` (folded names)."""
        min_length = _suspicious_length(fields)
        for written_name, value in metadata.items():
            if type(value) is not str or len(value) < min_length:
                continue
            name = folded(written_name)
            if name in used or name in GOLD_FIELDS or name in self._warned_subjects:
                continue
            column = written_name if str(written_name).isidentifier() else f"row[{written_name!r}]"
            remedy = f"name it 'document', or give document: \"{{{{ {column} }}}}\" in {IN_A_TASK}"
            self.once(name, origin, f"the model will not see the text in '{written_name}'; if it should, {remedy}")


def _suspicious_length(fields: Fields) -> int:
    """Return the minimum length at which an unused text looks like the document that the user intended."""
    document = fields.get("document")
    if type(document) is str:
        return max(LONG_BESIDE_TEXT, len(document))  # A text shorter than the actual document is not suspicious.
    if document is None and _TEXT_FIELDS.isdisjoint(fields):
        return _LONG_WITHOUT_TEXT
    return LONG_BESIDE_TEXT
