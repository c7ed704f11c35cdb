"""Cuts a document that does not fit into chunks, or down to its start (`--long`). `merging.py` joins the answers."""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import DEFAULT_MAX_TOKENS
from batchrun.runtime.kinds.kind import Kind
from batchrun.runtime.prompts.control_tokens import ControlTokens, in_pieces
from batchrun.runtime.prompts.renderer import Prompt, Renderer

_MARGIN_TOKENS = 8  # A chunk alone may be tokenised differently at its ends.


class _Span(NamedTuple):
    """A range of a document's characters."""

    start: int
    end: int


def cut_prompts(kind: Kind, query: Query, renderer: Renderer) -> list[Prompt]:
    """Return the prompts for each chunk of the query's document in turn. Each has the `span` that it holds."""
    document = query.document or ""
    settings = query.settings
    limit = min(settings.chunk_tokens or renderer.max_length, renderer.max_length)
    reply_room = _room_after_prompt(kind, query, renderer, limit)

    token_starts = _token_starts(renderer.control, document)
    if len(token_starts) <= limit:
        whole_prompts = _prompts_for(_Span(0, len(document)), kind, query, renderer)
        if _longest(whole_prompts) + reply_room <= limit:
            return whole_prompts

    empty_prompts = _prompts_for(_Span(0, 0), kind, query, renderer)
    overhead = _longest(empty_prompts) + reply_room + _MARGIN_TOKENS
    chunk_size = _chunk_size(limit, overhead)
    if chunk_size < 1:
        remedy = "shorten the question"
        if reply_room > 1:
            remedy += ", or lower max_tokens"
        problem = f"without the document it needs {overhead} of {limit} tokens; {remedy}"
        raise RowError(ErrorCode.TOO_LONG, "document", problem)

    spans = _spans(document, token_starts, chunk_size, overlap=min(settings.overlap, chunk_size // 2))
    if settings.long == "head":
        spans = spans[:1]
    prompts = []
    for span in spans:
        prompts += _prompts_for(span, kind, query, renderer)
    return prompts


def _prompts_for(span: _Span, kind: Kind, query: Query, renderer: Renderer) -> list[Prompt]:
    """Return the prompts that the query would have if this span were its whole document."""
    document = query.document or ""
    prompts = kind.prompts(replace(query, document=document[span.start : span.end]), renderer)
    for prompt in prompts:
        prompt.span = span
    return prompts


def _longest(prompts: list[Prompt]) -> int:
    return max(len(prompt.token_ids) for prompt in prompts)


def _chunk_size(limit: int, overhead: int) -> int:
    """Return how many of a prompt's `limit` tokens go to the document, if all else takes `overhead`.

    The overhead is rounded up, so that questions of about one length cut a document alike and share its KV cache.
    """
    # The step is 128 tokens, but between a sixteenth and a quarter of the limit.
    step = max(limit // 16, min(limit // 4, 128), 1)
    if overhead + 2 * step > limit:  # Rounding would leave too little.
        return limit - overhead
    return limit - math.ceil(overhead / step) * step


def _room_after_prompt(kind: Kind, query: Query, renderer: Renderer, limit: int) -> int:
    """Return how many of a chunk's `limit` tokens are kept for what follows its prompt."""
    if not query.generates or isinstance(query.settings.max_tokens, int):
        return renderer.added_tokens(query)
    # A reply without a set limit takes the room that is left, so a chunk must not take it all.
    wanted = min(DEFAULT_MAX_TOKENS, renderer.max_length // 4)
    beyond_chunk = renderer.max_length - limit
    question_length = _longest(kind.prompts(replace(query, document=""), renderer))
    half_of_the_rest = (limit - question_length) // 2
    return max(min(wanted - beyond_chunk, half_of_the_rest), 1)


@lru_cache(maxsize=2)
def _token_starts(control: ControlTokens, document: str) -> Sequence[int]:
    """Return the character at which each of the document's tokens starts."""
    # What looks like a control token is plain text in a document, and so takes several tokens.
    has_control_tokens = control.hide(document) != document
    tokenize = control.tokenize_exchanged if has_control_tokens else control.tokenize
    starts = array("q")
    for piece_start, tokens in in_pieces(tokenize, document):
        starts.extend(piece_start + start for start, _ in tokens.spans)
    return starts


def _spans(document: str, token_starts: Sequence[int], size: int, overlap: int) -> list[_Span]:
    """Return spans of at most `size` tokens that cover every character. They break between words where they can."""

    def word_boundary(token: int, after: int) -> int:
        """Return the nearest token up to `token` that starts a word, within an eighth of a chunk and past `after`."""
        too_early = max(token - size // 8, after)
        for candidate in range(token, too_early, -1):
            character = token_starts[candidate]
            around_start = document[max(character - 1, 0) : character + 1]
            if any(map(str.isspace, around_start)):
                return candidate
        return token

    spans = []
    first_token = 0
    first_character = 0
    while first_token + size < len(token_starts):
        end_token = word_boundary(first_token + size, after=first_token + overlap)
        spans.append(_Span(first_character, token_starts[end_token]))
        first_token = word_boundary(end_token - overlap, after=first_token) if overlap else end_token
        first_character = token_starts[first_token]
    spans.append(_Span(first_character, len(document)))
    return spans
