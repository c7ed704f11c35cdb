"""Handles the requests that ask how likely a given text is: a continuation after its context, or a whole text."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.likelihoods import bits_per_byte_of, perplexity_of
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Reading, ReadingKind, TokenScore
from batchrun.runtime.kinds.token_scores import likeliest_tokens, score_from
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.scheduling.tree import common_prefix_length


class LogLikelihood(ReadingKind):
    """Scores a continuation after a plain text, after token ids, or as the start of the reply in a chat."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        if query.prompt_token_ids is not None and query.continuation_token_ids is not None:
            prompt = Prompt(text=None, token_ids=query.prompt_token_ids + query.continuation_token_ids, max_tokens=1)
            first_scored = len(query.prompt_token_ids)
        else:
            context_ids = renderer.text_prompt(query, reply="").token_ids
            prompt = renderer.text_prompt(query, reply=query.continuation)
            # A token that spans the joint belongs to the continuation, since the model never sees the two parts.
            first_scored = common_prefix_length(context_ids, prompt.token_ids)
            if first_scored == len(prompt.token_ids):
                raise RowError(ErrorCode.BAD_FIELD, "continuation", "it encodes to no tokens; give some text")
        if first_scored == 0:
            prompt.token_ids = [_start_token(query, renderer), *prompt.token_ids]
            first_scored = 1
        score_from(prompt, first_scored)
        prompt.num_likeliest = query.settings.logprobs
        return [prompt]

    def columns(self, query: Query, results: list[Reading]) -> Columns:
        scores = results[0].token_scores
        return _totals(scores, query.continuation) | {"is_greedy": all(score.is_greedy for score in scores)}

    def token_columns(self, query: Query, prompts: list[Prompt], results: list[Reading], renderer: Renderer) -> Columns:
        return _by_token(query, prompts, results, renderer)


class Perplexity(ReadingKind):
    """Scores each token of a text exactly once, in as many windows as the text needs."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        settings = query.settings
        if query.prompt_token_ids is None:
            text_ids = renderer.plain_tokens(query.document or "")
            token_ids = [_start_token(query, renderer), *text_ids]
        else:
            token_ids = query.prompt_token_ids
        if len(token_ids) < 2:
            raise RowError(ErrorCode.BAD_FIELD, query.input_field, "it has no token to score; give more text")
        length = min(settings.chunk_tokens or renderer.max_length, renderer.max_length)
        stride = settings.stride or length
        if stride > length:
            raise RowError(ErrorCode.BAD_FIELD, "stride", f"it would skip tokens; give at most the window's {length}")

        prompts = []
        for window in _windows(len(token_ids), length, stride):
            prompt = Prompt(text=None, token_ids=token_ids[window.start : window.end], max_tokens=1)
            score_from(prompt, window.first_scored - window.start)
            prompt.num_likeliest = settings.logprobs
            prompts.append(prompt)
        return prompts

    def columns(self, query: Query, results: list[Reading]) -> Columns:
        return _totals([score for reading in results for score in reading.token_scores], query.document)

    def token_columns(self, query: Query, prompts: list[Prompt], results: list[Reading], renderer: Renderer) -> Columns:
        # A corpus has millions of tokens, so their values are stored only on request.
        return {} if query.settings.logprobs is None else _by_token(query, prompts, results, renderer)


class _Window(NamedTuple):
    """A range of a text's tokens. Those before `first_scored` are only its context."""

    start: int
    first_scored: int
    end: int


def _windows(num_tokens: int, length: int, stride: int) -> Iterator[_Window]:
    """Yield windows that score every token but the first, and in which the model reads at most `length` tokens.

    The first window scores all that it can, and each later one the next `stride` tokens.
    """
    first_scored = 1
    end = min(length + 1, num_tokens)  # A window's last token is scored but not read, so it may hold one more.
    while first_scored < num_tokens:
        yield _Window(max(end - length - 1, 0), first_scored, end)
        first_scored = end
        end = min(end + stride, num_tokens)


def _start_token(query: Query, renderer: Renderer) -> int:
    """Return the token after which a text's first token is scored."""
    if renderer.start_token_id is None:
        problem = "the model has no BOS or EOS token to start a text with; give prompt_token_ids"
        raise RowError(ErrorCode.UNSUPPORTED, query.input_field, problem)
    return renderer.start_token_id


def _totals(scores: Sequence[TokenScore], text: str | None) -> Columns:
    """Return the columns that sum up these tokens. `text` is what they spell, or None if they were given as ids."""
    total = math.fsum(score.logprob for score in scores)
    columns: Columns = {
        "loglikelihood": total,
        "scored_tokens": len(scores),
        "perplexity": perplexity_of(total, len(scores)),
    }
    if text:
        num_bytes = len(text.encode())
        columns |= {"scored_bytes": num_bytes, "bits_per_byte": bits_per_byte_of(total, num_bytes)}
    return columns


def _by_token(query: Query, prompts: list[Prompt], results: list[Reading], renderer: Renderer) -> Columns:
    """Return the columns that have an item for each scored token."""
    token_ids = [token for prompt in prompts for token in prompt.scored_ids]
    scores = [score for reading in results for score in reading.token_scores]
    columns: Columns = {"token_ids": token_ids, "logprobs": [score.logprob for score in scores]}
    if renderer.has_tokenizer:
        columns["tokens"] = list(map(renderer.spelling, token_ids))
    num_likeliest = query.settings.logprobs
    if num_likeliest:
        columns["top_logprobs"] = [likeliest_tokens(score, num_likeliest, renderer) for score in scores]
    return columns
