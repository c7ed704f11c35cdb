"""Builds the query of a request for a log-likelihood or a perplexity.

A log-likelihood is that of a `continuation`. After a `context` it is plain text that goes on from there. After a
`prompt`, `messages` or a `question`, it is the start of the model's reply.
"""

import msgspec

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import LOGLIKELIHOOD, PERPLEXITY
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.manifests import reconcile
from batchrun.manifests.documents import Document
from batchrun.manifests.record import Fields

_INPUTS_BESIDES_CONTEXT = ("prompt", "messages", "prompt_token_ids", "question", "document", "document_path")


def perplexity_query(fields: Fields, document: Document, settings: Fields) -> Query:
    """Return the query, or raise RowError. `settings` are those that apply to the kind."""
    if document.images:
        raise RowError(ErrorCode.UNSUPPORTED, "document", "a likelihood is of text alone; give no images")
    settings = reconcile.without_defaults(settings)
    if "prompt_token_ids" in fields:
        if document.text is not None:
            raise RowError(ErrorCode.BAD_FIELD, "prompt_token_ids", "it cannot go with a document; keep only one")
        token_ids = values.token_ids("prompt_token_ids", fields["prompt_token_ids"])
        return Query(Settings(**settings), prompt_token_ids=token_ids, named_kind=PERPLEXITY)
    if document.text is None:
        raise RowError(ErrorCode.MISSING_FIELD, "document", "there is nothing to read; add the text as 'document'")
    return Query(Settings(**settings), document=document.text, named_kind=PERPLEXITY)


def context_query(fields: Fields, settings: Fields, stated: Fields) -> Query:
    """Return the query of a plain `context`, still without its continuation."""
    for name in _INPUTS_BESIDES_CONTEXT:
        if name in fields:
            raise RowError(ErrorCode.BAD_FIELD, "context", f"it cannot go with '{name}'; keep only one of them")
    without_effect = stated.keys() - {"logprobs", "raw"}
    if without_effect:
        raise RowError(
            ErrorCode.BAD_FIELD, min(without_effect), "it would have no effect on a plain 'context'; remove it"
        )
    if type(fields["context"]) is not str:
        raise values.bad("context", fields["context"], "a string")
    cell_bounds = fields.get("data_spans", {}).get("context")
    return Query(
        Settings(raw=True, logprobs=settings.get("logprobs")),
        prompt=fields["context"],
        data_spans={"prompt": cell_bounds} if cell_bounds else None,
        named_kind=LOGLIKELIHOOD,
    )


def with_continuation(query: Query, fields: Fields) -> Query:
    """Return the query with the continuation to score. It must be ids after ids, and text after text."""
    has_ids = query.prompt_token_ids is not None
    name = "continuation_token_ids" if has_ids else "continuation"
    other_name = "continuation" if has_ids else "continuation_token_ids"
    if other_name in fields:
        problem = f"it cannot follow '{query.input_field}'; give '{name}' in its place"
        raise RowError(ErrorCode.BAD_FIELD, other_name, problem)
    if name not in fields:
        raise RowError(ErrorCode.MISSING_FIELD, name, "there is nothing to score; add it")
    check = values.token_ids if has_ids else values.filled_text
    return msgspec.structs.replace(query, **{name: check(name, fields[name])})
