"""Requests as other tools write them. Each shape moves what it recognises from a record's metadata into our fields."""

from batchrun.core.errors import RowError
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import datasets, openai, system_one, typed, vendors
from batchrun.manifests.shapes.context import JobContext

_OURS = frozenset(("prompt", "messages", "prompt_token_ids", "question", "questions"))
# Each gets the fields, the metadata, its names as written by their folded forms, and the job's context.
_SHAPES = (openai.claim, vendors.claim, typed.claim, datasets.claim)


def claim(fields: Fields, metadata: Fields, job: JobContext) -> RowError | None:
    """Their names are common for columns, so only a record that asks nothing in our own way can have such a shape."""
    try:
        if _OURS.isdisjoint(fields):
            written = {folded(name): name for name in metadata}
            any(shape(fields, metadata, written, job) for shape in _SHAPES)
        elif type(fields.get("questions")) is dict and "state" in metadata:
            system_one.claim_body(fields, metadata)
        elif fields.get("logit_bias"):  # It may be an OpenAI body without a batch line around it.
            openai.check_vocabulary("logit_bias", metadata.get("model"), job)
    except RowError as error:
        return error
    return None
