"""Estimates each strategy's cost in tokens per row from its rendered prompts, before `batchrun tune` runs any of them.

A strategy is one way to ask a question. A trial runs one strategy, and a contest holds the trials of one question.
The engine computes a prefix that several prompts share only once, so the estimates count it only once too.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from batchrun.core.errors import RowError
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.scheduling.tree import common_prefix_length
from batchrun.training.tune.halving import Contest
from batchrun.training.tune.trials import Trial

_TOKEN_BYTES = 4  # Prompts are handled here as bytes, with one int32 for each token id.


def estimate_costs(contests: list[Contest], renderer: Renderer) -> None:
    """Set each trial's `prompt_tokens`, and skip the trials whose prompts cannot be rendered for most rows."""
    by_strategy: dict[str, list[tuple[Contest, Trial]]] = defaultdict(list)
    for contest in contests:
        for trial in contest.live:
            by_strategy[trial.strategy.name].append((contest, trial))
    for contests_and_trials in by_strategy.values():
        prompts_by_trial = {}
        for contest, trial in contests_and_trials:
            try:
                prompts_by_trial[trial] = trial.sample_prompts(renderer)
            except RowError as error:
                contest.skip(trial, error.problem)
        _split_shared_cost(prompts_by_trial)


def skip_expensive(contest: Contest, max_cost: float) -> None:
    """Skip the trials that need more than `max_cost` times as many tokens as the task's original strategy."""
    for trial in list(contest.live):
        if trial.likely_tokens > max_cost * contest.own.likely_tokens:
            contest.skip(trial, f"{trial.likely_tokens:,.0f} tokens a row is more than --max-cost allows")


def _split_shared_cost(prompts_by_trial: dict[Trial, list[list[bytes]]]) -> None:
    """Set `prompt_tokens` for the trials that use the same strategy on different questions.

    Their prompts may share a prefix, such as the row's document. The saving is split in proportion to their costs.
    Each value of `prompts_by_trial` holds a list of prompts for each sampled row.
    """
    all_prompts: list[bytes] = []
    tokens_alone = {}
    for trial, prompts_by_row in prompts_by_trial.items():
        prompts = list(chain.from_iterable(prompts_by_row))
        tokens_alone[trial] = _distinct_tokens(prompts)
        all_prompts += prompts
    tokens_together = _distinct_tokens(all_prompts)
    fraction_computed = tokens_together / max(sum(tokens_alone.values()), 1)  # The sum is 0 if there are no trials.
    for trial, prompts_by_row in prompts_by_trial.items():
        # Leave out the first row, since it includes the one-off cost of the prefix that all rows share.
        tokens_of_further_rows = tokens_alone[trial] - _distinct_tokens(prompts_by_row[0])
        num_further_rows = max(len(prompts_by_row) - 1, 1)
        trial.prompt_tokens = fraction_computed * tokens_of_further_rows / num_further_rows


def _distinct_tokens(prompts: Iterable[bytes]) -> int:
    """Count the tokens that the engine computes for these prompts.

    A shared prefix counts once. A prompt's last token is never shared, since its logits are needed.
    """
    total = 0
    previous = b""
    # After sorting, a prompt's longest common prefix with any earlier prompt is the one with its predecessor.
    for prompt in sorted(prompts):
        shared_bytes = common_prefix_length(previous[:-_TOKEN_BYTES], prompt[:-_TOKEN_BYTES])
        total += len(prompt) // _TOKEN_BYTES - shared_bytes // _TOKEN_BYTES
        previous = prompt
    return total
