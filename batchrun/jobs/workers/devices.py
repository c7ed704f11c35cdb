"""Decides how many workers a run starts, and which GPUs and cores each gets. It never imports torch."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.jobs.job import Job
from batchrun.runtime.device.cgroups import cpu_quotas
from batchrun.runtime.engines import spec_of

# CUDA stops reading CUDA_VISIBLE_DEVICES at an entry that names no device. Older SLURM releases write NoDevFiles.
_NO_DEVICE_ENTRIES = ("", "-1", "NoDevFiles")
_CUDA_SUCCESS = 0
_PRINT_GPU_COUNT = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


@dataclass(frozen=True)
class DeviceAssignment:
    """One worker's share of the machine."""

    # The worker's CUDA_VISIBLE_DEVICES, or None for the CPU. Entries may be numbers or UUIDs, and are never parsed.
    gpu: str | None
    threads: int
    memory_sharers: int = 1  # The number of workers, including this one, that share the same memory.
    cpu_ranks: int = 1  # The number of processes among which vLLM's CPU build splits the model, as it would among GPUs.

    def environment(self) -> dict[str, str]:
        """Return the environment variables that confine a process to this share."""
        return {
            "OMP_NUM_THREADS": str(self.threads),
            "MKL_NUM_THREADS": str(self.threads),
            "CUDA_VISIBLE_DEVICES": self.gpu or "",
            "BATCHRUN_CPU_RANKS": str(self.cpu_ranks),
        }


def choose_devices(job: Job, warn: Callable[[str], None]) -> list[DeviceAssignment]:
    """Find this machine's GPUs and cores, and return an assignment for each of the job's workers."""
    # `count_gpus` finds nothing without a CUDA driver, but some engines also run on other GPUs, such as AMD's.
    count = count_torch_gpus if spec_of(job.engine).runs_without_cuda else count_gpus
    gpus = [] if job.devices == "cpu" else visible_gpus(os.environ, count, warn)
    return assign_for(job, gpus, job.workers, usable_cores())


def assign_for(job: Job, gpus: list[str], workers: int | None, cores: int) -> list[DeviceAssignment]:
    """Divide these GPUs and cores among the workers, according to the job's flags and its engine."""
    gpus_per_worker = job.gpus_per_worker or 1
    if spec_of(job.engine).has_cpu_ranks and job.devices == "cpu":
        return [replace(assignment, cpu_ranks=gpus_per_worker) for assignment in _assign_cpu(workers or 1, cores)]
    return assign_devices(gpus, devices=job.devices, workers=workers, cores=cores, gpus_per_worker=gpus_per_worker)


