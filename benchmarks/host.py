"""Measures the host's time around a step at a GPU's batch size, with a network that takes no time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.measure import ROOT, add_data_option, checked_out, manifest_of, print_table, processor
from benchmarks.random_models import SHAPES, save_random_model, shrunk


class Load(NamedTuple):
    """A key of SHAPES, and the settings of every request."""

    shape: str
    settings: dict[str, Any]


class HostTimes(NamedTuple):
    """What host_worker.py prints, in its order."""

    steady_row_s: float
    changing_step_s: float
    longest_pause_s: float
    longest_work_s: float


_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
LOADS = {
    "Greedy": Load("qwen3-0.6b", {}),
    "Sampled, with a stop string": Load("qwen3-0.6b", _SAMPLING | {"stop": ["\n\n\n\n"]}),
    "Greedy, on a hybrid": Load("qwen3.5-hybrid", {}),
}


def measure(tree: Path, model: Path, settings: dict[str, Any], prompts: Path) -> HostTimes:
    """Run that source tree's own host_worker.py once.

    The prompts are named in the environment because a revision that carries its own prompts takes no third argument.
    """
    command = [sys.executable, "-P", str(tree / "benchmarks/host_worker.py"), str(model), json.dumps(settings)]
    environment = os.environ | {"PYTHONPATH": str(tree), "BENCHMARK_PROMPTS": str(prompts)}
    printed = subprocess.check_output(command, env=environment)
    return HostTimes(*json.loads(printed.splitlines()[-1]))


def summarise(runs: list[HostTimes]) -> list[str]:
    """Return the table's cells: the medians of the usual times, and the worst of the longest."""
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
            trees[options.against] = checked_out(options.against, scratch)
        trees["this"] = ROOT

        for title, load in LOADS.items():
            model = scratch / load.shape
            if not model.exists():
                save_random_model(model, shrunk(SHAPES[load.shape]), data=options.data)
            runs_by_build: dict[str, list[HostTimes]] = {build: [] for build in trees}
            for _ in range(options.runs):
                for build, tree in trees.items():
                    runs_by_build[build].append(measure(tree, model, load.settings, prompts))
            table += [[title, build, *summarise(runs)] for build, runs in runs_by_build.items()]
    print(f"{processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
