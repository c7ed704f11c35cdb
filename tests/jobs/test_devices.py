import pytest

from batchrun.core.errors import Refusal
from batchrun.jobs.workers.devices import assign_devices, usable_cores, visible_gpus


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
    assignments = assign_devices(gpus, None, None, cores=6)
    assert [assignment.environment()["CUDA_VISIBLE_DEVICES"] for assignment in assignments] == (expected or [""])


def test_listed_gpus_that_cannot_be_used_are_reported():
    warnings = []
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "0"}, lambda: 0, warnings.append) == []
    assert "can use no GPU" in warnings[0]


def test_devices_count_within_the_visible_ones():
    assert [assignment.gpu for assignment in assign_devices(["3", "1", "GPU-x"], "1,GPU-x", None, 4)] == ["1", "GPU-x"]


def test_cpu_workers_split_cores_and_memory():
    assert [(assignment.threads, assignment.memory_sharers) for assignment in assign_devices([], None, 3, 8)] == [
        (3, 3),
        (3, 3),
        (2, 3),
    ]


@pytest.mark.parametrize(("devices", "workers"), [("2", None), ("0,0", None), ("cuda", None), (None, 3)])
def test_impossible_placements_are_refused(devices, workers):
    with pytest.raises(Refusal):
        assign_devices(["0", "1"], devices, workers, 4)


def test_a_worker_can_take_several_gpus():
    gpus = ["0", "GPU-a", "2", "3", "4"]
    assert [assignment.gpu for assignment in assign_devices(gpus[:4], None, None, 8, gpus_per_worker=2)] == [
        "0,GPU-a",
        "2,3",
    ]
    assert [
        (assignment.gpu, assignment.threads) for assignment in assign_devices(gpus, None, 1, 8, gpus_per_worker=3)
    ] == [("0,GPU-a,2", 8)]
    for visible, workers in ((gpus, None), ([], None), (gpus, 3)):
        with pytest.raises(Refusal, match="GPUs"):
            assign_devices(visible, None, workers, 8, gpus_per_worker=2)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 3),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 9",
            },
            2,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        *(
            (
                {
                    "proc/self/cgroup": "3:cpu,cpuacct:/",
                    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
                },
                count,
            )
            for quota, count in (("200", 2), ("-1", 3))
        ),
    ],
)
def test_threads_follow_physical_cores_and_the_quota(tmp_path, monkeypatch, files, expected):
    siblings = {
        f"sys/devices/system/cpu/cpu{x}/topology/thread_siblings_list": f"{x % 8},{x % 8 + 8}" for x in range(16)
    }
    for name, text in (siblings | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 8, 9})
    assert usable_cores(tmp_path) == expected
