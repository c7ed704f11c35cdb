"""Times the workloads on this source and on a revision from git, in turns, and compares their answers."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import batchrun
from benchmarks.measure import (
    ROOT,
    SMALL_MODEL,
    WORKLOAD_FOLDER,
    WORKLOADS,
    checked_out,
    print_table,
    processor,
    run_batchrun,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to batchrun.")
    parser.add_argument("revision")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    given, flags = parser.parse_known_args()
    table = [["", given.revision, "This", "Ratio", "Same answers"]]
    with tempfile.TemporaryDirectory() as scratch:
        trees = [checked_out(given.revision, Path(scratch)), ROOT]
        for workload in given.workloads:
            times, answers = {tree: list[float]() for tree in trees}, {}
            for run in range(given.runs):
                for tree in trees[:: -1 if run % 2 else 1]:
                    output = tempfile.mkdtemp(dir=scratch)
                    job = (
                        "--manifest",
                        WORKLOAD_FOLDER / f"{workload}.jsonl",
                        "--model",
                        given.model,
                        "--output",
                        output,
                    )
                    command = ["env", "-C", str(tree), sys.executable, "-m", "batchrun"]
                    times[tree].append(run_batchrun(*job, *flags, command=command)["run_s"])
                    rows = batchrun.read_results(output).to_pylist()
                    answers[tree] = {(x["id"], x["question_id"], x["choice"], x["text"]) for x in rows}
            print(workload, *times.values(), file=sys.stderr)
            before, after = map(median, times.values())
            same = f"{len(set.intersection(*answers.values()))} of {len(rows)}"
            table.append([f"`{workload}`", f"{before:.1f} s", f"{after:.1f} s", f"{after / before:.2f}", same])
    print(f"{given.model}, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
