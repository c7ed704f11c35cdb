"""Runs one of the correctness checks that scripts/gpu-trial makes before its benchmarks.

Each check saves its metrics, which include a list of "problems". It fails if that list is not empty. With --tiny, the
check is rehearsed on the CPU.
"""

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
from xml.etree import ElementTree

import psutil
from packaging.requirements import Requirement

from benchmarks import measure
from benchmarks.measure import (
    ROOT,
    Metrics,
    add_data_option,
    numbered_copies,
    records_of,
    run_batchrun,
    save_metrics,
    write_jsonl,
)

_RESUMED_ROWS = 1024
_TINY_RESUMED_ROWS = 128
_CACHE_KB_PER_ROW = 80  # This is far less than a row needs.
# A resumed job must reproduce this fraction of the answers. It is below 1 because rounding depends on the batch, and
# occasionally changes the choice between two nearly tied tokens.
_MIN_SAME_ANSWERS = 0.97
_ENCODED_TEXTS = 8192
_TINY_ENCODED_TEXTS = 32
_ENCODED_CHARACTERS = 400
_MAX_TEST_WORKERS = 12
# This `pytest -k` expression selects the tests to run with --tiny.
_REHEARSED_TESTS = "gpu or each_family or test_preemption or layers_spread or compiles or whole_pass"


def check_environment(options: argparse.Namespace, scratch: Path) -> Metrics:
    """List the installed packages. A dependency that is missing or of another version is a problem."""
    installed: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = distribution.name.lower().replace("_", "-")
        installed.setdefault(name, distribution.version)  # The first on the path is the one that is imported.

    left_out = Path(__file__).with_name("left-out.txt").read_text().splitlines()
    problems = []
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(line)
        installed_version = installed.get(requirement.name, "0")  # A missing package counts as version 0.
        if requirement.name not in left_out and not requirement.specifier.contains(installed_version, prereleases=True):
            problems.append(f"{requirement} is needed, and {installed.get(requirement.name, 'none')} is installed")

    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"])  # Its output goes to the trial's log.
    return {
        "python": platform.python_version(),
        "processor": measure.processor(),
        "packages": installed,
        "problems": problems,
    }


