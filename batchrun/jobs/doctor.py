"""Checks that this machine can run a job, for `batchrun doctor`.

Each worker's devices are tested in a separate "trial" process, so that even a crash in a kernel can be reported as a
problem. That process runs this module as a script.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from batchrun.core.errors import one_line
from batchrun.jobs.job import Job
from batchrun.jobs.resume.model_identity import load_config_for
from batchrun.jobs.workers.devices import DeviceAssignment, choose_devices, count_driver_gpus
from batchrun.runtime.load_config import LoadConfig
from batchrun.version import __version__


def examine(job: Job, with_model: bool) -> dict[str, Any]:
    """Return the report that `batchrun doctor --json` prints. With `with_model`, each worker also loads the model."""
    problems: list[str] = []
    assignments = choose_devices(job, warn=problems.append)
    fell_back_to_cpu = job.devices != "cpu" and not assignments[0].gpu
    if fell_back_to_cpu and not problems:
        num_gpus = count_driver_gpus()
        if num_gpus:
            problems.append(
                f"the driver has {num_gpus} GPU(s) that PyTorch cannot use; install a CUDA build that suits it"
            )

    load_config = load_config_for(job, folder=None) if with_model else None
    workers = []
    for assignment in assignments:
        findings = _try_devices(assignment, load_config, job.fixed_precision)
        workers.append({"gpu": assignment.gpu, "threads": assignment.threads} | findings)
        problems += findings["problems"]
    distinct_problems = list(dict.fromkeys(problems))
    return {"batchrun": __version__, "workers": workers, "problems": distinct_problems}


def _try_devices(assignment: DeviceAssignment, load_config: LoadConfig | None, precision: str | None) -> dict[str, Any]:
    """Run the diagnosis in a new process on one worker's devices, and return its findings."""
    trial = subprocess.run(
        [sys.executable, "-P", "-m", __name__],  # -P keeps the working directory off the import path.
        input=pickle.dumps((load_config, precision, assignment.memory_sharers)),
        env=os.environ | assignment.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
    )
    if trial.returncode == 0:
        return json.loads(trial.stdout.splitlines()[-1])  # Libraries may have printed lines before it.
    if trial.returncode < 0:  # A return code of -N means that signal N killed the process.
        signal_name = signal.Signals(-trial.returncode).name
        cause = f"was killed by {signal_name}; the model may not fit in memory"
    else:
        error_lines = trial.stderr.decode(errors="replace").splitlines()
        last_line = error_lines[-1] if error_lines else ""
        cause = f"failed: {one_line(Exception(last_line))}"  # `one_line` shortens a message, but takes an exception.
    return {"notices": [], "problems": [f"a trial worker {cause}"]}


def finding_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield the report of `examine` as lines for a person to read."""
    for number, worker in enumerate(report["workers"]):
        hardware = f"GPU {worker['gpu']}" if worker["gpu"] else "the CPU"
        yield f"Worker {number}: {hardware}, {worker['threads']} thread(s)"
        for line in _worker_lines(worker):
            yield f"  {line}"
    for problem in report["problems"]:
        yield f"Problem: {problem}"
    if not report["problems"]:
        yield "No problem found."


def _worker_lines(worker: dict[str, Any]) -> Iterator[str]:
    """Yield one worker's findings. If its trial stopped early, the keys of the later steps are missing."""
    if "devices" in worker:
        yield f"versions: torch {worker['torch']}, transformers {worker['transformers']}"
        for device in worker["devices"]:
            yield f"memory: {device['free_bytes'] / 1e9:.1f} GB free on {device['name']}"
        yield f"room for: a model of about {worker['largest_model'] / 1e9:.1f}B parameters in {worker['precision']}"
    if "kernels" in worker:
        yield f"kernels: {worker['kernels']}"
        yield f"self-check: {_describe_self_check(worker.get('self_check', {}))}"
    if "model" in worker:
        yield (
            "model: it fits, with a cache of {cache_tokens:,} tokens ({bytes_per_token:,} bytes each), for up to "
            "{max_batch:,} requests at once. Its longest request has {max_length:,} tokens"
        ).format(**worker["model"])
    for notice in worker["notices"]:
        yield f"notice: {notice}"


def _describe_self_check(passed_by_kernel: dict[str, bool]) -> str:
    if not passed_by_kernel:
        return "no fast kernel is in use"
    results = []
    for kernel, passed in passed_by_kernel.items():
        verdict = "ok" if passed else "FAILED"
        results.append(f"{kernel} {verdict}")
    return ", ".join(results)


def _run_trial() -> None:
    """Run the diagnosis inside the subprocess that `_try_devices` starts. Only that subprocess imports torch."""
    from batchrun.runtime.diagnosis import diagnose

    load_config, precision, memory_sharers = pickle.load(sys.stdin.buffer)
    print(json.dumps(diagnose(load_config, precision, memory_sharers)))


if __name__ == "__main__":
    _run_trial()
