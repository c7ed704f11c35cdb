"""Tests where n-gram drafts are on without being asked for."""

import pytest
import torch

from batchrun.runtime.kernels import native
from batchrun.runtime.speculation.pacing import Pacer
from tests.support.engines import answer_all, ask, engine_of
from tests.support.models import prose

pytestmark = pytest.mark.skipif(not native.variants_for(torch.float32), reason="needs the CPU kernels")


def test_drafts_change_neither_the_answers_nor_the_fingerprint(tiny_model, monkeypatch):
    # The pacer goes by the clock, so it is made to draft in every step.
    monkeypatch.setattr("batchrun.runtime.speculation.loading.Pacer", lambda size, is_fixed: Pacer(size, True))
    queries = [ask(3 * prose(seed, 9), max_tokens=30, logprobs=2, temperature=seed / 2) for seed in range(3)]
    default = engine_of(tiny_model)
    without = engine_of(tiny_model, speculate="none")
    assert default.numerics == without.numerics
    for answer, expected in zip(answer_all(default, queries), answer_all(without, queries), strict=True):
        assert answer.drafted_tokens > 0
        assert expected.drafted_tokens is None
        assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)


@pytest.mark.parametrize("options", [{"kernels": "plain"}, {"execution": "full"}])
def test_there_are_no_drafts_under_the_flags_that_rule_out_optimisations(tiny_model, options):
    assert not engine_of(tiny_model, **options).speculator.makes_drafts


def test_a_hybrid_model_gets_no_drafts(hybrid_model):
    assert not engine_of(hybrid_model).speculator.makes_drafts
