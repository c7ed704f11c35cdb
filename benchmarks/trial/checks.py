"""The trial's stages before the benchmark. Each gives its figures, and its problems among them."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil
from packaging.requirements import Requirement

from benchmarks import measure
from benchmarks.measure import ROOT, copies, run_batchrun, save_figures

Figures = dict[str, Any]
_RESUMED_ROWS = 1024
_TWINS = "gpu or each_family or test_preemption or layers_spread or compiles"


def environment(is_tiny: bool, scratch: Path) -> Figures:
    installed = {each.name.lower().replace("_", "-"): each.version for each in reversed([*metadata.distributions()])}
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    problems = [
        f"{each} is needed, and {installed.get(each.name, 'none')} is installed"
        for each in needed
        if not each.specifier.contains(installed.get(each.name, "0"), prereleases=True)
    ]
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"])
    found = {"python": platform.python_version(), "processor": measure.processor(), "packages": installed}
    return found | {"problems": problems}


def doctor(is_tiny: bool, scratch: Path) -> Figures:
    command = [*measure.BATCHRUN, "doctor", "--json", "--devices", "cpu" if is_tiny else "0"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def tests(is_tiny: bool, scratch: Path) -> Figures:
    """A rehearsal runs their twins for the CPU in their place, and compiles the kernels."""
    files = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    chosen = ["-k", _TWINS] if is_tiny else ["-m", "gpu"]
    workers, report = min(len(os.sched_getaffinity(0)), 12), scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-v", f"-n{workers}", f"--junitxml={report}", *chosen, *files]
    status = subprocess.run(command).returncode
    suite = ElementTree.parse(report).getroot()[0]
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    problems = [case.attrib["name"] for case in suite if {"failure", "error"} & {each.tag for each in case}]
    if not problems and (status or counts["tests"] == counts["skipped"]):
        problems.append(f"pytest ran nothing, or ended with status {status}")
    return counts | {"problems": problems}


def resume(is_tiny: bool, scratch: Path) -> Figures:
    """Kills a sampling job, and finishes it in a cache that forces preemption. An undisturbed job is the reference."""
    import batchrun
    from benchmarks.random_models import SHAPES, save_random_model, shrunk

    save_random_model(scratch / "model", shrunk(SHAPES["qwen3-0.6b"]))
    manifest = copies("prompts", "prompt", _RESUMED_ROWS, scratch / "job.jsonl", lambda _: {"max_tokens": 200})
    job = ["--manifest", manifest, "--model", scratch / "model", "--devices", "cpu" if is_tiny else "0"]
    job += ["--precision", "fp32", "--temperature", "1", "--top-k", "40"]
    output, reference = scratch / "job.results", scratch / "reference"
    slow = psutil.Popen([*measure.BATCHRUN, *map(str, job), "--max-batch", "2"])
    while slow.poll() is None and not any(output.glob("*.arrow")):
        time.sleep(0.05)
    if slow.poll() is not None:
        return {"problems": [f"the job ended with status {slow.returncode} before it could be killed"]}
    workers = slow.children(recursive=True)
    slow.kill()
    left = [each for each in psutil.wait_procs(workers, timeout=10)[1] if each.status() != psutil.STATUS_ZOMBIE]
    resumed = run_batchrun(*job, "--cache-size", "80MB", log=sys.stderr)
    run_batchrun(*job, "--output", reference, log=sys.stderr)

    rows, expected = (batchrun.read_results(each).sort_by("id") for each in (output, reference))
    same = sum(x == y for x, y in zip(*(each["token_ids"].to_pylist() for each in (rows, expected)), strict=False))
    checks = {
        "a worker outlived its job": not left,
        "the rows are not there once each": rows["id"] == expected["id"] and len(rows) == _RESUMED_ROWS,
        "the second run did not go on from the first": resumed["skipped"] > 0 and resumed["computed"] > 0,
        "there are error rows": not resumed["errors"],
        # Rounding differs with the batch, and now and then decides a near tie.
        "the answers changed": same >= 0.97 * _RESUMED_ROWS,
    }
    return {
        "resumed": resumed,
        "same_answers": same,
        "problems": [fault for fault, holds in checks.items() if not holds],
    }


def main() -> None:
    checks = {each.__name__: each for each in (environment, doctor, tests, resume)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = checks[given.check](given.tiny, Path(scratch))
    save_figures(given.save, figures)
    sys.exit("\n".join(figures["problems"]) or 0)


if __name__ == "__main__":
    main()
