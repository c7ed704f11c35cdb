"""A decision by the log-probability of each option's own tokens, as the reply."""

from itertools import islice

import torch
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Decision, Reading, Readout, right_options, softmax
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Prompt, Renderer, Shown
from batchrun.runtime.scheduling.tree import common_length
from batchrun.runtime.transfers import Download, upload

_ROWS_AT_ONCE = 256


class OptionTexts(Decision):
    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        """Scoring starts where any option's tokens leave the question's, so all sums are over the same text."""
        shown = [Shown(each.query, each.query.described_options[right_options(each)[0]]) for each in query.examples]
        asked = renderer.text_prompt(query, reply="", shown=shown).token_ids
        prompts = [renderer.text_prompt(query, reply=option, shown=shown) for option in query.described_options]
        cut = min(min(common_length(asked, each.token_ids), len(each.token_ids) - 1) for each in prompts)
        if cut < 1:
            raise RowError(ErrorCode.BAD_FIELD, "question", "it leaves no token before the options; give more text")
        for prompt in prompts:
            prompt.scored_ids, prompt.token_ids = prompt.token_ids[cut:], prompt.token_ids[:-1]
            prompt.token_ends, prompt.prefix_length = prompt.token_ends[:-1], min(prompt.prefix_length, cut - 1)
        return prompts

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        tokens, pieces = upload([token for each in prompts for token in each.scored_ids], rows.device), []
        for some_rows, some_tokens in zip(rows.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
            logprobs = network.logits(some_rows).log_softmax(-1, dtype=torch.float32)
            pieces.append(logprobs.gather(1, some_tokens[:, None])[:, 0])
        download = Download(logprobs=torch.cat(pieces))

        def wait() -> list[Reading]:
            logprobs = iter(download.wait()["logprobs"].tolist())
            return [Reading([sum(islice(logprobs, len(each.scored_ids)))]) for each in prompts]

        return wait

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        sums = [each.logits[0] for each in readings]
        per_character = [total / len(choice) for total, choice in zip(sums, query.described_options, strict=True)]
        return {"logits": sums, "scores": sums, "normalized_scores": per_character, "probabilities": softmax(sums)}
