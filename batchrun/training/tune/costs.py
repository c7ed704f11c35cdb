"""Estimates from their prompts how many tokens the strategies take for a row, before any of them runs.

A strategy is one way to ask a question. A trial runs one strategy, and a contest holds the trials of one question.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from batchrun.core.errors import RowError
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.scheduling.tree import common_prefix_length
from batchrun.training.tune.halving import Contest
from batchrun.training.tune.trials import Trial

_TOKEN_BYTES = 4  # A prompt is its token ids as int32.


def estimate_costs(contests: list[Contest], renderer: Renderer) -> None:
    """Set each trial's `prompt_tokens`, and skip those whose prompts fail on most rows."""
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
    """Skip the trials that take more than `max_cost` times the tokens of the task's own strategy."""
    for trial in list(contest.live):
        if trial.likely_tokens > max_cost * contest.own.likely_tokens:
            contest.skip(trial, f"{trial.likely_tokens:,.0f} tokens a row is more than --max-cost allows")


def _split_shared_cost(prompts_by_trial: dict[Trial, list[list[bytes]]]) -> None:
    """Set the `prompt_tokens` of questions that are asked in one way. They split the cost of what they share."""
    all_prompts: list[bytes] = []
    tokens_alone = {}
    for trial, prompts_by_row in prompts_by_trial.items():
        prompts = list(chain.from_iterable(prompts_by_row))
        tokens_alone[trial] = _distinct_tokens(prompts)
        all_prompts += prompts
    share_paid = _distinct_tokens(all_prompts) / max(sum(tokens_alone.values()), 1)
    for trial, prompts_by_row in prompts_by_trial.items():
        # The first row pays for what all rows share.
        tokens_of_further_rows = tokens_alone[trial] - _distinct_tokens(prompts_by_row[0])
        num_further_rows = max(len(prompts_by_row) - 1, 1)
        trial.prompt_tokens = share_paid * tokens_of_further_rows / num_further_rows


def _distinct_tokens(prompts: Iterable[bytes]) -> int:
    """Count the tokens as the radix tree computes them: a common prefix once, and each prompt's last token apart."""
    total = 0
    previous = b""
    for prompt in sorted(prompts):
        shared_bytes = common_prefix_length(previous[:-_TOKEN_BYTES], prompt[:-_TOKEN_BYTES])
        total += len(prompt) // _TOKEN_BYTES - shared_bytes // _TOKEN_BYTES
        previous = prompt
    return total
