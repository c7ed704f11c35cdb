"""Decides when to speculate and how many draft tokens to verify, from measured step times and acceptance rates.

Each draft token adds one row (one computed token) to a forward pass, or "step". An extra row is nearly free in a small
batch, where the time goes into reading the weights, but not in a large one. So the pacer fits step time against the
number of rows. A token is drafted only if its chance of acceptance, divided by the time that its row adds, is at least
the current throughput in tokens per second.

The pacer also keeps a credit in seconds: the time that drafting has saved, minus the time that it has wasted, plus a
small allowance for trying. Drafting pauses while the credit is negative, so a poor drafter costs little.

A drafter's own probabilities may be too high or too low. To calibrate them, the pacer sorts them into bins, and records
how often the tokens in each bin were accepted.
"""

from dataclasses import dataclass

from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import NUM_BINS, Draft, probability_bin

# The factor by which the weight of older measurements shrinks at each step.
_DECAY = 0.95
# The prior for the time per row is the one measured in prefill. In the fit, it weighs as much as measurements whose
# sum of squared row deviations (`_StepCosts.spread`) has this value.
_PRIOR_SPREAD = 50.0
# A floor against noisy fits. The time per row is at least this fraction of its prior, and the time of a step is at
# least this fraction of the mean.
_MIN_ESTIMATE_FRACTION = 0.25
# A shorter prefill is counted as having this number of rows, since its time is mostly fixed overhead.
_MIN_PREFILL_ROWS = 32

# Each calibration bin starts with this number of both expected and accepted tokens, so its factor starts at 1.
_PRIOR_PROBABILITY_SUM = 4.0
# The sums of a calibration bin decay so that they cover roughly this number of expected acceptances.
_CALIBRATION_WINDOW = 200

# Drafting stops once per-row arithmetic and the drafter take this fraction of a step's time, as it would save little.
_MAX_BUSY_FRACTION = 0.5
# The fraction of the job's time that unsuccessful drafting may waste.
_ALLOWANCE = 0.01
# The cap on the credit, in plain steps. Acceptance comes in bursts, so some savings are kept to cover a bad stretch.
_MAX_CREDIT_STEPS = 8
# The approximate number of steps in the moving average of the drafter's time.
_DRAFTER_COST_WINDOW = 4
# That average also shrinks by this factor in every step, so that a drafter paused for being slow is eventually retried.
_DRAFTER_COST_DECAY = 0.99


@dataclass
class _StepCosts:
    """A weighted least-squares fit of step time against rows, over recent steps with a similar batch size."""

    total_weight: float = 0.0
    mean_rows: float = 0.0
    mean_seconds: float = 0.0
    spread: float = 0.0  # The weighted sum of the squared deviations of rows.
    covariance: float = 0.0  # The weighted sum of (deviation of rows) * (deviation of seconds).

    def add(self, rows: int, seconds: float) -> None:
        """Add one step to the fit, using Welford's update with decaying weights."""
        self.total_weight = _DECAY * self.total_weight + 1
        row_deviation = rows - self.mean_rows
        self.mean_rows += row_deviation / self.total_weight
        self.mean_seconds += (seconds - self.mean_seconds) / self.total_weight
        self.spread = _DECAY * self.spread + row_deviation * (rows - self.mean_rows)
        self.covariance = _DECAY * self.covariance + row_deviation * (seconds - self.mean_seconds)

    def seconds_per_row(self, prior: float) -> float:
        """Return the line's slope, pulled towards `prior` while the measured steps have had similar row counts."""
        slope = (self.covariance + _PRIOR_SPREAD * prior) / (self.spread + _PRIOR_SPREAD)
        return max(slope, prior * _MIN_ESTIMATE_FRACTION)

    def step_seconds(self, rows: int, prior: float) -> float:
        """Predict the time of a step with `rows` rows. `prior` is passed to `seconds_per_row`."""
        on_line = self.mean_seconds + (rows - self.mean_rows) * self.seconds_per_row(prior)
        return max(on_line, self.mean_seconds * _MIN_ESTIMATE_FRACTION)


