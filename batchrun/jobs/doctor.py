"""Tries each worker's devices in a process of its own, so that even a crash in a kernel becomes a finding."""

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
from batchrun.jobs.resume.meaning import load_config_for
from batchrun.jobs.workers.devices import DeviceAssignment, choose_devices, count_driver_gpus
from batchrun.runtime.load_config import LoadConfig
from batchrun.version import __version__


def examine(job: Job, with_model: bool) -> dict[str, Any]:
    problems: list[str] = []
    assignments = choose_devices(job, problems.append)
    if not problems and job.devices != "cpu" and not assignments[0].gpu and (count := count_driver_gpus()):
        problems.append(f"the driver has {count} GPU(s) that PyTorch cannot use; install a CUDA build that suits it")
    load_config = load_config_for(job, None) if with_model else None
    workers: list[dict[str, Any]] = [
        {"gpu": assignment.gpu, "threads": assignment.threads}
        | _try_devices(assignment, load_config, job.set_precision)
        for assignment in assignments
    ]
    problems += [problem for worker in workers for problem in worker["problems"]]
    return {"batchrun": __version__, "workers": workers, "problems": list(dict.fromkeys(problems))}


def _try_devices(assignment: DeviceAssignment, load_config: LoadConfig | None, precision: str | None) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((load_config, precision, assignment.memory_sharers)),
        env=os.environ | assignment.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
    )
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    if done.returncode < 0:
        cause = f"was killed by {signal.Signals(-done.returncode).name}; the model may not fit in memory"
    else:
        cause = f"failed: {one_line(Exception(*done.stderr.decode(errors='replace').splitlines()[-1:]))}"
    return {"notices": [], "problems": [f"a trial worker {cause}"]}


def finding_lines(report: dict[str, Any]) -> Iterator[str]:
    for number, worker in enumerate(report["workers"]):
        place = f"GPU {worker['gpu']}" if worker["gpu"] else "the CPU"
        yield f"Worker {number}: {place}, {worker['threads']} thread(s)"
        yield from (f"  {line}" for line in _worker_lines(worker))
    yield from (f"Problem: {problem}" for problem in report["problems"])
    if not report["problems"]:
        yield "No problem found."


def _worker_lines(worker: dict[str, Any]) -> Iterator[str]:
    if "devices" in worker:
        yield "versions: torch {torch}, transformers {transformers}".format(**worker)
        yield from (f"memory: {each['free_bytes'] / 1e9:.1f} GB free on {each['name']}" for each in worker["devices"])
        yield f"room for: a model of about {worker['largest_model'] / 1e9:.1f}B parameters in {worker['precision']}"
    if "kernels" in worker:
        results = [f"{name} {'ok' if ok else 'FAILED'}" for name, ok in worker.get("self_check", {}).items()]
        yield f"kernels: {worker['kernels']}"
        yield f"self-check: {', '.join(results) or 'no fast kernel is in use'}"
    if "model" in worker:
        yield (
            "model: it fits, with a cache of {cache_tokens:,} tokens ({bytes_per_token:,} bytes each), for up to "
            "{max_batch:,} requests at once. Its longest request has {max_length:,} tokens"
        ).format(**worker["model"])
    yield from (f"notice: {notice}" for notice in worker["notices"])


if __name__ == "__main__":
    from batchrun.runtime.diagnosis import diagnose

    print(json.dumps(diagnose(*pickle.load(sys.stdin.buffer))))
