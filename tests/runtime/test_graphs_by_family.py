"""Checks, without a GPU, that a step of each family can be captured in a CUDA graph and replayed."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime import dummy_steps, graphs, loading
from batchrun.runtime.kernels.triton.card import Card
from batchrun.runtime.kernels.triton.launches import TritonKernels
from batchrun.runtime.scheduling.step import Step
from tests.runtime.test_accuracy import FAMILIES
from tests.runtime.test_devices import assert_same, without_capture
from tests.support.cases import slow_after
from tests.support.engines import answer_all, engine_of
from tests.support.models import save_model
from tests.support.stand_in_devices import StandInDevices

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real graphs are tested instead")

NAMES = [
    "gpt-oss",
    "phi4-longrope",
    "gemma4-small",
    "gemma4-large",
    "olmo2",
    "granite4",
    "granite-moe",
    "gemma2",
    "gemma3",
    "llama-biases",
    "mistral-window",
    "mixtral",
    "qwen2",
    "qwen3-moe",
    "qwen3.5-moe",
    "smollm3",
]


def use_triton(monkeypatch):
    def select_triton(device, dtype, config, *_):
        return TritonKernels(device, dtype, Card(90, processors=2), config.heads, config.nonlinearities)

    monkeypatch.setattr(loading, "select_kernels", select_triton)
    monkeypatch.setattr(graphs, "graph_sizes", lambda max_rows: [4])


@pytest.mark.parametrize("name", slow_after(4, NAMES))
def test_a_captured_step_neither_waits_nor_uploads(name, tmp_path, monkeypatch):
    folder = save_model(tmp_path, **FAMILIES[name])
    device = torch.device("cpu", 1)

    def check_in_place_of_launching(kernel, *arguments, **options):
        tensors = [argument for argument in (*arguments, *options.values()) if isinstance(argument, torch.Tensor)]
        assert {tensor.device for tensor in tensors} == {device}
        assert all(tensor.is_contiguous() for tensor in tensors)

    use_triton(monkeypatch)
    monkeypatch.setattr(InterpretedFunction, "run", check_in_place_of_launching)
    monkeypatch.setattr("batchrun.runtime.engine.Engine.check_health", lambda *_, **__: None)
    monkeypatch.setattr(graphs.Graphs, "_find_failing_sizes", lambda self: [])
    with StandInDevices() as devices, torch.inference_mode():
        engine = engine_of(folder, device="cpu:1", cache_bytes=1_000_000)

        def capture(work):
            devices.waits.clear()
            devices.num_uploads = 0
            work()
            assert (devices.waits, devices.num_uploads) == ([], 0)
            return work

        captured = graphs.Graphs(engine.network, engine.cache, engine.scheduler, capture)
        captured.forward(Step(), engine.cache)
        assert (captured.num_replays, devices.waits) == (1, [])


@pytest.mark.parametrize("name", slow_after(1, NAMES))
def test_a_replay_reads_no_table_of_an_earlier_step(name, tmp_path, monkeypatch):
    """A replay runs the plan that was captured, so any table that is not a static buffer is stale."""
    options = FAMILIES[name] | ({"original_max_position_embeddings": 5} if "longrope" in name else {})
    folder = save_model(tmp_path, **options)
    queries = [
        Query(Settings(max_tokens=4), prompt_token_ids=[7, 8, 9, 10]),
        Query(Settings(max_tokens=3), prompt_token_ids=[7, 8, 11]),
    ]
    expected = answer_all(engine_of(folder), queries)

    use_triton(monkeypatch)
    engine = engine_of(folder, cache_bytes=1_000_000)
    engine.runs_ahead = True
    engine.use_graphs(without_capture)
    for layer_cache in engine.cache.layers:
        for tensor in layer_cache:
            tensor.fill_(torch.nan)
    engine.graphs.num_replays = 0
    assert_same(answer_all(engine, queries), expected)
    assert engine.graphs.num_replays >= 2


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_kernel_that_is_wrong_only_in_a_whole_pass_is_replaced(is_faulty, hybrid_model):
    decoder = engine_of(hybrid_model).network
    kernels = decoder.kernels
    if type(kernels) is type(kernels.twin()):
        pytest.skip("there are no fast kernels here")
    name = kernels.name
    expected = dummy_steps._last_states(decoder, 60)
    if is_faulty:
        right = kernels.add_and_norm
        kernels.add_and_norm = lambda *arguments: right(*arguments).roll(1, 0)

    dummy_steps.check_whole_pass(decoder)

    assert ("+plain_add_and_norm" in decoder.name) == is_faulty
    assert is_faulty or (kernels.name, kernels.failed, "gate" in vars(kernels)) == (name, [], False)
    np.testing.assert_allclose(dummy_steps._last_states(decoder, 60), expected, atol=1e-3)
