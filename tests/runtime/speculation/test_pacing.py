"""Tests the pacer, which decides from measured times whether speculative decoding should draft, and how many tokens.

The machine is simulated. A step (one forward pass) takes a fixed time, plus a little for each row (one token).
`batch` is the number of sequences that are being decoded.
"""

import random
from typing import NamedTuple

import pytest

from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.pacing import Pacer

NUM_STEPS = 600
CHEAP_DRAFTER_SECONDS = 0.0001


class Outcome(NamedTuple):
    speedup: float  # Tokens per second, relative to decoding without drafts.
    draft_size: float  # The mean number of draft tokens per sequence in the last step.


def step_seconds(num_rows):
    return 0.012 + 0.0005 * num_rows


def draft_and_verify(pacer, batch, acceptance, rng):
    """Draft a chain of tokens for one sequence, and return the numbers of drafted and accepted tokens.

    Each token is accepted with probability `acceptance`, until the first rejection.
    """
    draft = pacer.new_draft(batch, room=99)  # The sequence has more room than any draft needs.
    parent = ROOT
    # `offer` returns None once the chain is too unlikely to be worth verifying.
    while parent is not None and len(draft.nodes) < draft.size:
        parent = draft.offer(parent, token=0, probability=0.8)
    num_accepted = 0
    while num_accepted < len(draft.nodes) and rng.random() < acceptance:
        num_accepted += 1
    pacer.note_verdict(draft, accepted=list(range(num_accepted)))
    return len(draft.nodes), num_accepted


def simulate(batch, acceptance, drafter_seconds):
    """Run NUM_STEPS steps of `batch` sequences, accepting each draft token with probability `acceptance`."""
    pacer = Pacer(24, is_fixed=False)  # It may choose any draft size up to 24 tokens.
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


def test_the_draft_size_and_the_speedup_grow_with_acceptance():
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
def test_a_cheap_drafter_speeds_up_a_medium_batch(drafter_seconds):
    assert simulate(batch=12, acceptance=0.95, drafter_seconds=drafter_seconds).speedup > 1.7


def test_an_expensive_drafter_is_paused_in_a_medium_batch():
    assert 0.98 < simulate(batch=12, acceptance=0.95, drafter_seconds=0.05).speedup < 1.05


def test_an_expensive_drafter_loses_little_in_a_small_batch():
    assert simulate(batch=2, acceptance=0.5, drafter_seconds=0.03).speedup > 0.98


def test_a_poor_drafter_loses_little_in_a_medium_batch():
    assert simulate(batch=12, acceptance=0.02, drafter_seconds=0).speedup > 0.98
