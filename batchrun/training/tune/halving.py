"""Runs successive halving among one question's strategies: those that fall behind get no further rows.

A strategy is one way to ask the question, and the task's own is the one that it has before tuning. A trial runs one
strategy on rows with known answers. It is scored in several variants: as it is, with a batch prior, and with a linear
probe. `tuner.py` drives the rounds.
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

# The bounds on how many rows a strategy gets in a round, for each row of the task's own.
_MIN_PACE = 0.5
_MAX_PACE = 8


class Contest:
    """The trials of one question. That of the task's own strategy starts first in `live`."""

    def __init__(
        self, job: Job, rows: GoldRows, compared: Compared, *, depths: tuple[int, ...], examples_file: Path
    ) -> None:
        """`compared` is filled in at the end. Probes are tried at `depths`, and few-shot examples go to that file."""
        self.rows = rows
        self.live: list[Trial] = []
        self._dropped: list[Trial] = []
        self._skipped: list[Score] = []
        self._compared = compared
        for strategy in strategies_for(job, rows, examples_file):
            try:
                self.live.append(Trial(job, rows, strategy, depths))
            except Refusal as error:
                is_own_strategy = not self.live
                if is_own_strategy:
                    raise
                self._skipped.append(Score(strategy.name, note=f"not tried: {error}"))
        self.own = self.live[0]

    @property
    def is_running(self) -> bool:
        """Whether a trial that is still in the contest has rows left to answer."""
        return any(len(trial.answers) < len(self.rows) for trial in self.live)

    def num_rows_for(self, trial: Trial, num_own_rows: int) -> int:
        """Return how many rows a trial gets, where the task's own strategy gets `num_own_rows`.

        All get about as many tokens, so a cheap strategy soon sets the mark.
        """
        pace = self.own.likely_tokens / trial.likely_tokens
        bounded_pace = min(max(pace, _MIN_PACE), _MAX_PACE)
        return round(num_own_rows * bounded_pace)

    def skip(self, trial: Trial, reason: str) -> None:
        """Take a trial out before it starts. If it is the task's own strategy, nothing can be compared."""
        if trial is self.own:
            raise Refusal(f"the question '{self.rows.question_id}' fails on most gold rows: {reason}")
        self.live.remove(trial)
        self._skipped.append(Score(trial.strategy.name, note=f"not tried: {reason}"))

    def judge(self, num_layers: int) -> None:
        """Score the trials after a round, and drop those of which no variant is near the leader."""
        for trial in self.live:
            trial.judge(num_layers)
        if not self.is_running:
            return
        ranked = sorted(self._live_variants(), key=_rank)
        leader = ranked[0]
        kept = set()
        # A probe gains from every further row, so the best one goes on however far behind it is.
        best_with_probe = next((variant for variant in ranked if variant.probe is not None), None)
        if best_with_probe is not None:
            kept.add(best_with_probe.trial)
        for variant in ranked:
            is_expensive = variant.trial is not self.own and variant.cost >= 2 * leader.cost
            if not tuning.is_poor(variant.is_correct, leader.is_correct, is_expensive):
                kept.add(variant.trial)
        self._dropped += [trial for trial in self.live if trial not in kept]
        self.live = [trial for trial in self.live if trial in kept]

    def finish(self) -> Variant:
        """Fill in the comparison, and return the winner."""
        variants = self._live_variants()
        winner_index = tuning.best(
            [variant.is_correct for variant in variants],
            [variant.cost for variant in variants],
            has_own=self.own in self.live,
        )
        winner = variants[winner_index]
        compared = self._compared
        compared.ways = self._scores() + self._skipped
        compared.chosen = winner.score.name
        compared.majority = self.rows.majority
        if winner.probe is not None and not self.rows.is_multi_label:
            self._note_unlearned_options(winner.probe)
        return winner

    def _live_variants(self) -> list[Variant]:
        return [variant for trial in self.live for variant in trial.variants]

    def _scores(self) -> list[Score]:
        """Return the scores of all variants that ran, with their notes. Those that got furthest come first."""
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
        """Add a note of the options that are the answer to none of the rows that the probe was fitted on."""
        learned = {int(self.rows.graded[index].gold[0]) for index in probe.row_indices}
        options = self.rows.queries[0].choices or ()
        unlearned = [option for index, option in enumerate(options) if index not in learned]
        if unlearned:
            note = f"The head had no gold row of these, so it will not give them: {', '.join(unlearned)}"
            self._compared.note = f"{self._compared.note} {note}".strip()


def _rank(variant: Variant) -> tuple[float, float]:
    """Sort by the lower bound of the accuracy, the best first, and then by cost."""
    lower_bound = variant.score.interval[0] if variant.score.interval else 0
    return -lower_bound, variant.cost
