"""Decides when and how much to draft, from what steps have cost and how drafts have fared. Plain Python.

A draft token costs a row in the step. That is nearly free in a small batch, whose time goes into reading the weights,
and costs its full share in a large one. So the pacer measures how a step's time grows with its rows, and a token is
drafted only if its chance of acceptance, per second that its row costs, beats the rate at which tokens come anyway.

The drafter also has an account of seconds, into which go its gains, its losses and a small allowance. While it is in
debt it rests, so a poor drafter loses little.

A drafter's own probabilities may be too high or too low. The pacer calibrates them: it sorts them into bins, and notes
for each bin how often its tokens were in fact accepted.
"""

from dataclasses import dataclass

from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import NUM_BINS, Draft, probability_bin

# What a measurement keeps of its weight from one step to the next.
_DECAY = 0.95
# The prefill's cost per row is the prior of a step's. It is worth measurements with this squared spread of rows.
_PRIOR_SPREAD = 50.0
# However the measurements fall, an estimate is at least this share of the prior or of the mean.
_LEAST_SHARE = 0.25
# A prefill counts as at least so many rows.
_LEAST_PREFILL_ROWS = 32

# Each calibration bin starts as if probabilities of this sum had proved exactly right.
_PRIOR_PROBABILITY_SUM = 4.0
# A bin remembers about so much probability.
_CALIBRATION_MEMORY = 200

# Once the rows' arithmetic and the drafter take this share of a step's time, a draft can save too little.
_FULL_SHARE = 0.5
# The share of the job's time that drafts may lose in trying.
_ALLOWANCE = 0.01
# Acceptance comes in bursts, so what has been gained may be lost again: the account holds at most so many steps.
_MOST_CREDIT_STEPS = 8
# The drafter's cost is a moving average over about so many steps.
_DRAFTER_COST_MEMORY = 4
# What the drafter's cost keeps of its value in each step, so that a resting drafter is measured again in time.
_DRAFTER_COST_DECAY = 0.99


@dataclass
class _StepCosts:
    """A least-squares line through recent steps' seconds against their rows, for batches of about one size."""

    total_weight: float = 0.0
    mean_rows: float = 0.0
    mean_seconds: float = 0.0
    spread: float = 0.0  # The weighted sum of the squared deviations of rows.
    covariance: float = 0.0  # The weighted sum of the products of both deviations.

    def add(self, rows: int, seconds: float) -> None:
        """Take in one step, by Welford's update with decaying weights."""
        self.total_weight = _DECAY * self.total_weight + 1
        row_deviation = rows - self.mean_rows
        self.mean_rows += row_deviation / self.total_weight
        self.mean_seconds += (seconds - self.mean_seconds) / self.total_weight
        self.spread = _DECAY * self.spread + row_deviation * (rows - self.mean_rows)
        self.covariance = _DECAY * self.covariance + row_deviation * (seconds - self.mean_seconds)

    def seconds_per_row(self, prior: float) -> float:
        """Return the line's slope, drawn towards `prior` while the steps have differed little in rows."""
        slope = (self.covariance + _PRIOR_SPREAD * prior) / (self.spread + _PRIOR_SPREAD)
        return max(slope, prior * _LEAST_SHARE)

    def step_seconds(self, rows: int, prior: float) -> float:
        """Return what a step of so many rows is expected to take. `prior` is as for `seconds_per_row`."""
        on_line = self.mean_seconds + (rows - self.mean_rows) * self.seconds_per_row(prior)
        return max(on_line, self.mean_seconds * _LEAST_SHARE)