class Pacer:
    """Sizes drafts of up to `most_nodes` tokens. If `is_fixed`, it always asks for that many, whatever they cost.

    In its methods, `batch` is the number of sequences that decode in the step.
    """

    def __init__(self, most_nodes: int, is_fixed: bool) -> None:
        self._most_nodes = most_nodes
        self._is_fixed = is_fixed
        # There is one fit for each `batch.bit_length()`, so batch sizes 4 to 7 share one, 8 to 15 the next, and so on.
        self._costs: dict[int, _StepCosts] = {}
        # Prefill is compute-bound, so its time per row measures the arithmetic that one row needs.
        self._prefill_row_seconds: float | None = None

        # For each calibration bin, these are decaying sums of the drafter's probabilities and of the accepted tokens.
        self._probability_sums = [_PRIOR_PROBABILITY_SUM] * NUM_BINS
        self._accepted_sums = [_PRIOR_PROBABILITY_SUM] * NUM_BINS

        self._speedup = 1.0  # A moving average of the throughput with drafts, relative to that without.
        self._drafter_seconds = 0.0  # A moving average of the drafter's time per step.
        self._credit_seconds = 0.0

    def wants_drafts(self, batch: int) -> bool:
        """Return whether the coming step should have drafts. Call it once before each step."""
        if not batch:
            return False
        if self._is_fixed:
            return True

        self._drafter_seconds *= _DRAFTER_COST_DECAY
        costs = self._costs.get(batch.bit_length())
        row_seconds = self._prefill_row_seconds
        if costs is None or row_seconds is None:  # There are no measurements to decide by yet.
            return False
        if self._credit_seconds < 0:
            return False
        busy_seconds = batch * row_seconds + self._drafter_seconds
        return busy_seconds < _MAX_BUSY_FRACTION * costs.step_seconds(batch, row_seconds)

    def new_draft(self, batch: int, room: int) -> Draft:
        """Return an empty draft for a sequence that can hold up to `room` draft tokens."""
        size = min(self._most_nodes, room)
        if self._is_fixed:
            return Draft(size)

        costs = self._costs[batch.bit_length()]
        prior = self._prefill_row_seconds or 0.0
        # This is the number of tokens that the batch produces in the time that one more row takes. A draft token is
        # worth verifying only if its chance of acceptance is at least as large.
        break_even = self._speedup * batch * costs.seconds_per_row(prior) / costs.step_seconds(batch, prior)
        calibration = [
            accepted / expected for accepted, expected in zip(self._accepted_sums, self._probability_sums, strict=True)
        ]
        return Draft(size, least_accept_chance=break_even, calibration=calibration)

    def note_verdict(self, draft: Draft, accepted: list[int]) -> None:
        """Update the calibration from a verified draft. A node was tested only if its parent was accepted."""
        reached = {ROOT, *accepted}
        for index, node in enumerate(draft.nodes):
            if node.parent not in reached:
                continue
            bin_index = probability_bin(node.probability)
            decay = 1 - node.probability / _CALIBRATION_WINDOW
            num_accepted = 1 if index in reached else 0
            self._probability_sums[bin_index] = decay * self._probability_sums[bin_index] + node.probability
            self._accepted_sums[bin_index] = decay * self._accepted_sums[bin_index] + num_accepted

    def note_prefill(self, rows: int, seconds: float) -> None:
        """Record a step that included prefill.

        Only the lowest time per row so far is kept, because fixed overhead inflates it in short steps.
        """
        row_seconds = seconds / max(rows, _MIN_PREFILL_ROWS)
        lowest_so_far = self._prefill_row_seconds or row_seconds
        self._prefill_row_seconds = min(lowest_so_far, row_seconds)
        self._credit_seconds += _ALLOWANCE * seconds

    def note_step(self, batch: int, rows: int, seconds: float) -> None:
        """Record a step that only decoded. `seconds` leaves out the drafter's time."""
        costs = self._costs.setdefault(batch.bit_length(), _StepCosts())
        costs.add(rows, seconds)
        self._credit_seconds += _ALLOWANCE * seconds

    def note_gain(self, batch: int, tokens: int, seconds: float, drafter_seconds: float) -> None:
        """Record a step with drafts that produced `tokens` tokens in `seconds`, including `drafter_seconds`."""
        if self._is_fixed:
            return
        costs = self._costs[batch.bit_length()]
        plain_step_seconds = costs.step_seconds(batch, prior=self._prefill_row_seconds or 0.0)
        seconds_without_drafts = tokens / batch * plain_step_seconds

        credit_seconds = self._credit_seconds + seconds_without_drafts - seconds
        self._credit_seconds = min(credit_seconds, _MAX_CREDIT_STEPS * plain_step_seconds)
        # The floor of 1 keeps a slow step from lowering the threshold in `new_draft` below that of plain decoding.
        speedup = max(seconds_without_drafts / seconds, 1.0)
        self._speedup += (1 - _DECAY) * (speedup - self._speedup)
        self._drafter_seconds += (drafter_seconds - self._drafter_seconds) / _DRAFTER_COST_WINDOW
