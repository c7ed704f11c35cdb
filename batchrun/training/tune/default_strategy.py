"""Scores the strategy that a run would choose without gold rows, so that `batchrun tune` does not write a worse one.

It competes only where gold rows are few. With more of them a linear probe does better, and choosing is not cheap.
"""

import numpy as np

from batchrun.jobs.job import Job
from batchrun.jobs.strategy.policy import Chooser
from batchrun.jobs.strategy.sample import Sample
from batchrun.jobs.strategy.strategies import Ask, choose_together
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.strategies import Strategy, task_of
from batchrun.training.tune.variants import PLAIN, Entrant, Variant, scored_variant

NAME = "chosen by each run"
_MAX_GOLD_ROWS = 100


def default_variant(job: Job, rows: GoldRows, ask: Ask, num_layers: int) -> Variant | None:
    """Return the variant that leaves the question as it is, or None if a run would not choose or it is not tried."""
    if len(rows) > _MAX_GOLD_ROWS or not all(query.strategy_key for query in rows.queries):
        return None
    sample = Sample(rows.queries)
    chooser = Chooser(sample, num_questions=len(task_of(job).questions))
    choose_together([chooser], ask)
    strategy = chooser.strategy()
    scorers = [strategy.scorer_for(document) for document in sample.documents]
    answers = {index: sample.take_answer(index, scorer) for index, scorer in enumerate(scorers)}
    probabilities = {index: np.array(answer.probabilities) for index, answer in answers.items() if answer}
    computed_tokens = [answer.prompt_tokens - answer.reused_tokens for answer in answers.values() if answer]
    entrant = Entrant(job, rows, Strategy(NAME, rows.question))
    tokens = sum(computed_tokens) / len(rows)
    return scored_variant(entrant, PLAIN, probabilities, num_rows=len(rows), tokens=tokens, layers=num_layers)
