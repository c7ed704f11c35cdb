"""Decides how much to draft, from what steps have cost and how drafts have fared. Plain Python."""

from dataclasses import dataclass

from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import GRADES, Draft, grade

_MEMORY = 0.95  # What a measurement keeps of its weight from one step to the next.
_PRIOR_CLAIMS = 4.0
_PRIOR_ROWS = 50.0  # The squared spread of rows that the prefill's cost per row is worth.
_FULL = 0.5  # From this share of a step's time in its rows' arithmetic and in guessing, a guess can save too little.
_ALLOWANCE = 0.01  # The share of the job's time that drafts may lose in trying.
_MOST_CREDIT = 8  # In steps. Acceptance comes in bursts, so what has been gained may be lost again.
_FADING = 0.99  # What the drafter's cost keeps in a step without it, so that it is measured again in time.


@dataclass
class _Costs:
    """A line through recent steps' seconds against their rows, for batches of about one size."""

    weight: float = 0.0
    rows: float = 0.0
    seconds: float = 0.0
    spread: float = 0.0
    covariance: float = 0.0

    def add(self, rows: int, seconds: float) -> None:
        self.weight = _MEMORY * self.weight + 1
        more_rows = rows - self.rows
        self.rows += more_rows / self.weight
        self.seconds += (seconds - self.seconds) / self.weight
        self.spread = _MEMORY * self.spread + more_rows * (rows - self.rows)
        self.covariance = _MEMORY * self.covariance + more_rows * (seconds - self.seconds)

    def per_row(self, prior: float) -> float:
        return max((self.covariance + _PRIOR_ROWS * prior) / (self.spread + _PRIOR_ROWS), prior / 4)

    def at(self, rows: int, prior: float) -> float:
        return max(self.seconds + (rows - self.rows) * self.per_row(prior), self.seconds / 4)


class Pacer:
    """A node is drafted if its chance, per second that its row costs, beats the rate at which tokens come anyway.

    The drafter has an account of seconds, into which go its gains and losses and an allowance. In debt, it rests.
    """

    def __init__(self, most_nodes: int, is_fixed: bool) -> None:
        self._most_nodes, self._is_fixed = most_nodes, is_fixed
        self._costs: dict[int, _Costs] = {}
        self._row_seconds: float | None = None  # Of the prefill, which is bound by arithmetic.
        self._claimed, self._accepted = [_PRIOR_CLAIMS] * GRADES, [_PRIOR_CLAIMS] * GRADES
        self._gain = 1.0  # Lately: tokens per second, against what plain steps would give.
        self._guess_seconds = 0.0  # What the drafter has lately taken in a step.
        self._credit = 0.0

    def wants_drafts(self, batch: int) -> bool:
        """Called once before each step."""
        if self._is_fixed or not batch:
            return bool(batch)
        self._guess_seconds *= _FADING
        costs, prior = self._costs.get(batch.bit_length()), self._row_seconds
        if self._credit < 0 or costs is None or prior is None:
            return False
        return batch * prior + self._guess_seconds < _FULL * costs.at(batch, prior)

    def new_draft(self, batch: int, room: int) -> Draft:
        size = min(self._most_nodes, room)
        if self._is_fixed:
            return Draft(size)
        costs, prior = self._costs[batch.bit_length()], self._row_seconds or 0.0
        least = self._gain * batch * costs.per_row(prior) / costs.at(batch, prior)
        return Draft(
            size, least, [right / claimed for right, claimed in zip(self._accepted, self._claimed, strict=True)]
        )

    def note_verdict(self, draft: Draft, accepted: list[int]) -> None:
        reached = {ROOT, *accepted}
        for index, node in enumerate(draft.nodes):
            if node.parent in reached:
                at = grade(node.claim)
                keep = 1 - node.claim / 200
                self._claimed[at] = keep * self._claimed[at] + node.claim
                self._accepted[at] = keep * self._accepted[at] + (index in reached)

    def note_prefill(self, rows: int, seconds: float) -> None:
        """A short one mostly shows what any step costs, so the least per row is kept."""
        self._row_seconds = min(self._row_seconds or seconds, seconds / max(rows, 32))
        self._credit += _ALLOWANCE * seconds

    def note_step(self, batch: int, rows: int, seconds: float) -> None:
        """Of one that only decoded, without the drafter's time."""
        self._costs.setdefault(batch.bit_length(), _Costs()).add(rows, seconds)
        self._credit += _ALLOWANCE * seconds

    def note_gain(self, batch: int, tokens: int, seconds: float, guess_seconds: float) -> None:
        """Of one for which the drafter was asked, with its time, which is the last."""
        if self._is_fixed:
            return
        step = self._costs[batch.bit_length()].at(batch, self._row_seconds or 0.0)
        plain = tokens / batch * step
        self._credit = min(self._credit + plain - seconds, _MOST_CREDIT * step)
        self._gain += (1 - _MEMORY) * (max(plain / seconds, 1.0) - self._gain)
        self._guess_seconds += (guess_seconds - self._guess_seconds) / 4
