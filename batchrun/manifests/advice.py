"""Notes what a table has and the model will not see, where that is likely to be what the user wants."""

from collections.abc import Callable, Collection

from batchrun.core.requests import GOLD_FIELDS
from batchrun.manifests.extras.record import IN_A_TASK
from batchrun.manifests.record import Fields, folded

_LONG_ALONE = 80  # In characters, beside a question without a document.
_LONG_BESIDE_TEXT = 200  # Beside any other request.


class Advice:
    """Gives each warning once."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._given: set[object] = set()

    def once(self, subject: object, origin: str, warning: str) -> None:
        if subject not in self._given:
            self._given.add(subject)
            self._warn(f"{origin}: {warning}")

    def on_unused(self, metadata: Fields, used: Collection[str], fields: Fields, origin: str) -> None:
        """Name a long text in the metadata. `used` has the folded names of those that do more than pass through."""
        document = fields.get("document")
        is_alone = document is None and not {"document_path", "prompt", "messages"} & fields.keys()
        least = _LONG_ALONE if is_alone else max(_LONG_BESIDE_TEXT, len(document) if type(document) is str else 0)
        for written, value in metadata.items():
            if type(value) is not str or len(value) < least:
                continue
            name = folded(written)
            if name not in used and name not in GOLD_FIELDS and name not in self._given:
                column = written if str(written).isidentifier() else f"row[{written!r}]"
                remedy = f"name it 'document', or give document: \"{{{{ {column} }}}}\" in {IN_A_TASK}"
                self.once(name, origin, f"the model will not see the text in '{written}'; if it should, {remedy}")
