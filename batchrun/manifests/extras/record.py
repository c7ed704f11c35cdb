"""The record that the modules of this package examine and change."""

from typing import NamedTuple

from batchrun.core.errors import Refusal
from batchrun.manifests.record import Fields

IN_A_TASK = "a task file (--task; `batchrun init` writes one)"


class RecordInProgress(NamedTuple):
    """A request or one of its questions. Its fields and its metadata are changed in place."""

    fields: Fields  # What batchrun reads, under our names.
    metadata: Fields  # The rest, under the names as they are written.
    defaults: Fields  # The settings that flags give.
    origin: str  # Where the record is, for messages.

    @property
    def text(self) -> str:
        """The question or the prompt, or nothing if it has neither as text."""
        text = self.fields.get("question", self.fields.get("prompt"))
        return text if type(text) is str else ""

    def refusal(self, problem: str, remedy: str) -> Refusal:
        """Return the refusal of a field that the model would not see."""
        return Refusal(f"{self.origin}: {problem}; {remedy}, or rename the field if it is only metadata")
