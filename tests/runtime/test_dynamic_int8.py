import numpy as np
import pytest

from batchrun.runtime.kernels import native
from batchrun.runtime.kinds import render
from tests.support.engines import Stock, answer_all, engine_of, mixed_queries


@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_decisions_stay_near_stock_but_are_really_quantised(request, model, kernels, monkeypatch):
    monkeypatch.setattr("batchrun.runtime.loading.has_native_bf16", lambda device: False)
    model, queries = request.getfixturevalue(model), [query for query in mixed_queries() if query.choices]
    stock, errors = Stock(model), {}
    for precision in ("bf16", "int8-dynamic"):
        engine = engine_of(model, precision, kernels=kernels)
        assert "+plain" not in engine.kernels
        expected = [stock.probabilities(render(engine.renderer, query)[0]) for query in queries]
        got = [answer.probabilities for answer in answer_all(engine, queries)]
        errors[precision] = np.abs(np.concatenate(got) - np.concatenate(expected)).mean()
    assert errors["bf16"] < errors["int8-dynamic"] < 0.02


@pytest.mark.parametrize(
    ("has_dots", "has_matrix_units", "cause"), [(False, False, "VNNI"), (True, True, "AMX"), (True, False, None)]
)
def test_a_notice_names_the_better_precision(tiny_model, monkeypatch, capsys, has_dots, has_matrix_units, cause):
    monkeypatch.setattr(native, "has_int8_dots", lambda: has_dots)
    monkeypatch.setattr(native, "has_matrix_units", lambda: has_matrix_units)
    engine_of(tiny_model, "int8-dynamic", kernels="plain")
    said, better = capsys.readouterr().out, "bf16" if native.has_native_bf16() else "fp32"
    assert (
        (f"({cause})" in said.replace("AVX-512 ", "") and f"--precision {better} is" in said)
        if cause
        else "slow" not in said
    )
