"""Recognises a record with a `context` and a `continuation`, which asks for the continuation's log-likelihood.

Its argument `written` maps each metadata key in lower case to its original spelling.
"""

from batchrun.core.kinds import LOGLIKELIHOOD
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    """Set the record's kind, and return whether it is such a record. The parser then takes that kind's own fields."""
    if "context" not in written or "continuation" not in written or "kind" in fields:
        return False
    fields["kind"] = LOGLIKELIHOOD
    return True
