"""Measures the CPU-side (host) overhead of an engine step, at a batch size that is typical of a GPU.

The model's forward pass is replaced by a stub that returns at once, so no GPU is needed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.measure import ROOT, add_data_option, build_revision, manifest_of, print_table, processor
from benchmarks.random_models import SHAPES, save_random_model, shrunk


class Scenario(NamedTuple):
    """Describes one case to measure."""

    shape: str  # The model's name in SHAPES.
    settings: dict[str, Any]  # The generation settings of every request.


class HostTimes(NamedTuple):
    """Holds the times that host_worker.py prints, in the same order. All are in seconds."""

    steady_row_s: float  # The mean time per sequence of a step in which a full batch is decoding.
    changing_step_s: float  # The mean time of a nearly full step while requests start and finish.
    longest_pause_s: float  # The longest wall-clock time between the launches of two consecutive steps.
    longest_work_s: float  # The most CPU time that the worker's thread used between two consecutive launches.


_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
SCENARIOS = {
    "Greedy": Scenario("qwen3-0.6b", {}),
    "Sampled, with a stop string": Scenario("qwen3-0.6b", _SAMPLING | {"stop": ["\n\n\n\n"]}),
    "Greedy, on a hybrid": Scenario("qwen3.5-hybrid", {}),
}


def measure(tree: Path, model: Path, settings: dict[str, Any], prompts: Path) -> HostTimes:
    """Run the host_worker.py of the source tree `tree` once, and return its times.

    The path of the prompts goes in an environment variable, because older revisions have their own prompts and would
    reject a third argument.
    """
    command = [sys.executable, "-P", str(tree / "benchmarks/host_worker.py"), str(model), json.dumps(settings)]
    environment = os.environ | {"PYTHONPATH": str(tree), "BENCHMARK_PROMPTS": str(prompts)}
    printed = subprocess.check_output(command, env=environment)
    return HostTimes(*json.loads(printed.splitlines()[-1]))


def summarise(runs: list[HostTimes]) -> list[str]:
    """Return the table's cells: the median over the runs for the two means, and the maximum for the other two."""
    return [
        f"{median(run.steady_row_s for run in runs) * 1e6:.1f} µs",
        f"{median(run.changing_step_s for run in runs) * 1e3:.1f} ms",
        f"{max(run.longest_pause_s for run in runs) * 1e3:.0f} ms",
        f"{max(run.longest_work_s for run in runs) * 1e3:.0f} ms",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REVISION", help="also measure that git revision, with its own worker")
    parser.add_argument("--runs", type=int, default=3)
    add_data_option(parser)
    options = parser.parse_args()

    table = [["", "Build", "Steady, a row", "A step, with requests coming and going", "Longest pause", "Longest work"]]
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        prompts = manifest_of("prompts", options.data, scratch)
        trees = {}
        if options.against:
            trees[options.against] = build_revision(options.against, scratch)
        trees["this"] = ROOT

        for title, scenario in SCENARIOS.items():
            model = scratch / scenario.shape
            if not model.exists():
                save_random_model(model, shrunk(SHAPES[scenario.shape]), data=options.data)
            runs_by_build: dict[str, list[HostTimes]] = {build: [] for build in trees}
            for _ in range(options.runs):
                for build, tree in trees.items():
                    runs_by_build[build].append(measure(tree, model, scenario.settings, prompts))
            table += [[title, build, *summarise(runs)] for build, runs in runs_by_build.items()]
    print(f"{processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
