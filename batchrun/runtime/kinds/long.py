"""A document that does not fit: its start alone, or all of it in chunks whose answers are merged."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from msgspec.structs import replace

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import DEFAULT_MAX_TOKENS
from batchrun.runtime.kinds.kind import Columns, Decision, Kind
from batchrun.runtime.prompts.control_tokens import ControlTokens, in_pieces
from batchrun.runtime.prompts.renderer import Prompt, Renderer

_MARGIN = 8  # A piece alone may be tokenised differently at its ends.
_NOTHING_FOUND = ("no", "false", "none", "not mentioned", "not stated", "n/a")


def cut_prompts(kind: Kind, query: Query, renderer: Renderer) -> list[Prompt]:
    """Each has the span of the document that it holds."""
    document, settings = query.document or "", query.settings
    limit = min(settings.chunk_tokens or renderer.max_length, renderer.max_length)

    added = _room_after_prompt(kind, query, renderer, limit)

    def prompts_of(start: int, end: int) -> tuple[list[Prompt], int]:
        """With the most tokens that any of them needs."""
        prompts = kind.prompts(replace(query, document=document[start:end]), renderer)
        for prompt in prompts:
            prompt.span = start, end
        return prompts, max(len(each.token_ids) for each in prompts) + added

    starts = _token_starts(renderer.control, document)
    if len(starts) <= limit and (whole := prompts_of(0, len(document)))[1] <= limit:
        return whole[0]
    # The rest of the prompt is rounded up, so that questions of about one length share their chunks.
    step, rest = max(limit // 16, min(limit // 4, 128), 1), prompts_of(0, 0)[1] + _MARGIN
    size = limit - -(-rest // step) * step if rest + 2 * step <= limit else limit - rest
    if size < 1:
        remedy = "shorten the question"
        if added > 1:
            remedy += ", or lower max_tokens"
        problem = f"without the document it needs {rest} of {limit} tokens; {remedy}"
        raise RowError(ErrorCode.TOO_LONG, "document", problem)
    spans = _spans(document, starts, size, min(settings.overlap, size // 2))
    return [prompt for span in (spans[:1] if settings.long == "head" else spans) for prompt in prompts_of(*span)[0]]


def _room_after_prompt(kind: Kind, query: Query, renderer: Renderer, limit: int) -> int:
    """Return how many of a chunk's `limit` tokens are kept for what follows its prompt."""
    if query.choices or isinstance(query.settings.max_tokens, int):
        return renderer.added_tokens(query)
    # A reply without a set limit takes the room that is left, so a chunk must not take it all.
    wanted = min(DEFAULT_MAX_TOKENS, renderer.max_length // 4)
    beyond_chunk = renderer.max_length - limit
    question = max(len(prompt.token_ids) for prompt in kind.prompts(replace(query, document=""), renderer))
    return max(min(wanted - beyond_chunk, (limit - question) // 2), 1)


@lru_cache(maxsize=2)
def _token_starts(control: ControlTokens, document: str) -> Sequence[int]:
    """What looks like a control token is text in a document, and so takes several."""
    tokenize = control.tokenize if control.hide(document) == document else control.tokenize_exchanged
    return array("q", (at + start for at, (_, spans) in in_pieces(tokenize, document) for start, _ in spans))


def _spans(document: str, starts: Sequence[int], size: int, overlap: int) -> list[tuple[int, int]]:
    """Of at most `size` tokens each, with every character in one at least. They break between words where they can."""

    def between_words(at: int, earliest: int) -> int:
        near = range(at, max(at - size // 8, earliest), -1)
        return next((x for x in near if any(map(str.isspace, document[max(starts[x] - 1, 0) : starts[x] + 1]))), at)

    spans, first = [], 0
    while first + size < len(starts):
        end = between_words(first + size, first + overlap)
        spans.append((starts[first] if first else 0, starts[end]))
        first = between_words(end - overlap, first) if overlap else end
    return [*spans, (starts[first] if first else 0, len(document))]


def merged_columns(kind: Kind, query: Query, prompts: list[Prompt], results: list[Any]) -> Columns:
    by_span = groupby(zip(prompts, results, strict=True), lambda pair: pair[0].span or (0, 0))
    chunks = [(span, kind.columns(query, [result for _, result in pairs])) for span, pairs in by_span]
    parts = [columns for _, columns in chunks]
    merged = _decided(kind, query, parts) if isinstance(kind, Decision) else _written(query, parts)
    return merged | {
        "read_characters": chunks[-1][0][1],
        "document_characters": len(query.document or ""),
        "chunks": [{"start": x, "end": y, "probabilities": each.get("probabilities")} for (x, y), each in chunks],
    }


def _written(query: Query, parts: list[Columns]) -> Columns:
    if query.settings.long == "head":
        return parts[0]
    texts, reasons = [each["text"] for each in parts], [each["finish_reason"] for each in parts]
    joined = {name: [x for each in parts for x in each[name]] for name in parts[0] if type(parts[0][name]) is list}
    sums = {name: sum(each[name] for each in parts) for name in parts[0] if type(parts[0][name]) is int}
    thoughts = [each["reasoning"] for each in parts if each.get("reasoning") is not None]
    return (
        joined
        | sums
        | {"reasoning": "\n\n".join(thoughts) if thoughts else None}
        | {"texts": texts, "text": "\n".join(texts), "finish_reason": "length" if "length" in reasons else reasons[0]}
    )


def _decided(kind: Decision, query: Query, parts: list[Columns]) -> Columns:
    shares, way = np.array([each["probabilities"] for each in parts]), query.settings.merge
    if query.question_type == "multi_label":  # Each label is a question of its own.
        best = (shares if way == "any" else abs(shares - 0.5)).argmax(0)
        merged = shares.mean(0) if way == "mean" else shares[best, range(len(best))]
        deciding = int(shares[:, merged.argmax()].argmax())
    else:
        if way == "any":
            names = [each.strip().lower() for each in query.described_options]
            nothing = next(
                (at for at, name in enumerate(names) if name.partition(":")[0] in _NOTHING_FOUND), len(names) - 1
            )
            deciding = int(((shares.argmax(1) != nothing) - shares[:, nothing]).argmax())
        else:
            deciding = int((shares.max(1) if way == "max" else shares[:, shares.mean(0).argmax()]).argmax())
        merged = shares.mean(0) if way == "mean" else shares[deciding]
    verdict = kind.verdict(query, probabilities := merged.tolist())
    return parts[deciding] | verdict | {"probabilities": probabilities, "deciding_chunk": deciding}
