"""Tests reading a process's remaining memory (its "headroom") under Linux cgroup limits, using a fake file system."""

from batchrun.runtime.device.cgroups import memory_headrooms


def write_files(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_a_version_2_limit_on_an_ancestor_counts_and_page_cache_is_free(tmp_path):
    job = "sys/fs/cgroup/slurm/job_7"
    files = {
        "proc/self/cgroup": "0::/slurm/job_7/task_0\n",
        f"{job}/task_0/memory.max": "max\n",
        f"{job}/memory.max": "1000\n",
        f"{job}/memory.current": "700\n",
        f"{job}/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    }
    write_files(tmp_path, files)
    assert list(memory_headrooms(tmp_path)) == [1000 - 700 + 50 + 150]


def test_a_version_1_limit_is_read_from_the_memory_controller(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/a\n4:memory:/a\n",
        "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "900",
        "sys/fs/cgroup/memory/a/memory.usage_in_bytes": "300",
        "sys/fs/cgroup/memory/a/memory.stat": "total_inactive_file 10\n",
    }
    write_files(tmp_path, files)
    assert list(memory_headrooms(tmp_path)) == [900 - 300 + 10]
