"""Makes a decision by scoring each option's full text as the model's reply.

An option's score is the sum of its tokens' log-probabilities. `score_from` and `read_scores` can score any text.
"""

from itertools import chain, islice

import torch
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.verdicts import softmax
from batchrun.runtime.kinds.kind import Columns, Decision, Reading, Readout, right_options
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer
from batchrun.runtime.scheduling.tree import common_prefix_length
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


def read_scores(network: Network, prompts: list[Prompt], rows: Tensor) -> Readout:
    """Start scoring prompts prepared by `score_from` on the device, and return a function that waits for the scores.

    `rows` holds the final hidden states that predict the scored tokens: [scored tokens, hidden]. In each returned
    Reading, `logits` has a single value, the total log-probability of the prompt's scored tokens.
    """
    scored_ids = list(chain.from_iterable(prompt.scored_ids for prompt in prompts))
    tokens = upload(scored_ids, rows.device)
    batch_logprobs = []
    for batch_rows, batch_tokens in zip(rows.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
        logprobs = network.logits(batch_rows).log_softmax(-1, dtype=torch.float32)
        batch_logprobs.append(logprobs.gather(1, batch_tokens[:, None])[:, 0])
    download = Download(logprobs=torch.cat(batch_logprobs))

    def wait() -> list[Reading]:
        token_logprobs = iter(download.wait()["logprobs"].tolist())
        # Each prompt consumes its own tokens' values from the shared iterator.
        totals = [sum(islice(token_logprobs, len(prompt.scored_ids))) for prompt in prompts]
        return [Reading([total]) for total in totals]

    return wait


class OptionTexts(Decision):
    """Runs one prompt per option, with that option as the model's reply, and picks the most likely."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        examples = []
        for example in query.examples:
            right_index = right_options(example)[0]
            right_option = example.query.described_options[right_index]
            examples.append(FewShotExample(example.query, right_option))
        question_ids = renderer.text_prompt(query, reply="", shown=examples).token_ids
        prompts = [renderer.text_prompt(query, reply=option, shown=examples) for option in query.described_options]

        # An option's first token may merge with the question's last. So score all options from the earliest position
        # at which any prompt differs from the bare question, which keeps their sums comparable.
        shared_length = min(common_prefix_length(question_ids, prompt.token_ids) for prompt in prompts)
        shortest_length = min(len(prompt.token_ids) for prompt in prompts)
        first_scored = min(shared_length, shortest_length - 1)  # Every option needs at least one scored token.
        if first_scored < 1:
            raise RowError(ErrorCode.BAD_FIELD, "question", "it leaves no token before the options; give more text")
        for prompt in prompts:
            score_from(prompt, first_scored)
        return prompts

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        return read_scores(network, prompts, rows)

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        totals = [reading.logits[0] for reading in readings]
        per_character = [total / len(option) for total, option in zip(totals, query.described_options, strict=True)]
        return {
            "logits": totals,
            "scores": totals,
            "normalized_scores": per_character,
            "probabilities": softmax(totals),
        }
