"""Tests --precision int8-dynamic in a whole engine. kernels/test_products.py tests its matrix multiplications alone."""

import numpy as np
import pytest

from batchrun.runtime.kernels import native
from batchrun.runtime.kinds import render
from tests.support.engines import Reference, answer_all, engine_of, mixed_queries


def mean_probability_error(engine, reference):
    """Return the mean absolute difference between the engine's and transformers' multiple-choice probabilities."""
    queries = [query for query in mixed_queries() if query.choices]
    expected = [reference.probabilities(render(engine.renderer, query)[0]) for query in queries]
    actual = [answer.probabilities for answer in answer_all(engine, queries)]
    return np.abs(np.concatenate(actual) - np.concatenate(expected)).mean()


@pytest.mark.parametrize("model_fixture", ["tiny_model", "hybrid_model"])
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_decisions_stay_near_transformers_but_are_really_quantised(request, model_fixture, kernels, monkeypatch):
    # Without native bf16, the engine widens bf16 values to fp32. So the baseline is the same on every CPU.
    monkeypatch.setattr("batchrun.runtime.loading.has_native_bf16", lambda device: False)
    model = request.getfixturevalue(model_fixture)
    reference = Reference(model)
    errors = {}
    for precision in ("bf16", "int8-dynamic"):
        engine = engine_of(model, precision, kernels=kernels)
        assert "+plain" not in engine.kernels  # No kernel failed its start-up check and fell back to plain PyTorch.
        errors[precision] = mean_probability_error(engine, reference)
    assert errors["int8-dynamic"] > errors["bf16"]
    assert errors["int8-dynamic"] < 0.02


def fake_cpu_features(monkeypatch, has_int8_dots, has_matrix_units):
    """Fake whether the CPU has int8 dot product instructions (AVX-512 VNNI) and matrix units (AMX)."""
    monkeypatch.setattr(native, "has_int8_dots", lambda: has_int8_dots)
    monkeypatch.setattr(native, "has_matrix_units", lambda: has_matrix_units)


@pytest.mark.parametrize(
    ("has_int8_dots", "has_matrix_units", "cause"), [(False, False, "(AVX-512 VNNI)"), (True, True, "(AMX)")]
)
def test_a_notice_names_the_better_precision(tiny_model, monkeypatch, capsys, has_int8_dots, has_matrix_units, cause):
    fake_cpu_features(monkeypatch, has_int8_dots, has_matrix_units)
    engine_of(tiny_model, "int8-dynamic", kernels="plain")
    notices = capsys.readouterr().out
    better_precision = "bf16" if native.has_native_bf16() else "fp32"
    assert cause in notices
    assert f"--precision {better_precision} is" in notices


def test_there_is_no_notice_where_int8_is_fast(tiny_model, monkeypatch, capsys):
    fake_cpu_features(monkeypatch, has_int8_dots=True, has_matrix_units=False)
    engine_of(tiny_model, "int8-dynamic", kernels="plain")
    assert "slow" not in capsys.readouterr().out
