"""What a GPU changes: several devices, running ahead, and replayed steps. On stand-ins, and on any real GPU."""

import pytest
import torch

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime import graphs, loading, transfers
from batchrun.runtime.kernels.selection import checked
from tests.runtime.kernels.test_triton import DEVICE, triton_kernels
from tests.support.cases import quick
from tests.support.engines import Stock, answer_all, ask, assert_matches_stock, engine_of, mixed_queries
from tests.support.models import prose
from tests.support.stand_in_devices import StandInDevices

MODELS = ["tiny_model", "hybrid_model"]


def assert_same(answers, expected):
    for answer, reference in zip(answers, expected, strict=True):
        assert (answer.token_ids, answer.executed_layers) == (reference.token_ids, reference.executed_layers)
        assert (answer.probabilities or []) == pytest.approx(reference.probabilities or [], abs=1e-4)


def varied_queries(has_exit):
    queries = mixed_queries(1, 2, 30) + mixed_queries(1, 1, 30, temperature=0.9, top_k=40, top_p=0.9, stop=("e",))
    efforts = [Settings(max_tokens=5, effort=each, escalate_below=0.05) for each in ("low", "auto") if has_exit]
    return queries + [Query(settings, prompt=prose(3, 9)) for settings in efforts]


@pytest.mark.parametrize("model", MODELS)
def test_layers_spread_over_devices_give_the_same_answers_and_no_step_waits_for_one(request, model):
    queries, model = varied_queries(model == "hybrid_model"), request.getfixturevalue(model)
    expected = answer_all(engine_of(model), queries)
    with StandInDevices() as devices:
        engine = engine_of(model, device="cpu:1,cpu:2", kernels="plain", step_tokens=64)
        assert [layer.kernels.device.index for layer in engine.network.layers] in ([1, 2], [1, 1, 2, 2])
        assert [each[0].device for each in engine.cache.layers] == [x.kernels.device for x in engine.network.layers]
        engine.runs_ahead = True
        devices.waits.clear()
        assert_same(answer_all(engine, queries), expected)
        assert devices.waits == []


def test_the_stand_ins_notice_mixed_devices_and_waits():
    with StandInDevices() as devices:
        first, second = (torch.ones(2, device=torch.device("cpu", index)) for index in (1, 2))
        with pytest.raises(AssertionError, match="mixes"):
            first * 2 + second
        first[[0]].sum().item()
        assert devices.waits == ["__getitem__", "item"]


def test_the_next_step_is_launched_before_the_last_one_is_waited_for(tiny_model, monkeypatch):
    engine, events = engine_of(tiny_model), []
    engine.runs_ahead, forward, wait = True, engine.network.forward, transfers.Download.wait
    engine.network.forward = lambda *given: events.append("launch") or forward(*given)
    monkeypatch.setattr(transfers.Download, "wait", lambda self: events.append("wait") or wait(self))
    assert_matches_stock(engine, Stock(tiny_model), [ask("the", max_tokens=3)])
    assert events == ["launch", "launch", "wait", "launch", "wait", "wait"]


def test_the_cache_follows_the_free_memory_of_the_fullest_device(hybrid_model, monkeypatch):
    monkeypatch.setattr(loading, "free_bytes", lambda device: device.index * 1_000_000)
    engine = engine_of(hybrid_model, device="cpu:1,cpu:2", kernels="plain", cache_bytes=None, memory_fraction=0.6)
    network, scheduler = engine.network, engine.scheduler
    used = scheduler.cache.slots.capacity * network.slot_bytes + scheduler.cache.states.capacity * network.state_bytes
    assert used * network.devices[torch.device("cpu:1")] == pytest.approx(600_000, rel=0.01)
    with pytest.raises(Refusal, match="more than the model's 4 layers"):
        engine_of(hybrid_model, device="cpu,cpu,cpu,cpu,cpu")


def without_capture(work):
    """As in a graph, the plan's sizes and tensors are those that it was made with. Only their contents change."""
    return work


