"""Decisions by the log-probability of each option's own text as the reply, and the scoring of text that they need."""

from itertools import chain, islice

import torch
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Decision, Reading, Readout, right_options, softmax
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer
from batchrun.runtime.scheduling.tree import common_prefix_length
from batchrun.runtime.transfers import Download, upload

_ROWS_AT_ONCE = 256  # This bounds the memory for logits, since a row has one for the whole vocabulary.


def score_from(prompt: Prompt, first_scored: int) -> None:
    """Mark the prompt's tokens from this index on to be scored. There must be one before them, and one of them."""
    prompt.scored_ids = prompt.token_ids[first_scored:]
    # A token's probability comes from the row before it, so the model need not run the last one.
    prompt.token_ids = prompt.token_ids[:-1]
    prompt.token_ends = prompt.token_ends[:-1]
    prompt.prefix_length = min(prompt.prefix_length, first_scored - 1)


def read_scores(network: Network, prompts: list[Prompt], rows: Tensor) -> Readout:
    """Launch the scoring of prompts that have been through `score_from`. `rows` is [scored tokens, hidden].

    Each reading has one logit, which is the total log-probability of its prompt's scored tokens.
    """
    scored_ids = list(chain.from_iterable(prompt.scored_ids for prompt in prompts))
    tokens = upload(scored_ids, rows.device)
    pieces = []
    for piece_rows, piece_tokens in zip(rows.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
        logprobs = network.logits(piece_rows).log_softmax(-1, dtype=torch.float32)
        pieces.append(logprobs.gather(1, piece_tokens[:, None])[:, 0])
    download = Download(logprobs=torch.cat(pieces))

    def wait() -> list[Reading]:
        token_logprobs = iter(download.wait()["logprobs"].tolist())
        totals = [sum(islice(token_logprobs, len(prompt.scored_ids))) for prompt in prompts]
        return [Reading([total]) for total in totals]

    return wait


class OptionTexts(Decision):
    """Each option is written as the model's reply in a prompt of its own, and the likeliest wins."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        examples = []
        for example in query.examples:
            right_index = right_options(example)[0]
            right_option = example.query.described_options[right_index]
            examples.append(FewShotExample(example.query, right_option))
        question_ids = renderer.text_prompt(query, reply="", shown=examples).token_ids
        prompts = [renderer.text_prompt(query, reply=option, shown=examples) for option in query.described_options]

        # Scoring starts where any option's tokens leave the question's, so that all sums are over the same text.
        shared_length = min(common_prefix_length(question_ids, prompt.token_ids) for prompt in prompts)
        shortest_length = min(len(prompt.token_ids) for prompt in prompts)
        first_scored = min(shared_length, shortest_length - 1)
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
