"""Warns of a long text in a table that the model will not see, where the user is likely to want it seen.

The parser and the tasks call it for each record. A record's metadata is its columns that only pass through.
"""

from collections.abc import Callable, Collection

from batchrun.core.requests import GOLD_FIELDS
from batchrun.manifests.extras.record import IN_A_TASK
from batchrun.manifests.record import Fields, folded

# From how many characters on an unused text is worth a warning.
_LONG_ALONE = 80  # Beside a question without a document.
LONG_BESIDE_TEXT = 200  # Beside any other request.
_TEXT_FIELDS = frozenset(("document_path", "prompt", "messages"))


class Advice:
    """Gives each warning about a manifest once."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned_subjects: set[object] = set()

    def once(self, subject: object, origin: str, warning: str) -> None:
        """Give the warning, unless there has been one about this subject."""
        if subject not in self._warned_subjects:
            self._warned_subjects.add(subject)
            self._warn(f"{origin}: {warning}")

    def on_unused(self, metadata: Fields, used: Collection[str], fields: Fields, origin: str) -> None:
        """Warn of a long text in the metadata. `used` has the folded names of those that do more than pass through."""
        min_length = _suspicious_length(fields)
        for written, value in metadata.items():
            if type(value) is not str or len(value) < min_length:
                continue
            name = folded(written)
            if name in used or name in GOLD_FIELDS or name in self._warned_subjects:
                continue
            column = written if str(written).isidentifier() else f"row[{written!r}]"
            remedy = f"name it 'document', or give document: \"{{{{ {column} }}}}\" in {IN_A_TASK}"
            self.once(name, origin, f"the model will not see the text in '{written}'; if it should, {remedy}")


def _suspicious_length(fields: Fields) -> int:
    """Return the length from which an unused text beside these fields looks like the one that was meant."""
    document = fields.get("document")
    if type(document) is str:
        return max(LONG_BESIDE_TEXT, len(document))
    if document is None and _TEXT_FIELDS.isdisjoint(fields):
        return _LONG_ALONE
    return LONG_BESIDE_TEXT