def assign_devices(
    gpus: list[str], devices: str | None, workers: int | None, cores: int, gpus_per_worker: int = 1
) -> list[DeviceAssignment]:
    """Return an assignment for each worker. `devices` and `workers` are --devices and --workers, or None if unset.

    By default there are as many workers as the GPUs can hold, or one on the CPU if there is no GPU.
    """
    if devices not in (None, "cpu"):
        gpus = [_named_gpu(gpus, name.strip()) for name in str(devices).split(",")]
        if len(set(gpus)) < len(gpus):
            raise Refusal(f"--devices {devices} names a GPU twice")
    if gpus_per_worker > 1:
        leaves_gpus_idle = workers is None and len(gpus) % gpus_per_worker != 0
        if len(gpus) < gpus_per_worker or leaves_gpus_idle:
            raise Refusal(
                f"--gpus-per-worker {gpus_per_worker} needs a multiple of {gpus_per_worker} GPUs, "
                f"and {len(gpus)} are in use"
            )
    if not gpus:
        return _assign_cpu(workers or 1, cores)

    if workers is None:
        workers = len(gpus) // gpus_per_worker
    if workers * gpus_per_worker > len(gpus):
        raise Refusal(
            f"--workers {workers} is more than the {len(gpus)} GPUs in use can hold; a worker takes {gpus_per_worker}"
        )
    threads = max(cores // workers, 1)
    assignments = []
    for first_gpu in range(0, workers * gpus_per_worker, gpus_per_worker):
        worker_gpus = gpus[first_gpu : first_gpu + gpus_per_worker]
        assignments.append(DeviceAssignment(gpu=",".join(worker_gpus), threads=threads))
    return assignments


def _assign_cpu(num_workers: int, cores: int) -> list[DeviceAssignment]:
    """Divide the cores evenly. The first workers get the remainder, and every worker gets at least one thread."""
    cores_per_worker, spare_cores = divmod(cores, num_workers)
    assignments = []
    for number in range(num_workers):
        threads = cores_per_worker + 1 if number < spare_cores else cores_per_worker
        assignments.append(DeviceAssignment(gpu=None, threads=max(threads, 1), memory_sharers=num_workers))
    return assignments


def _named_gpu(gpus: list[str], name: str) -> str:
    """Return the GPU that an item of --devices names.

    A number is an index into the visible GPUs, as in PyTorch. Any other name, such as a UUID, must be in `gpus`.
    """
    if name.isdecimal() and int(name) < len(gpus):
        return gpus[int(name)]
    if not name.isdecimal() and name in gpus:
        return name
    visible = f"{len(gpus)} GPUs are visible, numbered from 0" if gpus else "PyTorch can use no GPU here"
    raise Refusal(f"--devices names {name!r}, but {visible}; give 'cpu' or GPU numbers like 0,1")


def visible_gpus(environment: Mapping[str, str], count: Callable[[], int], warn: Callable[[str], None]) -> list[str]:
    """Return the GPUs that may be used, as entries of CUDA_VISIBLE_DEVICES. `count` says how many PyTorch sees."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(count())]

    entries = []
    for item in listed.split(","):
        entry = item.strip()
        if entry in _NO_DEVICE_ENTRIES:
            break
        if entry not in entries:
            entries.append(entry)
    # Do not truncate the list to `count()`. A process sees only one MIG instance (a partition of a GPU), however many
    # are listed, so the count may be too low.
    if entries and count() == 0:
        warn(f"CUDA_VISIBLE_DEVICES is {listed}, but PyTorch can use no GPU here")
        return []
    return entries


def _cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def count_driver_gpus() -> int:
    """Return the number of GPUs that the CUDA driver sees, whether or not PyTorch can use them."""
    driver = _cuda_driver()
    count = ctypes.c_int(0)
    if driver and driver.cuInit(0) == _CUDA_SUCCESS:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def count_gpus() -> int:
    """Return the number of CUDA GPUs that PyTorch can use. Without a CUDA driver, skip the slow import of torch."""
    return count_torch_gpus() if _cuda_driver() else 0


def count_torch_gpus() -> int:
    """Ask PyTorch how many GPUs it can use, in a subprocess so that this process need not import torch."""
    # -P keeps the current folder off sys.path.
    probe = subprocess.run([sys.executable, "-P", "-c", _PRINT_GPU_COUNT], capture_output=True, text=True, check=False)
    words = probe.stdout.split()
    if words and words[-1].isdigit():  # The count comes last, after anything that the imports printed.
        return int(words[-1])
    return 0


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of physical cores available to this process, capped by its cgroup quota and OMP_NUM_THREADS.

    `root` is the folder that holds /sys and /proc.
    """
    logical_cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    physical_cores = {_physical_core_of(cpu, root) for cpu in logical_cpus}
    limits = [len(physical_cores), *cpu_quotas(root)]
    omp_threads = os.environ.get("OMP_NUM_THREADS", "")
    if omp_threads.isdecimal() and int(omp_threads) > 0:
        limits.append(int(omp_threads))
    return min(limits)


def _physical_core_of(cpu: int, root: Path) -> str:
    """Return an identifier that is the same for all hyperthreads of one core."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
