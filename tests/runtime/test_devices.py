"""Tests the engine's GPU features: splitting layers over devices, running ahead, and CUDA graphs.

An engine "runs ahead" when it launches a step before it has received the previous step's tokens. A "replayed" step runs
as a captured CUDA graph. A "table" is an integer array that describes a step to the kernels.

Only the tests marked `gpu` need a GPU. `StandInDevices` makes `cpu:1` and `cpu:2` behave as separate devices, and
records in `waits` each operation that would make the host wait for a GPU.
"""

import pytest
import torch
from triton.errors import TritonError

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime import graphs, loading, sizing, transfers
from batchrun.runtime.kernels.selection import checked
from tests.runtime.kernels.test_triton import DEVICE, triton_kernels
from tests.support.cases import slow_after
from tests.support.engines import Reference, answer_all, ask, assert_matches_transformers, engine_of, mixed_queries
from tests.support.models import CHATML, prose, save_model
from tests.support.stand_in_devices import StandInDevices

MODEL_FIXTURES = ["tiny_model", "hybrid_model"]


def assert_same(answers, expected_answers):
    for answer, expected in zip(answers, expected_answers, strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.executed_layers == expected.executed_layers
        assert (answer.probabilities or []) == pytest.approx(expected.probabilities or [], abs=1e-4)


def varied_queries(has_early_exit):
    """Return multiple-choice, greedy and sampled queries, plus some that skip the later layers if `has_early_exit`."""
    queries = mixed_queries(documents=1, questions=2, words=30)
    queries += mixed_queries(documents=1, questions=1, words=30, temperature=0.9, top_k=40, top_p=0.9, stop=("e",))
    if has_early_exit:
        for effort in ("low", "auto"):
            settings = Settings(max_tokens=5, effort=effort, escalate_below=0.05)
            queries.append(Query(settings, prompt=prose(3, 9)))
    return queries


@pytest.mark.parametrize("model_fixture", MODEL_FIXTURES)
def test_layers_spread_over_devices_give_the_same_answers_without_blocking(request, model_fixture):
    model = request.getfixturevalue(model_fixture)
    queries = varied_queries(has_early_exit=model_fixture == "hybrid_model")
    expected = answer_all(engine_of(model), queries)
    with StandInDevices() as devices:
        engine = engine_of(model, device="cpu:1,cpu:2", kernels="plain", step_tokens=64)
        layer_devices = [layer.kernels.device for layer in engine.network.layers]
        # The tiny model has two layers, and the hybrid model has four.
        assert [device.index for device in layer_devices] in ([1, 2], [1, 1, 2, 2])
        assert [layer_cache[0].device for layer_cache in engine.cache.layers] == layer_devices
        engine.runs_ahead = True
        devices.waits.clear()
        assert_same(answer_all(engine, queries), expected)
        assert devices.waits == []


def test_forcing_a_thought_shut_does_not_block(tmp_path):
    model = save_model(tmp_path)
    template = CHATML.replace("think:", "<think>").replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
    (model / "chat_template.jinja").write_text(template)
    query = ask("the", max_tokens=12, thinking_budget=2, chat_template_kwargs={"enable_thinking": True})
    with StandInDevices() as devices:
        engine = engine_of(model, device="cpu:1", kernels="plain")
        devices.waits.clear()
        (answer,) = answer_all(engine, [query])
        assert "</think>" in engine.renderer.decode(answer.token_ids)
        assert devices.waits == []


def test_the_stand_ins_notice_mixed_devices():
    with StandInDevices():
        first = torch.ones(2, device=torch.device("cpu", 1))
        second = torch.ones(2, device=torch.device("cpu", 2))
        with pytest.raises(AssertionError, match="mixes"):
            first * 2 + second


def test_the_stand_ins_notice_waits():
    with StandInDevices() as devices:
        tensor = torch.ones(2, device=torch.device("cpu", 1))
        tensor[[0]].sum().item()
        assert devices.waits == ["__getitem__", "item"]


def test_the_next_step_is_launched_before_the_last_one_is_waited_for(tiny_model, monkeypatch):
    events = []

    def recorded(event, function):
        def record_and_call(*arguments):
            events.append(event)
            return function(*arguments)

        return record_and_call

    engine = engine_of(tiny_model)
    engine.runs_ahead = True
    engine.network.forward = recorded("launch", engine.network.forward)
    monkeypatch.setattr(transfers.Download, "wait", recorded("wait", transfers.Download.wait))
    assert_matches_transformers(engine, Reference(tiny_model), [ask("the", max_tokens=3)])
    assert events == ["launch", "launch", "wait", "launch", "wait", "wait"]


def test_the_kv_cache_is_sized_by_the_device_with_the_least_free_memory(hybrid_model, monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda device: device.index * 1_000_000)
    engine = engine_of(hybrid_model, device="cpu:1,cpu:2", kernels="plain", cache_bytes=None, memory_fraction=0.6)
    network = engine.network
    cache = engine.scheduler.cache
    total_bytes = cache.slots.capacity * network.slot_bytes + cache.states.capacity * network.state_bytes
    # cpu:1 has the least free memory (1 MB), so its part of the cache must take 0.6 of that.
    fraction_on_first_device = network.devices[torch.device("cpu:1")]
    assert total_bytes * fraction_on_first_device == pytest.approx(600_000, rel=0.01)


def test_more_devices_than_layers_are_refused(hybrid_model):
    with pytest.raises(Refusal, match="more than the model's 4 layers"):
        engine_of(hybrid_model, device="cpu,cpu,cpu,cpu,cpu")


def without_capture(work):
    """Replace CUDA graph capture, so that a replay simply calls `work` again.

    As in a real graph, every replay uses the same tensors and sizes, and only the tensors' contents change.
    """
    return work


@pytest.fixture
def use_interpreted_triton(monkeypatch):
    """Return a function that makes engines loaded afterwards run the Triton kernels in Triton's CPU interpreter."""
    if DEVICE.type != "cpu":
        pytest.skip("the real graphs are tested instead")

    def select_triton(device, dtype, config, *_):
        return triton_kernels((config.num_heads, config.num_kv_heads, config.head_dim))

    monkeypatch.setattr(graphs, "graph_sizes", lambda max_rows: [2, 4])
    return lambda: monkeypatch.setattr(loading, "select_kernels", select_triton)


@pytest.mark.parametrize("model_fixture", slow_after(1, MODEL_FIXTURES))
def test_padded_steps_on_static_buffers_give_the_same_answers(request, model_fixture, use_interpreted_triton):
    model = request.getfixturevalue(model_fixture)
    queries = [
        Query(Settings(max_tokens=5, temperature=0.0), prompt_token_ids=[7, 8, 9, 10]),
        Query(Settings(max_tokens=4, temperature=0.5), prompt_token_ids=[7, 8, 11, 12]),
        Query(Settings(max_tokens=3, temperature=1.0), prompt_token_ids=[13, 14]),
    ]
    expected = answer_all(engine_of(model), queries)

    use_interpreted_triton()
    engine = engine_of(model, cache_bytes=300_000)
    engine.runs_ahead = True
    engine.use_graphs(without_capture)
    assert engine.kernels == "triton float32 graphs"

    # Fill the cache with NaN, so that reading an entry which this run has not written corrupts an answer.
    for layer_cache in engine.cache.layers:
        for tensor in layer_cache:
            tensor.fill_(torch.nan)
    engine.graphs.num_replays = 0
    assert_same(answer_all(engine, queries), expected)
    assert engine.graphs.num_replays >= 4


def test_a_fixed_table_is_uploaded_into_the_same_buffer():
    tables = transfers.Tables(torch.device("cpu"))
    buffers = []
    with tables.fixed(buffers):
        # `fixed` directs uploads into a graph's static buffers, and `room` is the capacity of the buffer.
        first = tables.upload([1, 2], room=3)
    with tables.fixed(buffers):
        second = tables.upload([3, 4, 5], room=3)
    assert second is first
    assert first.tolist() == [3, 4, 5]


@pytest.mark.parametrize("uploads", [[[1, 2, 3, 4]], [[1], [2]], []], ids=["too long", "too many", "too few"])
def test_tables_that_differ_from_those_of_a_graph_do_not_fit(uploads):
    tables = transfers.Tables(torch.device("cpu"))
    buffers = []
    with tables.fixed(buffers):
        tables.upload([1, 2], room=3)
    with pytest.raises(transfers.DoesNotFit), tables.fixed(buffers):
        for values in uploads:
            tables.upload(values, room=3)


def test_graphs_that_disagree_at_start_up_are_dropped_with_a_notice(tiny_model, use_interpreted_triton, capsys):
    def capture_only_the_first_result(work):
        first_result = work()
        return first_result.clone  # Every replay returns a copy of this stale result.

    use_interpreted_triton()
    engine = engine_of(tiny_model)
    engine.use_graphs(capture_only_the_first_result)
    assert engine.graphs is None
    assert "graphs" not in engine.kernels
    assert "not using CUDA graphs" in capsys.readouterr().out


def test_an_error_of_triton_during_capture_only_turns_graphs_off(tiny_model, use_interpreted_triton, capsys):
    def fail_to_compile(work):
        raise TritonError("out of shared memory")

    use_interpreted_triton()
    engine = engine_of(tiny_model)
    engine.use_graphs(fail_to_compile)
    assert engine.graphs is None
    assert "out of shared memory" in capsys.readouterr().out


def test_each_size_of_graph_is_checked_and_a_faulty_one_is_dropped_alone(tiny_model, use_interpreted_triton, capsys):
    def capture_with_a_wrong_third_row(work):  # Of the sizes 2 and 4, only the larger has a third row.
        def replay():
            rows = work()
            is_kept = torch.arange(len(rows)) != 2
            return rows * is_kept[:, None]

        return replay

    use_interpreted_triton()
    engine = engine_of(tiny_model)
    engine.use_graphs(capture_with_a_wrong_third_row)
    assert engine.graphs.sizes == [2]
    assert "graphs of [4] rows" in capsys.readouterr().out


def test_padding_to_a_graph_size_adds_few_rows():
    sizes = graphs.graph_sizes(2048)
    assert len(sizes) == 48
    for num_rows in range(1, 2049):
        padded_rows = min(size for size in sizes if size >= num_rows)
        assert padded_rows - num_rows < max(8, num_rows / 8)


def test_triton_passes_the_start_up_check(tiny_model):
    config = engine_of(tiny_model).network.config
    # `checked` tests each kernel, and calls `notify` if one fails. The tiny model has 4 heads, 2 KV heads, head_dim 16.
    assert checked(triton_kernels((4, 2, 16)), config, notify=pytest.fail).name == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("model_fixture", MODEL_FIXTURES)
def test_a_gpu_replays_graphs_and_never_waits_inside_a_step(request, model_fixture):
    model = request.getfixturevalue(model_fixture)
    queries = varied_queries(has_early_exit=model_fixture == "hybrid_model")
    expected = answer_all(engine_of(model), queries)
    engine = engine_of(model, device="cuda:0", step_tokens=64)
    # The name contains "+fla" if the optional flash-linear-attention kernels are in use.
    assert engine.kernels.replace("+fla", "") == "triton float32 graphs"
    assert engine.runs_ahead
    assert not engine.graphs.failed_sizes
    torch.cuda.set_sync_debug_mode("error")  # Any operation that implicitly waits for the GPU now raises.
    try:
        assert_same(answer_all(engine, queries), expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.graphs.num_replays > 5


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("device", "has_graphs"), [("cuda:0,cuda:1", False), ("cuda:1", True)])
def test_two_gpus_or_a_gpu_other_than_the_current_device(tiny_model, device, has_graphs):
    engine = engine_of(tiny_model, device=device)
    assert_matches_transformers(engine, Reference(tiny_model), mixed_queries())
    assert bool(engine.graphs) == has_graphs