def check_doctor(options: argparse.Namespace, scratch: Path) -> Metrics:
    command = [*measure.BATCHRUN, "doctor", "--json", "--devices", _device(options)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def check_encoders(options: argparse.Namespace, scratch: Path) -> Metrics:
    """Time a classifier of BERT-base's shape, and compare its answers with those of the plain kernels.

    Embedding models share its kernels, but their library needs SciPy, which is not carried.
    """
    from benchmarks.gpu import compared
    from benchmarks.random_models import save_random_classifier

    model = save_random_classifier(scratch / "model", is_tiny=options.tiny, data=options.data)
    count = _TINY_ENCODED_TEXTS if options.tiny else _ENCODED_TEXTS
    texts = numbered_copies(
        records_of("prompts", options.data), text_field="prompt", count=count, max_characters=_ENCODED_CHARACTERS
    )
    records = [{"id": index, "type": "classifier", "document": text["prompt"]} for index, text in enumerate(texts)]
    job = ["--manifest", write_jsonl(scratch / "job.jsonl", records), "--model", model, "--devices", _device(options)]
    summary = run_batchrun(*job, log=sys.stderr)
    run_batchrun(*job, "--kernels", "plain", "--output", scratch / "plain", log=sys.stderr)

    difference = compared(scratch / "job.results", scratch / "plain")
    problems = [difference.pop("problem")] if "problem" in difference else []
    return summary | difference | {"texts_per_s": count / summary["run_s"], "problems": problems}


def check_tests(options: argparse.Namespace, scratch: Path) -> Metrics:
    """Run the tests marked `gpu`. With --tiny, run their CPU equivalents and the kernel compilation tests instead."""
    files = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    selection = ["-k", _REHEARSED_TESTS] if options.tiny else ["-m", "gpu"]
    num_workers = min(len(os.sched_getaffinity(0)), _MAX_TEST_WORKERS)
    report = scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-v", f"-n{num_workers}", f"--junitxml={report}", *selection, *files]
    status = subprocess.run(command).returncode

    suite = ElementTree.parse(report).getroot()[0]
    counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
    problems = [case.attrib["name"] for case in suite if _has_failed(case)]
    ran_nothing = counts["tests"] == counts["skipped"]
    run_failed = status != 0 or ran_nothing
    if run_failed and not problems:
        problems.append(f"pytest ran nothing, or ended with status {status}")
    return counts | {"problems": problems}


def _has_failed(test_case: ElementTree.Element) -> bool:
    return any(child.tag in ("failure", "error") for child in test_case)


def check_resume(options: argparse.Namespace, scratch: Path) -> Metrics:
    """Kill a sampling job, resume it, and compare its answers with those of an uninterrupted run.

    The resumed run gets a KV cache that is small enough to force preemption.
    """
    import batchrun

    num_rows = _TINY_RESUMED_ROWS if options.tiny else _RESUMED_ROWS
    job = _write_sampling_job(options, scratch, num_rows)
    output = scratch / "job.results"
    reference_output = scratch / "reference"

    # The tiny batch slows the job down, so that it is still running when its first file of results appears.
    slow_job = psutil.Popen([*measure.BATCHRUN, *job, "--max-batch", "2"])
    while slow_job.poll() is None and not any(output.glob("*.arrow")):
        time.sleep(0.05)
    if slow_job.poll() is not None:
        return {"problems": [f"the job ended with status {slow_job.returncode} before it could be killed"]}
    surviving_workers = _kill_and_find_survivors(slow_job)
    resumed = run_batchrun(*job, "--cache-size", f"{_CACHE_KB_PER_ROW * num_rows}KB", log=sys.stderr)
    run_batchrun(*job, "--output", reference_output, log=sys.stderr)

    rows = batchrun.read_results(output).sort_by("id")
    expected = batchrun.read_results(reference_output).sort_by("id")
    answer_pairs = zip(rows["token_ids"].to_pylist(), expected["token_ids"].to_pylist(), strict=False)
    num_same = sum(answer == expected_answer for answer, expected_answer in answer_pairs)

    problems = []
    if surviving_workers:
        problems.append("a worker outlived its job")
    if rows["id"] != expected["id"] or len(rows) != num_rows:
        problems.append("the rows are not there once each")
    # A real resume skips the rows that the killed run had stored, and computes the rest.
    if not resumed["skipped"] or not resumed["computed"]:
        problems.append("the second run did not go on from the first")
    if resumed["errors"]:
        problems.append("there are error rows")
    if num_same < _MIN_SAME_ANSWERS * num_rows:
        problems.append("the answers changed")
    return {"resumed": resumed, "same_answers": num_same, "problems": problems}


def _write_sampling_job(options: argparse.Namespace, scratch: Path, num_rows: int) -> list[str]:
    """Save a tiny model and job.jsonl, and return the job's flags."""
    from benchmarks.random_models import SHAPES, save_random_model, shrunk

    model = scratch / "model"
    save_random_model(model, shrunk(SHAPES["qwen3-0.6b"]), data=options.data)
    records = numbered_copies(
        records_of("prompts", options.data),
        text_field="prompt",
        count=num_rows,
        settings=lambda: {"max_tokens": 200},
    )
    manifest = write_jsonl(scratch / "job.jsonl", records)
    flags = ["--manifest", str(manifest), "--model", str(model), "--devices", _device(options)]
    return [*flags, "--precision", "fp32", "--temperature", "1", "--top-k", "40"]


def _kill_and_find_survivors(job: psutil.Popen) -> list[psutil.Process]:
    """Kill the job's own process, and return those of its workers that do not end by themselves."""
    workers = job.children(recursive=True)
    job.kill()
    _, remaining = psutil.wait_procs(workers, timeout=10)
    return [worker for worker in remaining if worker.status() != psutil.STATUS_ZOMBIE]


def _device(options: argparse.Namespace) -> str:
    return "cpu" if options.tiny else "0"


CHECKS = {
    "environment": check_environment,
    "doctor": check_doctor,
    "encoders": check_encoders,
    "tests": check_tests,
    "resume": check_resume,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--tiny", action="store_true")
    add_data_option(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        metrics = CHECKS[options.check](options, Path(scratch))
    save_metrics(options.save, metrics)
    if metrics["problems"]:
        sys.exit("\n".join(metrics["problems"]))


if __name__ == "__main__":
    main()
