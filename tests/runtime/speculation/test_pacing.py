"""The pacer on a made-up machine, whose step takes a fixed time and a little more for each row.

In speculative decoding, the pacer decides from measured times whether to draft in a step, and how many tokens.
"""

import random
from typing import NamedTuple

import pytest

from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.pacing import Pacer

NUM_STEPS = 600
CHEAP_DRAFTER_SECONDS = 0.0001


class Outcome(NamedTuple):
    speedup: float  # Tokens per second, against those of plain steps.
    draft_size: float  # For each sequence, in the last step.


def step_seconds(num_rows):
    return 0.012 + 0.0005 * num_rows


def draft_and_verify(pacer, batch, acceptance, rng):
    """Draft a chain for one sequence, and accept each token with that probability. Return both counts."""
    draft = pacer.new_draft(batch, room=99)
    parent = ROOT
    while parent is not None and len(draft.nodes) < draft.size:
        parent = draft.offer(parent, token=0, probability=0.8)
    num_accepted = 0
    while num_accepted < len(draft.nodes) and rng.random() < acceptance:
        num_accepted += 1
    pacer.note_verdict(draft, accepted=list(range(num_accepted)))
    return len(draft.nodes), num_accepted


def simulate(batch, acceptance, drafter_seconds):
    """Run NUM_STEPS steps of `batch` sequences, in which each draft token is accepted with that probability."""
    pacer = Pacer(24, is_fixed=False)
    pacer.note_prefill(rows=1000, seconds=0.5)
    rng = random.Random(0)
    total_tokens = 0
    total_seconds = 0.0
    for _ in range(NUM_STEPS):
        num_tokens = batch
        num_draft_rows = 0
        is_drafting = pacer.wants_drafts(batch)
        if is_drafting:
            for _ in range(batch):
                num_drafted, num_accepted = draft_and_verify(pacer, batch, acceptance, rng)
                num_draft_rows += num_drafted
                num_tokens += num_accepted

        seconds = step_seconds(batch + num_draft_rows)
        pacer.note_step(batch, batch + num_draft_rows, seconds)
        if is_drafting:
            seconds += drafter_seconds
            pacer.note_gain(batch, num_tokens, seconds, drafter_seconds)
        total_tokens += num_tokens
        total_seconds += seconds

    plain_tokens_per_second = batch / step_seconds(batch)
    return Outcome(speedup=total_tokens / total_seconds / plain_tokens_per_second, draft_size=num_draft_rows / batch)


def test_the_draft_size_and_the_gain_follow_acceptance():
    good = simulate(batch=2, acceptance=0.95, drafter_seconds=CHEAP_DRAFTER_SECONDS)
    fair = simulate(batch=2, acceptance=0.5, drafter_seconds=CHEAP_DRAFTER_SECONDS)
    poor = simulate(batch=2, acceptance=0.02, drafter_seconds=CHEAP_DRAFTER_SECONDS)
    assert good.speedup > 4
    assert fair.speedup > 1.4
    assert poor.speedup > 0.97
    assert fair.draft_size > 0
    assert good.draft_size > 3 * fair.draft_size


@pytest.mark.parametrize("drafter_seconds", [0, CHEAP_DRAFTER_SECONDS])
def test_a_full_batch_gets_no_drafts(drafter_seconds):
    outcome = simulate(batch=200, acceptance=0.95, drafter_seconds=drafter_seconds)
    assert outcome.speedup == pytest.approx(1)
    assert outcome.draft_size == 0


@pytest.mark.parametrize("drafter_seconds", [0, 0.001])
def test_a_cheap_drafter_pays_in_a_medium_batch(drafter_seconds):
    assert simulate(batch=12, acceptance=0.95, drafter_seconds=drafter_seconds).speedup > 1.7


def test_an_expensive_drafter_rests_in_a_medium_batch():
    assert 0.98 < simulate(batch=12, acceptance=0.95, drafter_seconds=0.05).speedup < 1.05


def test_an_expensive_drafter_loses_little_in_a_small_batch():
    assert simulate(batch=2, acceptance=0.5, drafter_seconds=0.03).speedup > 0.98


def test_a_poor_drafter_loses_little_in_a_medium_batch():
    assert simulate(batch=12, acceptance=0.02, drafter_seconds=0).speedup > 0.98
