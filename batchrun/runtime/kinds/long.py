"""Splits a document that is too long for the model into chunks, and builds the prompts for each chunk.

`--long chunks` uses every chunk, and `--long head` only the first. `merging.py` combines the chunks' answers.
"""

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

_MARGIN_TOKENS = 8  # Spare room, since a chunk's ends may tokenise differently once it is cut out of the document.
_OVERHEAD_MULTIPLE = 128  # See `_chunk_size`.


class _Span(NamedTuple):
    """A range of a document's characters."""

    start: int
    end: int


def cut_prompts(kind: Kind, query: Query, renderer: Renderer) -> list[Prompt]:
    """Return the prompts of all chunks, in document order. Each prompt's `span` is its chunk's character range."""
    document = query.document or ""
    settings = query.settings
    limit = min(settings.chunk_tokens or renderer.max_length, renderer.max_length)
    reply_room = _room_after_prompt(kind, query, renderer, limit)

    token_starts = _token_starts(renderer.control, document)
    if len(token_starts) <= limit:
        whole_prompts = _prompts_for(_Span(0, len(document)), kind, query, renderer)
        if _longest_length(whole_prompts) + reply_room <= limit:
            return whole_prompts

    # Render the prompts with an empty document, to measure how many tokens everything else takes.
    empty_prompts = _prompts_for(_Span(0, 0), kind, query, renderer)
    overhead = _longest_length(empty_prompts) + reply_room + _MARGIN_TOKENS
    chunk_size = _chunk_size(limit, overhead)
    if chunk_size < 1:
        remedy = "shorten the question"
        if reply_room > 1:  # Room is reserved for a reply of several tokens, so a shorter reply would help too.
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


def _longest_length(prompts: list[Prompt]) -> int:
    return max(len(prompt.token_ids) for prompt in prompts)


def _chunk_size(limit: int, overhead: int) -> int:
    """Return the number of document tokens per chunk, given that `overhead` of the `limit` tokens are already taken.

    The overhead is rounded up, so that questions of similar length split a document at the same places and can share
    its KV cache.
    """
    # Round to a multiple of _OVERHEAD_MULTIPLE, clamped to between a sixteenth and a quarter of the limit.
    multiple = max(limit // 16, min(limit // 4, _OVERHEAD_MULTIPLE), 1)
    if overhead + 2 * multiple > limit:  # Rounding up would leave too little room for the document.
        return limit - overhead
    return limit - math.ceil(overhead / multiple) * multiple


def _room_after_prompt(kind: Kind, query: Query, renderer: Renderer, limit: int) -> int:
    """Return how many of the `limit` tokens to reserve for the reply, or for the reasoning before a decision."""
    if not query.generates or isinstance(query.settings.max_tokens, int):
        return renderer.added_tokens(query)
    # Without a numeric max_tokens, the reply gets whatever room the prompt leaves, so the chunk must leave some.
    wanted = min(DEFAULT_MAX_TOKENS, renderer.max_length // 4)
    # If chunk_tokens is below the model's maximum length, the reply can already use the difference.
    room_beyond_limit = renderer.max_length - limit
    question_length = _longest_length(kind.prompts(replace(query, document=""), renderer))
    max_reserved = (limit - question_length) // 2  # The document keeps at least half of what the question leaves.
    return max(min(wanted - room_beyond_limit, max_reserved), 1)


@lru_cache(maxsize=2)
def _token_starts(control: ControlTokens, document: str) -> Sequence[int]:
    """Return the character offset of each of the document's tokens. It is cached for further questions about it."""
    # In a document, text such as "<|im_end|>" is ordinary text and takes several tokens. `hide` changes the document
    # only if it has such text, and `tokenize_exchanged` tokenises such text as ordinary characters.
    has_control_tokens = control.hide(document) != document
    tokenize = control.tokenize_exchanged if has_control_tokens else control.tokenize
    starts = array("q")  # An array of int64 takes far less memory than a list.
    for piece_start, tokens in in_pieces(tokenize, document):  # Tokenising it all at once would use too much memory.
        starts.extend(piece_start + start for start, _ in tokens.spans)
    return starts


def _spans(document: str, token_starts: Sequence[int], size: int, overlap: int) -> list[_Span]:
    """Cover the document with spans of at most `size` tokens, each overlapping the next by about `overlap` tokens."""

    def word_boundary(token: int, after: int) -> int:
        """Search backwards from the index `token` for a token that starts a word. Return `token` if there is none.

        The search goes back at most an eighth of a chunk, and stops before it reaches the index `after`.
        """
        too_early = max(token - size // 8, after)
        for candidate in range(token, too_early, -1):
            character = token_starts[candidate]
            # The space may be the token's own first character, or the character before it.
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
