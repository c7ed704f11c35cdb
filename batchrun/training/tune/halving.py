"""Runs successive halving among one question's strategies: after each round, those that fall behind are dropped.

A strategy is one way to ask the question. The task's "own" strategy is the one that it had before tuning. A trial runs
one strategy on gold rows, whose correct answers are known. Each trial is scored in up to three variants: unchanged,
with a batch prior (a correction for bias towards some options), and with a linear probe. `tuner.py` drives the rounds.
"""

from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.core.requests import Answer
from batchrun.jobs.job import Job
from batchrun.quality import tuning
from batchrun.quality.tuning import Compared, Score
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.strategies import strategies_for
from batchrun.training.tune.trials import Trial, TrialProbe, Variant

# In each round, a strategy gets between half and 8 times as many rows as the task's own strategy.
_MIN_ROW_RATIO = 0.5
_MAX_ROW_RATIO = 8


class Contest:
    """The competing trials of one question. `live` holds those still competing, initially with the task's own first."""

    def __init__(
        self, job: Job, rows: GoldRows, compared: Compared, *, depths: tuple[int, ...], examples_file: Path
    ) -> None:
        """Create a trial for each strategy.

        `finish` writes the results into `compared`. Linear probes are tried after each number of layers in `depths`.
        Few-shot examples are written to `examples_file`.
        """
        self.rows = rows
        self.live: list[Trial] = []
        self._dropped: list[Trial] = []
        self._skipped: list[Score] = []
        self._compared = compared
        for strategy in strategies_for(job, rows, examples_file):
            try:
                self.live.append(Trial(job, rows, strategy, depths))
            except Refusal as error:
                is_own_strategy = not self.live  # The task's own strategy always comes first.
                if is_own_strategy:
                    raise
                self._skipped.append(Score(strategy.name, note=f"not tried: {error}"))
        self.own = self.live[0]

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
        best_with_probe = next((variant for variant in ranked if variant.probe is not None), None)
        if best_with_probe is not None:
            kept.add(best_with_probe.trial)
        for variant in ranked:
            # An expensive variant is dropped on weaker evidence. The task's own strategy never counts as expensive.
            is_expensive = variant.trial is not self.own and variant.cost >= 2 * leader.cost
            if not tuning.is_poor(variant.is_correct, leader.is_correct, is_expensive):
                kept.add(variant.trial)
        self._dropped += [trial for trial in self.live if trial not in kept]
        self.live = [trial for trial in self.live if trial in kept]

    def finish(self) -> Variant:
        """Write the results into `compared`, and return the winning variant."""
        variants = self._live_variants()
        winner_index = tuning.best(
            [variant.is_correct for variant in variants],
            [variant.cost for variant in variants],
            has_own=self.own in self.live,
        )
        winner = variants[winner_index]
        compared = self._compared
        compared.ways = self._scores() + self._skipped  # The report calls a strategy a "way".
        compared.chosen = winner.score.name
        compared.majority = self.rows.majority
        if winner.probe is not None and not self.rows.is_multi_label:
            self._note_unlearned_options(winner.probe)
        return winner

    def _live_variants(self) -> list[Variant]:
        return [variant for trial in self.live for variant in trial.variants]

    def _scores(self) -> list[Score]:
        """Return the scores of all variants that ran, with notes, sorted by most rows and then by best accuracy."""
        scores = []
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
        return sorted(scores, key=lambda score: (-score.rows, -(score.accuracy or 0)))

    def _note_unlearned_options(self, probe: TrialProbe) -> None:
        """Add a note that lists the options that were never the correct answer in the probe's training rows."""
        learned = {int(self.rows.graded[index].gold[0]) for index in probe.row_indices}
        options = self.rows.queries[0].choices or ()
        unlearned = [option for index, option in enumerate(options) if index not in learned]
        if unlearned:
            note = f"The head had no gold row of these, so it will not give them: {', '.join(unlearned)}"
            self._compared.note = f"{self._compared.note} {note}".strip()


def _rank(variant: Variant) -> tuple[float, float]:
    """Return a sort key: the highest lower bound of the accuracy's 95% interval comes first, then the lowest cost."""
    lower_bound = variant.score.interval[0] if variant.score.interval else 0
    return -lower_bound, variant.cost
