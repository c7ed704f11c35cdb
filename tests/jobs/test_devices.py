import pytest

from batchrun.errors import Refusal
from batchrun.jobs.workers.devices import assign_seats, visible_gpus


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (None, ["0", "1"]),
        ("3,1", ["3", "1"]),
        ("GPU-8f6c, GPU-11aa", ["GPU-8f6c", "GPU-11aa"]),
        ("MIG-a,MIG-b,MIG-c", ["MIG-a", "MIG-b", "MIG-c"]),
        ("", []),
        ("2,-1,0", ["2"]),
    ],
)
def test_each_visible_entry_gets_a_worker_unparsed(listed, expected):
    gpus = visible_gpus({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}, lambda: 2, print)
    seats = assign_seats(gpus, None, None, cores=6)
    assert [seat.environment()["CUDA_VISIBLE_DEVICES"] for seat in seats] == (expected or [""])


def test_listed_gpus_that_cannot_be_used_are_reported():
    warnings = []
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "0"}, lambda: 0, warnings.append) == []
    assert "can use no GPU" in warnings[0]


def test_devices_count_within_the_visible_ones():
    assert [seat.gpu for seat in assign_seats(["3", "1", "GPU-x"], "1,GPU-x", None, 4)] == ["1", "GPU-x"]


def test_cpu_workers_split_cores_and_memory():
    assert [(seat.threads, seat.memory_sharers) for seat in assign_seats([], None, 3, 8)] == [(3, 3), (3, 3), (2, 3)]


@pytest.mark.parametrize(("devices", "workers"), [("2", None), ("0,0", None), ("cuda", None), (None, 3)])
def test_impossible_placements_are_refused(devices, workers):
    with pytest.raises(Refusal):
        assign_seats(["0", "1"], devices, workers, 4)


def test_a_worker_can_take_several_gpus():
    gpus = ["0", "GPU-a", "2", "3", "4"]
    assert [seat.gpu for seat in assign_seats(gpus[:4], None, None, 8, each=2)] == ["0,GPU-a", "2,3"]
    assert [(seat.gpu, seat.threads) for seat in assign_seats(gpus, None, 1, 8, each=3)] == [("0,GPU-a,2", 8)]
    for visible, workers in ((gpus, None), ([], None), (gpus, 3)):
        with pytest.raises(Refusal, match="GPUs"):
            assign_seats(visible, None, workers, 8, each=2)
