"""Tests where n-gram drafts are on without being asked for."""

from unittest.mock import Mock

import pytest
import torch

from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.kernels import native
from batchrun.runtime.speculation.pacing import Pacer
from tests.support.engines import answer_all, ask, engine_of
from tests.support.models import prose

pytestmark = pytest.mark.skipif(not native.variants_for(torch.float32), reason="needs the CPU kernels")


def test_drafts_change_no_column_and_no_fingerprint(tiny_model, monkeypatch):
    # The pacer goes by the clock, so it is made to draft in every step.
    monkeypatch.setattr("batchrun.runtime.speculation.loading.Pacer", lambda size, is_fixed: Pacer(size, True))
    queries = [ask(3 * prose(seed, 9), max_tokens=30, logprobs=2, temperature=seed / 2) for seed in range(3)]
    default = engine_of(tiny_model, speculate=None)
    without = engine_of(tiny_model, speculate="none")
    assert default.numerics == without.numerics
    default.scheduler.set_draft = Mock(wraps=default.scheduler.set_draft)
    assert answer_all(default, queries) == answer_all(without, queries)
    assert default.scheduler.set_draft.called


@pytest.mark.parametrize("options", [{"kernels": "plain"}, {"execution": "full"}])
def test_there_are_no_drafts_under_the_flags_that_rule_out_optimisations(tiny_model, options):
    assert type(engine_of(tiny_model, speculate=None, **options).speculator) is Speculation


def test_a_hybrid_model_gets_no_drafts(hybrid_model):
    assert type(engine_of(hybrid_model, speculate=None).speculator) is Speculation
