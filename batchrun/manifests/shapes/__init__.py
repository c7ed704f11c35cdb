"""Requests as other tools write them: the batch files of hosted services, typed requests and instruction datasets.

The parser has sorted a record into `fields`, which batchrun reads, and `metadata`, which it passes through. Each shape
has a function `claim`. If it recognises the record, it moves what is asked from the metadata into the fields, in place,
and returns True. Its argument `written` gives each name in the metadata as it is written, by its folded form.
"""

from batchrun.core.errors import RowError
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import datasets, openai, system_one, typed, vendors
from batchrun.manifests.shapes.context import JobContext

_ASKING_FIELDS = frozenset(("prompt", "messages", "prompt_token_ids", "question", "questions"))
_SHAPES = (openai.claim, vendors.claim, typed.claim, datasets.claim)  # The first that recognises a record gets it.


def claim(fields: Fields, metadata: Fields, job: JobContext) -> RowError | None:
    """Rewrite a record of another tool's shape as one of ours, in place. Return what is wrong with it, if anything."""
    try:
        # The shapes' names are common for columns, so only a record that asks nothing in our own way can have one.
        if _ASKING_FIELDS.isdisjoint(fields):
            written = {folded(name): name for name in metadata}
            for claim_shape in _SHAPES:
                if claim_shape(fields, metadata, written, job):
                    break
        elif type(fields.get("questions")) is dict and "state" in metadata:
            system_one.claim_body(fields, metadata)
        elif fields.get("logit_bias"):  # It may be an OpenAI body without a batch line around it.
            openai.check_vocabulary("logit_bias", metadata.get("model"), job)
    except RowError as error:
        return error
    return None
