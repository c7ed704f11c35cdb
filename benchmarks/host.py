"""The host's time around a step at a GPU's batch, with a network that takes no time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measure import ROOT, checked_out, print_table, processor
from benchmarks.random_models import SHAPES, save_random_model, shrunk

_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
LOADS = {
    "Greedy": ("qwen3-0.6b", {}),
    "Sampled, with a stop string": ("qwen3-0.6b", _SAMPLED | {"stop": ["\n\n\n\n"]}),
    "Greedy, on a hybrid": ("qwen3.5-hybrid", {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against", metavar="REVISION", help="also measure that revision from git, with its own worker"
    )
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    rows = [["", "Build", "Steady, a row", "A step, with requests coming and going", "Longest pause", "Longest work"]]
    with tempfile.TemporaryDirectory() as scratch:
        builds = {given.against: checked_out(given.against, Path(scratch))} if given.against else {}
        builds["this"] = ROOT
        for title, (shape, settings) in LOADS.items():
            if not (model := Path(scratch, shape)).exists():
                save_random_model(model, shrunk(SHAPES[shape]))
            turns = [{name: measure(tree, model, settings) for name, tree in builds.items()} for _ in range(given.runs)]
            for name in builds:
                row_s, step_s, *pauses_s = zip(*(turn[name] for turn in turns), strict=True)
                times = (
                    f"{median(row_s) * 1e6:.1f} µs",
                    f"{median(step_s) * 1e3:.1f} ms",
                    *(f"{max(each) * 1e3:.0f} ms" for each in pauses_s),
                )
                rows.append([title, name, *times])
    print(f"{processor()}\n")
    print_table(rows)


def measure(tree: Path, model: Path, settings: dict[str, object]) -> list[float]:
    command = [sys.executable, "-P", str(tree / "benchmarks/host_worker.py"), str(model), json.dumps(settings)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    main()
