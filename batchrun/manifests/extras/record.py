"""The record that the modules of this package examine and change."""

from typing import NamedTuple

from batchrun.core.errors import Refusal
from batchrun.manifests.record import Fields

# Error messages put this phrase after "in", when they advise the user to write a task file.
IN_A_TASK = "a task file (--task; `batchrun init` writes one)"


class RecordInProgress(NamedTuple):
    """A manifest record, or one item of its `questions`, during parsing. `fields` and `metadata` change in place."""

    fields: Fields  # The fields that make up the request, under batchrun's own names.
    metadata: Fields  # All other fields, under their original names. The model does not see them.
    defaults: Fields  # The request settings from command-line flags.
    origin: str  # The record's file and line, for error messages.

    @property
    def text(self) -> str:
        """The record's question or else its prompt. It is "" if that field is missing or is not a string."""
        text = self.fields.get("question", self.fields.get("prompt"))
        return text if type(text) is str else ""

    def refusal(self, problem: str, remedy: str) -> Refusal:
        """Return the error that stops the run because the model would not see one of the record's fields."""
        return Refusal(f"{self.origin}: {problem}; {remedy}, or rename the field if it is only metadata")
