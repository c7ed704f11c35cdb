"""Runs successive halving among one question's strategies: after each round, those that fall behind are dropped.

A strategy is one way to ask the question. The task's "own" strategy is the one that it had before tuning. A trial runs
one strategy on gold rows, whose correct answers are known. Each trial is scored in several variants: unchanged, with a
batch prior (a correction for bias towards some options), and with linear probes. `tuner.py` drives the rounds.

A probe on an encoder's embeddings costs next to nothing, so it is scored on all rows first, and sets the mark to beat.
"""

from pathlib import Path

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.core.requests import Answer
from batchrun.jobs.job import Job
from batchrun.quality import tuning
from batchrun.quality.metrics import interval
from batchrun.quality.tuning import Compared, Score
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.probes import Embeddings, probe_on_embeddings
from batchrun.training.tune.strategies import encoder_strategy, strategies_for
from batchrun.training.tune.trials import Trial
from batchrun.training.tune.variants import WITH_PROBE, Entrant, FittedProbe, Variant, scored_variant

# In each round, a strategy gets between half and 8 times as many rows as the task's own strategy.
_MIN_ROW_RATIO = 0.5
_MAX_ROW_RATIO = 8


class Contest:
    """The competing strategies of one question. `live` holds the trials that are still in it."""

    def __init__(self, job: Job, rows: GoldRows, compared: Compared, embeddings: Embeddings | None) -> None:
        """Score the probe on the embeddings, if there are any. `finish` writes the results into `compared`."""
        self.rows = rows
        self.live: list[Trial] = []
        self._job = job
        self._embeddings = embeddings
        self._settled: list[Variant] = []  # These were scored on all rows at once.
        self._incumbent: Entrant | None = None  # What the task does now, which stays unless it is beaten.
        self._dropped: list[Trial] = []
        self._skipped: list[Score] = []
        self._compared = compared
        if embeddings:
            probe, probabilities = probe_on_embeddings(rows, embeddings)
            entrant = Entrant(job, rows, encoder_strategy(rows))
            self._settled.append(
                scored_variant(entrant, WITH_PROBE, probabilities, num_rows=len(rows), tokens=0, layers=0, probe=probe)
            )

    @property
    def can_be_won(self) -> bool:
        """Whether a language model could do better than what has been scored so far."""
        return not any(variant.is_correct.all() for variant in self._settled)

    def add_trials(self, depths: tuple[int, ...], examples_file: Path) -> None:
        """Create a trial for each strategy of the language model.

        Linear probes are tried after each number of layers in `depths`. Few-shot examples go to `examples_file`.
        """
        for strategy in strategies_for(self._job, self.rows, examples_file):
            try:
                self.live.append(Trial(self._job, self.rows, strategy, depths, self._embeddings))
            except Refusal as error:
                is_own_strategy = not self.live  # The task's own strategy always comes first.
                if is_own_strategy:
                    raise
                self._skipped.append(Score(strategy.name, note=f"not tried: {error}"))
        self.own = self.live[0]
        self._incumbent = self.own

    def add_default(self, variant: Variant) -> None:
        """Add the strategy that a run would choose for the task as it is."""
        self._settled.append(variant)
        self._incumbent = variant.trial

    @property
    def is_running(self) -> bool:
        """Whether a trial that is still in the contest has rows left to answer."""
        return any(len(trial.answers) < len(self.rows) for trial in self.live)

    def num_rows_for(self, trial: Trial, num_own_rows: int) -> int:
        """Return how many rows a trial should have answered once the task's own strategy has answered `num_own_rows`.

        All trials get about the same number of tokens, so a cheap one answers more rows and soon sets a score to beat.
        """
        row_ratio = self.own.likely_tokens / trial.likely_tokens
        clamped_ratio = min(max(row_ratio, _MIN_ROW_RATIO), _MAX_ROW_RATIO)
        return round(num_own_rows * clamped_ratio)

    def skip(self, trial: Trial, reason: str) -> None:
        """Remove a trial before it starts. Raise Refusal if it is the task's own, which the others are compared to."""
        if trial is self.own:
            raise Refusal(f"the question '{self.rows.question_id}' fails on most gold rows: {reason}")
        self.live.remove(trial)
        self._skipped.append(Score(trial.strategy.name, note=f"not tried: {reason}"))

    def judge(self, num_layers: int) -> None:
        """Score the trials after a round, and drop each trial whose variants all trail the leader significantly."""
        for trial in self.live:
            trial.judge(num_layers)
        if not self.is_running:
            return
        ranked = sorted(self._live_variants(), key=_rank)
        leader = ranked[0]
        kept = set()
        # A probe improves with more training rows, so keep the trial with the best probe however far behind it is.
        on_states = [variant for variant in ranked if variant.probe and variant.probe.depth]
        if on_states:
            kept.add(on_states[0].trial)
        for variant in ranked:
            # An expensive variant is dropped on weaker evidence. The task's own strategy never counts as expensive.
            is_expensive = variant.trial is not self._incumbent and variant.cost >= 2 * leader.cost
            if not tuning.is_poor(variant.is_correct, leader.is_correct, is_expensive, self.rows.weights):
                kept.add(variant.trial)
        self._dropped += [trial for trial in self.live if trial not in kept]
        self.live = [trial for trial in self.live if trial in kept]

    def finish(self) -> Variant:
        """Write the results into `compared`, and return the winning variant."""
        # `tuning.best` takes the incumbent first. The sort is stable, so its unchanged variant stays before its others.
        variants = sorted(self._live_variants(), key=lambda variant: variant.trial is not self._incumbent)
        winner_index = tuning.best(
            [variant.is_correct for variant in variants],
            [variant.cost for variant in variants],
            has_own=variants[0].trial is self._incumbent,
            merits=[variant.score.merit for variant in variants],
            weights=self.rows.weights,
        )
        winner = variants[winner_index]
        compared = self._compared
        compared.ways = self._scores() + self._skipped  # The report calls a strategy a "way".
        compared.chosen = winner.score.name
        compared.majority = self.rows.majority
        if not self.can_be_won and self._incumbent is None:
            self._add_note("The encoder is right on every row, so no language model was tried.")
        if winner.probe and winner.probe.depth and not self.rows.is_multi_label:
            self._note_unlearned_options(winner.probe)
        return winner

    def _live_variants(self) -> list[Variant]:
        return self._settled + [variant for trial in self.live for variant in trial.variants]

    def _scores(self) -> list[Score]:
        """Return the scores of all variants that ran, with notes, sorted by most rows and then by merit."""
        scores = [variant.score for variant in self._settled]
        for trial in (*self.live, *self._dropped):
            notes = []
            if trial in self._dropped:
                notes.append("dropped")
            num_errors = sum(not isinstance(outcome, Answer) for outcome in trial.answers)
            if num_errors:
                notes.append(f"{num_errors:,} error rows")
            for variant in trial.variants:
                variant.score.note = "; ".join(notes)
                scores.append(variant.score)
        return sorted(scores, key=lambda score: (-score.rows, -score.merit))

    def _note_unlearned_options(self, probe: FittedProbe) -> None:
        """Add a note that lists the options that were never the correct answer in the probe's training rows."""
        learned = np.concatenate([self.rows.graded[index].gold for index in probe.row_indices])
        options = self.rows.queries[0].choices or ()
        unlearned = [option for index, option in enumerate(options) if index not in learned]
        if unlearned:
            self._add_note(f"The head had no gold row of these, so it will not give them: {', '.join(unlearned)}")

    def _add_note(self, note: str) -> None:
        self._compared.note = f"{self._compared.note} {note}".strip()


def _rank(variant: Variant) -> tuple[float, float]:
    """Return a sort key: the highest lower bound of the merit's 95% interval comes first, then the lowest cost."""
    score = variant.score
    lower_bound, _ = interval(score.merit * score.rows, max(score.rows, 1))
    return -lower_bound, variant.cost
