"""What every benchmark needs: the real command's summary and memory, and a name for the machine."""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.peers import is_held_to_avx2

ROOT = Path(__file__).parents[1]
WORKLOAD_FOLDER = Path(__file__).parent / "workloads"
WORKLOADS = ["fanout", "docqa", "choices", "prompts"]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHRUN = [sys.executable, "-m", "batchrun"]


def run_batchrun(*arguments: object, command: list[str] | None = None, log: IO[str] | None = None) -> dict[str, Any]:
    """The command's JSON object, with `wall_s` and `peak_bytes`: the sum of its processes' own resident peaks.

    Its messages go to `log`, or else are shown only if it fails.
    """
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as kept:
        started = time.perf_counter()
        process = psutil.Popen(
            [*(command or BATCHRUN), *map(str, arguments), "--json"], stdout=printed, stderr=log or kept
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for pid in [process.pid, *(child.pid for child in process.children())]:
                    if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                        peaks[pid] = int(peak[1]) * 1024
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
        wall_s = time.perf_counter() - started
        printed.seek(0)
        kept.seek(0)
        if process.returncode not in (0, 3):
            raise SystemExit(f"batchrun exited with {process.returncode}:\n{kept.read().decode()}")
        return json.load(printed) | {"wall_s": wall_s, "peak_bytes": sum(peaks.values())}


def source_of(revision: str, scratch: Path) -> Path:
    (tree := scratch / "revision").mkdir()
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=tree, input=archive, check=True)
    return tree


def checked_out(revision: str, scratch: Path) -> Path:
    """A folder with that revision of the source, and its kernels built."""
    tree = source_of(revision, scratch)
    build = subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=tree, capture_output=True)
    if build.returncode:
        raise SystemExit(f"{revision} does not build:\n{build.stderr.decode()}")
    return tree


def processor() -> str:
    described = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", described, re.MULTILINE))
    vectors = next(
        (name for name in ("amx_bf16", "avx512_bf16", "avx512_vnni", "avx512f", "avx2") if name in described), "no AVX2"
    )
    name = (
        f"{facts.get('model name', platform.machine())} (family {facts.get('cpu family')}, model {facts.get('model')})"
    )
    return f"{name}, {vectors}{' held to avx2' * is_held_to_avx2()}, {len(os.sched_getaffinity(0))} cores"


def native_precision() -> str:
    return "bf16" if "_bf16" in processor() and not is_held_to_avx2() else "fp32"


def print_table(rows: list[list[str]]) -> None:
    header, *body = rows
    for cells in (header, ["---"] * len(header), *body):
        print("|", " | ".join(cells), "|")


def records_of(workload: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (WORKLOAD_FOLDER / f"{workload}.jsonl").read_bytes().splitlines()]


def copies(
    workload: str,
    field: str,
    count: int,
    path: Path,
    settings: Callable[[int], dict[str, Any]],
    characters: int | None = None,
) -> Path:
    """Writes the workload again and again. Each text starts with its own number, so copies share nothing."""
    records = records_of(workload)
    with path.open("w") as file:
        for number in range(count):
            record = records[number % len(records)]
            text = f"{number}. {record[field][:characters]}"
            print(json.dumps(record | settings(number) | {"id": number, field: text}), file=file)
    return path


def save_figures(path: Path, figures: dict[str, Any]) -> None:
    """Whole, even if the process is killed."""
    (unfinished := path.with_suffix(".tmp")).write_text(json.dumps(figures, indent=1))
    unfinished.replace(path)
