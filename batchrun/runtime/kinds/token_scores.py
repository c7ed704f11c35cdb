"""Scores given tokens: how likely the model finds each of a prompt's own last tokens, after those before it.

A kind of request marks those tokens with `score_from`. Either engine then gives it a `Reading` with a `TokenScore` for
each of them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchrun.core.settings.checks import MOST_LOGPROBS
from batchrun.runtime.kernels.greedy import best_tokens
from batchrun.runtime.kinds.kind import TokenScore
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.transfers import Download, upload

_ROWS_AT_ONCE = 256  # This limits memory use, since each row expands to one logit per vocabulary entry.


def score_from(prompt: Prompt, first_scored: int) -> None:
    """Mark the tokens from index `first_scored` on for scoring. It must be at least 1, and below the prompt length."""
    prompt.scored_ids = prompt.token_ids[first_scored:]
    # Each token is predicted from the position before it, so the model does not need to run the last token.
    prompt.token_ids = prompt.token_ids[:-1]
    prompt.token_ends = prompt.token_ends[:-1]
    # The position that predicts the first scored token must not count as part of the document prefix.
    prompt.prefix_length = min(prompt.prefix_length, first_scored - 1)


def score_tokens(
    network: Network, rows: Tensor, token_ids: list[int], with_ranks: bool
) -> Callable[[], list[TokenScore]]:
    """Start scoring a token for each of the network's output rows, and return a function that waits for the scores.

    `with_ranks` also gives each token's rank, and the MOST_LOGPROBS likeliest tokens at its position.
    """
    tokens = upload(token_ids, rows.device)
    chunks: dict[str, list[Tensor]] = defaultdict(list)
    for chunk_rows, chunk_tokens in zip(rows.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
        for name, values in _measure(network.logits(chunk_rows), chunk_tokens, with_ranks).items():
            chunks[name].append(values)
    download = Download(**{name: torch.cat(values) for name, values in chunks.items()})

    def wait() -> list[TokenScore]:
        columns = [array.tolist() for array in download.wait().values()]
        return [TokenScore(*values) for values in zip(*columns, strict=True)]

    return wait


def _measure(logits: Tensor, tokens: Tensor, with_ranks: bool) -> dict[str, Tensor]:
    """Return a tensor for each field of `TokenScore`, in the order of those fields."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    token_logprobs = logprobs.gather(1, tokens[:, None])
    _, likeliest_tokens = best_tokens(logits)
    fields = {"logprob": token_logprobs[:, 0], "is_greedy": likeliest_tokens == tokens}
    if with_ranks:
        # The order of ties in `topk` depends on k. A fixed k keeps a row's result independent of the other rows.
        top = logprobs.topk(min(MOST_LOGPROBS, logprobs.shape[1]))
        fields["rank"] = 1 + (logprobs > token_logprobs).sum(-1)
        fields["top_ids"] = top.indices
        fields["top_logprobs"] = top.values
    return fields


def likeliest_tokens(score: TokenScore, count: int, renderer: Renderer) -> list[dict[str, Any]]:
    """Return the `count` likeliest tokens at a scored position, as the column `top_logprobs` lists them."""
    pairs = zip(score.top_ids[:count], score.top_logprobs[:count], strict=True)
    return [{"token_id": token, "token": renderer.spelling(token), "logprob": logprob} for token, logprob in pairs]