@pytest.fixture
def interpreted(monkeypatch):
    def select(device, dtype, config, *_):
        return triton_kernels((config.num_heads, config.num_kv_heads, config.head_dim))

    if DEVICE.type != "cpu":
        pytest.skip("the real graphs are tested instead")
    monkeypatch.setattr(graphs, "graph_sizes", lambda most_rows: [2, 4])
    return lambda: monkeypatch.setattr(loading, "select_kernels", select)


@pytest.mark.parametrize("model", quick(1, MODELS))
def test_padded_steps_on_static_buffers_give_the_same_answers(request, model, interpreted):
    model = request.getfixturevalue(model)
    ids = [[7, 8, 9, 10], [7, 8, 11, 12], [13, 14]]
    queries = [
        Query(Settings(max_tokens=5 - n, temperature=n / 2), prompt_token_ids=each) for n, each in enumerate(ids)
    ]
    expected = answer_all(engine_of(model), queries)
    interpreted()
    engine = engine_of(model, cache_bytes=300_000)
    engine.runs_ahead = True
    engine.use_graphs(without_capture)
    assert engine.kernels == "triton float32 graphs"
    for tensor in (tensor for layer in engine.cache.layers for tensor in layer):
        tensor.fill_(torch.nan)
    engine.graphs.num_replays = 0
    assert_same(answer_all(engine, queries), expected)
    assert engine.graphs.num_replays >= 4


def test_a_step_whose_tables_do_not_fit_runs_without_its_graph():
    tables, buffers = transfers.Tables(torch.device("cpu")), []
    with tables.fixed(buffers):
        first = tables.upload([1, 2], room=3)
    with tables.fixed(buffers):
        assert tables.upload([3, 4, 5], room=3) is first and first.tolist() == [3, 4, 5]
    for uploads in ([[1, 2, 3, 4]], [[1], [2]], []):
        with pytest.raises(transfers.DoesNotFit), tables.fixed(buffers):
            [tables.upload(each, room=3) for each in uploads]


def test_graphs_that_disagree_at_start_up_are_dropped_with_a_notice(tiny_model, interpreted, capsys):
    interpreted()
    engine = engine_of(tiny_model)
    engine.use_graphs(lambda work: work().clone)
    assert engine.graphs is None and "graphs" not in engine.kernels
    assert "not using CUDA graphs" in capsys.readouterr().out


def test_each_size_of_graph_is_checked_and_a_faulty_one_is_dropped_alone(tiny_model, interpreted, capsys):
    def capture(work):
        return lambda: (rows := work()) * (torch.arange(len(rows)) != 2)[:, None]  # Only the larger has such a row.

    interpreted()
    engine = engine_of(tiny_model)
    engine.use_graphs(capture)
    assert engine.graphs.sizes == [2] and "graphs of [4] rows" in capsys.readouterr().out


def test_graphs_pad_little():
    sizes = graphs.graph_sizes(2048)
    padding = {rows: min(size for size in sizes if size >= rows) - rows for rows in range(1, 2049)}
    assert all(added < max(8, rows / 8) for rows, added in padding.items()) and len(sizes) == 48


def test_triton_passes_the_start_up_check(tiny_model):
    config = engine_of(tiny_model).network.config
    assert checked(triton_kernels((4, 2, 16)), config, pytest.fail).name == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_a_gpu_replays_graphs_and_never_waits_inside_a_step(request, model):
    queries, model = varied_queries(model == "hybrid_model"), request.getfixturevalue(model)
    expected, engine = answer_all(engine_of(model), queries), engine_of(model, device="cuda:0", step_tokens=64)
    assert engine.kernels.replace("+fla", "") == "triton float32 graphs" and engine.runs_ahead
    assert not engine.graphs.failed_sizes
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert_same(answer_all(engine, queries), expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.graphs.num_replays > 5


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("device", ["cuda:0,cuda:1", "cuda:1"])
def test_two_gpus_or_one_that_is_not_the_current(tiny_model, device):
    engine = engine_of(tiny_model, device=device)
    assert_matches_stock(engine, Stock(tiny_model), mixed_queries())
    assert bool(engine.graphs) == (device == "cuda:1")
