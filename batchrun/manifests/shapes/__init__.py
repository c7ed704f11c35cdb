"""Converts other tools' request formats ("shapes"): hosted services' batch files, typed requests and datasets.

The parser has split a record into `fields`, which batchrun reads, and `metadata`, which holds all other keys. Each
shape has a function `claim`. If that recognises the record, it moves the request from the metadata into the fields, in
place, and returns True. Its argument `written` maps each metadata key, trimmed and in lower case, to its original
spelling, like {"custom_id": "Custom_ID"}.
"""

from batchrun.core.errors import RowError
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.shapes import continuations, datasets, openai, system_one, typed, vendors
from batchrun.manifests.shapes.context import JobContext

_NATIVE_INPUT_FIELDS = frozenset(("prompt", "messages", "prompt_token_ids", "question", "questions"))
# They are tried in this order.
_SHAPES = (openai.claim, vendors.claim, typed.claim, datasets.claim, continuations.claim)


def claim(fields: Fields, metadata: Fields, job: JobContext) -> RowError | None:
    """Convert a record from another tool's format to batchrun's, in place. Return its error, if it has one."""
    try:
        # Keys like `instruction` are also common as ordinary columns. So try the other formats only if the record has
        # none of batchrun's own input fields.
        if _NATIVE_INPUT_FIELDS.isdisjoint(fields):
            written = {folded(name): name for name in metadata}
            for claim_shape in _SHAPES:
                if claim_shape(fields, metadata, written, job):
                    break
        elif type(fields.get("questions")) is dict and "state" in metadata:
            # This is a bare /v1/systemone body. Its `questions` is an object, whereas batchrun's own is a list.
            system_one.claim_body(fields, metadata)
        elif fields.get("logit_bias"):
            # This may be a bare OpenAI request body, whose token ids were written for another model.
            openai.check_vocabulary("logit_bias", metadata.get("model"), job)
    except RowError as error:
        return error
    return None
