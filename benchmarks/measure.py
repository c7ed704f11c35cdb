"""Helpers that the benchmarks share, to load workloads, time the batchrun command and describe the machine.

A workload is a named set of input records, and a manifest is the JSONL file that holds them. `data` is always an
optional folder of real manifests, which replace the generated workloads. `scratch` is always a temporary folder.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.peers import is_held_to_avx2
from benchmarks.workloads import Record, generate

ROOT = Path(__file__).parents[1]
# Engines and git revisions are compared on these workloads by default.
WORKLOADS = ["fanout", "docqa", "choices", "prompts", "labels", "extract"]
# In `labels` the question comes first, so that all texts share it, as it does in a task's run on short texts.
_SETTINGS_OF_WORKLOADS = {"labels": {"layout": "question-first"}}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHRUN = [sys.executable, "-m", "batchrun"]

_FINISHED_STATUSES = (0, 3)  # 3 means that the job finished with error rows.
_MEMORY_POLL_SECONDS = 0.1
_VECTOR_EXTENSIONS = ("amx_bf16", "avx512_bf16", "avx512_vnni", "avx512f", "avx2")  # The best comes first.

Metrics = dict[str, Any]  # Measured values by name, such as the summary that `batchrun --json` prints.


def add_data_option(parser: argparse.ArgumentParser) -> None:
    """Add `--data`, whose value is the `data` argument of `records_of` and `manifest_of`."""
    parser.add_argument(
        "--data",
        type=lambda text: Path(text).resolve(),  # Some benchmarks run commands in other folders.
        metavar="FOLDER",
        help="real workloads to use in place of the generated ones: docs/internals/performance.md lists the files",
    )


def records_of(workload: str, data: Path | None = None) -> list[Record]:
    """Read a workload's records from the folder `data`, or generate them if `data` is None."""
    if data is None:
        return generate(workload)
    return read_jsonl(_real_manifest(workload, data))


def manifest_of(workload: str, data: Path | None, scratch: Path) -> Path:
    """Return the path of a workload's manifest in the folder `data`. If `data` is None, generate one in `scratch`."""
    if data is not None:
        return _real_manifest(workload, data)
    folder = scratch / "workloads"
    folder.mkdir(exist_ok=True)
    return write_jsonl(folder / f"{workload}.jsonl", generate(workload))


def named_manifest(name: str, data: Path | None, scratch: Path) -> Path:
    """Resolve a value of `--workloads`, which is either a name in WORKLOADS or a path, to the path of a manifest."""
    if name in WORKLOADS:
        return manifest_of(name, data, scratch)
    return Path(name).resolve()


def settings_of(manifest: Path) -> dict[str, str]:
    """Return the settings that a workload is run with, beyond those in its records."""
    return _SETTINGS_OF_WORKLOADS.get(manifest.stem, {})


def flags_of(manifest: Path) -> list[str]:
    """Return `settings_of` as flags."""
    return [f"--{name}={value}" for name, value in settings_of(manifest).items()]


def _real_manifest(workload: str, data: Path) -> Path:
    path = data / f"{workload}.jsonl"
    if not path.is_file():
        raise SystemExit(
            f"--data {data} has no {path.name}, which this benchmark needs. See docs/internals/performance.md."
        )
    return path


def read_jsonl(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def write_jsonl(path: Path, records: Iterable[Record]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def numbered_copies(
    records: list[Record],
    *,
    text_field: str,
    count: int,
    settings: Callable[[], Record] = dict,
    max_characters: int | None = None,
) -> list[Record]:
    """Repeat the records until there are `count`. Each text starts with its own number, so copies share no prefix.

    `settings` is called for each copy, and returns fields to add to it. `max_characters` truncates each text.
    """
    copies = []
    for number in range(count):
        record = records[number % len(records)]
        text = f"{number}. {record[text_field][:max_characters]}"
        copies.append(record | settings() | {"id": number, text_field: text})
    return copies


def run_batchrun(*arguments: object, command: list[str] | None = None, log: IO[str] | None = None) -> Metrics:
    """Run batchrun with `--json`, and return the summary that it prints, with `wall_s` and `peak_bytes` added.

    `wall_s` is the time of the whole process, while a job's own `run_s` leaves out loading the model. `peak_bytes` is
    the sum of the peak resident memory of each process. `command` replaces BATCHRUN as the program to start. Standard
    error goes to `log` if that is given, and otherwise is shown only on failure.
    """
    command_line = [*(command or BATCHRUN), *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        started = time.perf_counter()
        process = psutil.Popen(command_line, stdout=stdout, stderr=log or stderr)
        peak_bytes = _wait_and_measure_memory(process)
        wall_s = time.perf_counter() - started

        if process.returncode not in _FINISHED_STATUSES:
            stderr.seek(0)
            raise SystemExit(f"batchrun exited with {process.returncode}:\n{stderr.read().decode()}")
        stdout.seek(0)
        return json.load(stdout) | {"wall_s": wall_s, "peak_bytes": peak_bytes}


def _wait_and_measure_memory(process: psutil.Popen) -> int:
    """Wait for the process to end, and return the sum of its own and its children's peak resident bytes."""
    peak_bytes_by_pid: dict[int, int] = {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):  # A process may end while it is being read.
            for member in [process, *process.children()]:
                status = Path(f"/proc/{member.pid}/status").read_text()
                peak_kib = re.search(r"VmHWM:\s*(\d+)", status)  # This is the high-water mark of resident memory.
                if peak_kib:
                    peak_bytes_by_pid[member.pid] = int(peak_kib[1]) * 1024
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(_MEMORY_POLL_SECONDS)
    return sum(peak_bytes_by_pid.values())


def unpack_revision(revision: str, scratch: Path) -> Path:
    """Unpack a git revision of the source into `scratch`, and return its folder."""
    tree = scratch / "revision"
    tree.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x"], cwd=tree, input=archive, check=True)
    return tree


def build_revision(revision: str, scratch: Path) -> Path:
    """Unpack a git revision of the source into `scratch`, build its kernels, and return its folder."""
    tree = unpack_revision(revision, scratch)
    build = subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=tree, capture_output=True)
    if build.returncode:
        raise SystemExit(f"{revision} does not build:\n{build.stderr.decode()}")
    return tree


def processor() -> str:
    """Return one line that names the processor, its best vector extension and the cores that we may use."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", cpuinfo, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    extension = next((flag for flag in _VECTOR_EXTENSIONS if flag in cpuinfo), "no AVX2")
    if is_held_to_avx2():
        extension += " held to avx2"
    num_cores = len(os.sched_getaffinity(0))
    return f"{name} (family {fields.get('cpu family')}, model {fields.get('model')}), {extension}, {num_cores} cores"


def native_precision() -> str:
    """Return "bf16" if the processor has instructions for it and AVX2 is not being forced, or "fp32" otherwise."""
    if "_bf16" in processor() and not is_held_to_avx2():
        return "bf16"
    return "fp32"


def print_table(rows: list[list[str]]) -> None:
    """Print a Markdown table. The first row is its header."""
    header, *body = rows
    rule = ["---"] * len(header)
    for cells in (header, rule, *body):
        print("|", " | ".join(cells), "|")


def save_metrics(path: Path, metrics: Metrics) -> None:
    """Write the metrics as JSON, atomically, so that killing the process cannot leave a partial file."""
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text(json.dumps(metrics, indent=1))
    unfinished.replace(path)