class Pacer:
    """Sizes drafts of up to `most_nodes` tokens. If `is_fixed`, it always asks for that many, whatever they cost.

    In its methods, `batch` is the number of sequences that decode in the step.
    """

    def __init__(self, most_nodes: int, is_fixed: bool) -> None:
        self._most_nodes = most_nodes
        self._is_fixed = is_fixed
        self._costs: dict[int, _StepCosts] = {}  # By `batch.bit_length()`, so within a factor of two.
        self._prefill_row_seconds: float | None = None  # A prefill is bound by arithmetic, so this is a row's own cost.

        # For each calibration bin: the drafter's probabilities, and the accepted tokens, as decaying sums.
        self._probability_sums = [_PRIOR_PROBABILITY_SUM] * NUM_BINS
        self._accepted_sums = [_PRIOR_PROBABILITY_SUM] * NUM_BINS

        self._speedup = 1.0  # Lately: tokens per second, against what plain steps would give.
        self._drafter_seconds = 0.0  # What the drafter has lately taken in a step.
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
        if self._credit_seconds < 0 or costs is None or row_seconds is None:
            return False
        busy_seconds = batch * row_seconds + self._drafter_seconds
        return busy_seconds < _FULL_SHARE * costs.step_seconds(batch, row_seconds)

    def new_draft(self, batch: int, room: int) -> Draft:
        """Return an empty draft for a sequence that has room for so many draft tokens."""
        size = min(self._most_nodes, room)
        if self._is_fixed:
            return Draft(size)

        costs = self._costs[batch.bit_length()]
        prior = self._prefill_row_seconds or 0.0
        # The tokens that come anyway in the time that one more row takes.
        break_even = self._speedup * batch * costs.seconds_per_row(prior) / costs.step_seconds(batch, prior)
        calibration = [
            accepted / expected for accepted, expected in zip(self._accepted_sums, self._probability_sums, strict=True)
        ]
        return Draft(size, least_accept_chance=break_even, calibration=calibration)

    def note_verdict(self, draft: Draft, accepted: list[int]) -> None:
        """Calibrate on a verified draft. Only nodes whose parents were accepted have been put to the test."""
        reached = {ROOT, *accepted}
        for index, node in enumerate(draft.nodes):
            if node.parent not in reached:
                continue
            bin_index = probability_bin(node.probability)
            decay = 1 - node.probability / _CALIBRATION_MEMORY
            num_accepted = 1 if index in reached else 0
            self._probability_sums[bin_index] = decay * self._probability_sums[bin_index] + node.probability
            self._accepted_sums[bin_index] = decay * self._accepted_sums[bin_index] + num_accepted

    def note_prefill(self, rows: int, seconds: float) -> None:
        """Record a step with prefill. A short one mostly shows what any step costs, so the least per row is kept."""
        row_seconds = seconds / max(rows, _LEAST_PREFILL_ROWS)
        self._prefill_row_seconds = min(self._prefill_row_seconds or seconds, row_seconds)
        self._credit_seconds += _ALLOWANCE * seconds

    def note_step(self, batch: int, rows: int, seconds: float) -> None:
        """Record a step that only decoded. `seconds` leaves out the drafter's time."""
        costs = self._costs.setdefault(batch.bit_length(), _StepCosts())
        costs.add(rows, seconds)
        self._credit_seconds += _ALLOWANCE * seconds

    def note_gain(self, batch: int, tokens: int, seconds: float, drafter_seconds: float) -> None:
        """Record the tokens that a step with drafts gave. `seconds` includes `drafter_seconds`."""
        if self._is_fixed:
            return
        costs = self._costs[batch.bit_length()]
        plain_step_seconds = costs.step_seconds(batch, prior=self._prefill_row_seconds or 0.0)
        seconds_without_drafts = tokens / batch * plain_step_seconds

        credit_seconds = self._credit_seconds + seconds_without_drafts - seconds
        self._credit_seconds = min(credit_seconds, _MOST_CREDIT_STEPS * plain_step_seconds)
        speedup = max(seconds_without_drafts / seconds, 1.0)
        self._speedup += (1 - _DECAY) * (speedup - self._speedup)
        self._drafter_seconds += (drafter_seconds - self._drafter_seconds) / _DRAFTER_COST_MEMORY
