"""Tests how GPUs and cores are found and shared out among workers. No test needs a GPU."""

import pytest

from batchrun.core.errors import Refusal
from batchrun.jobs.workers.devices import assign_devices, usable_cores, visible_gpus

FIVE_GPUS = ["0", "GPU-a", "2", "3", "4"]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (None, ["0", "1"]),
        ("3,1", ["3", "1"]),
        ("GPU-8f6c, GPU-11aa", ["GPU-8f6c", "GPU-11aa"]),
        ("MIG-a,MIG-b,MIG-c", ["MIG-a", "MIG-b", "MIG-c"]),
        ("", [""]),  # One worker, on the CPU.
        ("2,-1,0", ["2"]),  # CUDA ignores an invalid entry and everything after it.
    ],
)
def test_each_cuda_visible_devices_entry_is_passed_verbatim_to_one_worker(listed, expected):
    environment = {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}
    gpus = visible_gpus(environment, count=lambda: 2, warn=print)
    assignments = assign_devices(gpus, devices=None, workers=None, cores=6)
    assert [assignment.environment()["CUDA_VISIBLE_DEVICES"] for assignment in assignments] == expected


def test_listed_gpus_that_cannot_be_used_are_reported():
    warnings = []
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "0"}, count=lambda: 0, warn=warnings.append) == []
    assert "can use no GPU" in warnings[0]


def test_device_indices_are_relative_to_the_visible_gpus():
    assignments = assign_devices(["3", "1", "GPU-x"], devices="1,GPU-x", workers=None, cores=4)
    assert [assignment.gpu for assignment in assignments] == ["1", "GPU-x"]


def test_cpu_workers_split_cores_and_memory():
    assignments = assign_devices([], devices=None, workers=3, cores=8)
    assert [assignment.threads for assignment in assignments] == [3, 3, 2]
    assert [assignment.memory_sharers for assignment in assignments] == [3, 3, 3]


@pytest.mark.parametrize(("devices", "workers"), [("2", None), ("0,0", None), ("cuda", None), (None, 3)])
def test_impossible_placements_are_refused(devices, workers):
    with pytest.raises(Refusal):
        assign_devices(["0", "1"], devices=devices, workers=workers, cores=4)


def test_a_worker_can_take_several_gpus():
    assignments = assign_devices(FIVE_GPUS[:4], devices=None, workers=None, cores=8, gpus_per_worker=2)
    assert [assignment.gpu for assignment in assignments] == ["0,GPU-a", "2,3"]


def test_gpus_may_stay_idle_if_the_number_of_workers_is_given():
    (assignment,) = assign_devices(FIVE_GPUS, devices=None, workers=1, cores=8, gpus_per_worker=3)
    assert assignment.gpu == "0,GPU-a,2"
    assert assignment.threads == 8


@pytest.mark.parametrize(("gpus", "workers"), [(FIVE_GPUS, None), ([], None), (FIVE_GPUS, 3)])
def test_gpus_that_do_not_make_enough_whole_pairs_are_refused(gpus, workers):
    with pytest.raises(Refusal, match="GPUs"):
        assign_devices(gpus, devices=None, workers=workers, cores=8, gpus_per_worker=2)


def cgroup_v1_files(quota):
    """Return cgroup v1 files in which a quota of "100" allows one core, and "-1" means no limit."""
    return {
        "proc/self/cgroup": "3:cpu,cpuacct:/",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
    }


# In cgroup v2, cpu.max holds "QUOTA PERIOD". Here the parent allows 2.5 cores, and the child has no limit.
QUOTA_ON_PARENT_CGROUP = {
    "proc/self/cgroup": "0::/a/b",
    "sys/fs/cgroup/a/cpu.max": "250000 100000",
    "sys/fs/cgroup/a/b/cpu.max": "max 9",
}
QUOTA_OF_HALF_A_CORE = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({}, 3),
        (QUOTA_ON_PARENT_CGROUP, 2),
        (QUOTA_OF_HALF_A_CORE, 1),
        (cgroup_v1_files(quota="200"), 2),
        (cgroup_v1_files(quota="-1"), 3),
    ],
)
def test_threads_follow_physical_cores_and_the_quota(tmp_path, monkeypatch, cgroup_files, expected):
    files = dict(cgroup_files)
    for cpu in range(16):  # Eight cores, with two hyperthreads each.
        core = cpu % 8
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{core},{core + 8}"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 8, 9})  # These CPUs are on three physical cores.
    assert usable_cores(tmp_path) == expected
