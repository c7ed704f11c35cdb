"""Runs the workloads alternately on the working tree and on a git revision, and compares their times and results.

Request hashes and probabilities are compared bit for bit. The exit status is 1 if anything differs.
"""

import argparse
import struct
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import batchrun
from benchmarks.measure import (
    ROOT,
    SMALL_MODEL,
    WORKLOADS,
    add_data_option,
    build_revision,
    flags_of,
    named_manifest,
    print_table,
    processor,
    run_batchrun,
)

Row = dict[str, Any]
RowsByKey = dict[tuple[str, str | None], Row]  # The key is the record's id and the question's id.


class Agreement(NamedTuple):
    """Counts the result rows on which two runs agree. A row that only one run has counts as a difference."""

    rows: int  # The number of distinct rows in the two runs together.
    # Each of the other fields is the number of rows in which both runs have the same value.
    answers: int
    request_hashes: int
    probabilities: int

    @property
    def is_identical(self) -> bool:
        """Return whether the two runs agree on everything in every row."""
        return self.rows == self.answers == self.request_hashes == self.probabilities


class Measurement(NamedTuple):
    """Holds the time of each run of a workload on one source tree, and the result rows of the last run."""

    seconds: list[float]
    rows: RowsByKey


def compare_rows(before: RowsByKey, after: RowsByKey) -> Agreement:
    """Count the rows whose answers, request hashes and probabilities are the same in both runs."""
    pairs = [(before[key], after[key]) for key in before.keys() & after.keys()]
    return Agreement(
        rows=len(before.keys() | after.keys()),
        answers=sum(_answer(old) == _answer(new) for old, new in pairs),
        request_hashes=sum(old["request_hash"] == new["request_hash"] for old, new in pairs),
        probabilities=sum(_probability_bits(old) == _probability_bits(new) for old, new in pairs),
    )


def _answer(row: Row) -> list[Any]:
    return [row["choice"], row["text"], row["token_ids"]]


def _probability_bits(row: Row) -> bytes:
    """Return the row's probabilities as bytes for an exact comparison, in which NaN equals NaN and -0.0 is not 0.0."""
    probabilities = row["probabilities"] or []
    return struct.pack(f"{len(probabilities)}d", *probabilities)


def measure_in_turns(trees: list[Path], job: list[object], num_runs: int, scratch: Path) -> list[Measurement]:
    """Run the job `num_runs` times with each source tree. `job` is a list of batchrun's arguments.

    The order is reversed after each round, so that a gradual change in the machine's speed favours neither tree.
    """
    seconds: dict[Path, list[float]] = {tree: [] for tree in trees}
    last_output = {}
    order = list(trees)
    for _ in range(num_runs):
        for tree in order:
            last_output[tree] = tempfile.mkdtemp(dir=scratch)
            # `env -C` runs Python in `tree`, and `python -m` imports from there in preference to the installed package.
            command = ["env", "-C", str(tree), sys.executable, "-m", "batchrun"]
            summary = run_batchrun(*job, "--output", last_output[tree], command=command)
            seconds[tree].append(summary["run_s"])
        order.reverse()
    return [Measurement(seconds[tree], _stored_rows(last_output[tree])) for tree in trees]


def _stored_rows(output: str) -> RowsByKey:
    return {(row["id"], row["question_id"]): row for row in batchrun.read_results(output).to_pylist()}


def _table_row(workload: str, before: Measurement, after: Measurement, agreement: Agreement) -> list[str]:
    before_s = median(before.seconds)
    after_s = median(after.seconds)
    return [
        f"`{workload}`",
        f"{before_s:.1f} s",
        f"{after_s:.1f} s",
        f"{after_s / before_s:.2f}",
        f"{agreement.answers} of {agreement.rows}",
        f"{agreement.request_hashes} of {agreement.rows}",
        f"{agreement.probabilities} of {agreement.rows}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to batchrun.", allow_abbrev=False)
    parser.add_argument("revision")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, help="names of ours, or paths of manifests")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    add_data_option(parser)
    options, batchrun_flags = parser.parse_known_args()

    table = [["", options.revision, "This", "Ratio", "Same answers", "Same request hashes", "Same probabilities"]]
    agreements = []
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        manifests = {name: named_manifest(name, options.data, scratch) for name in options.workloads}
        trees = [build_revision(options.revision, scratch), ROOT]
        for workload, manifest in manifests.items():
            job = ["--manifest", manifest, "--model", options.model, *flags_of(manifest), *batchrun_flags]
            before, after = measure_in_turns(trees, job, options.runs, scratch)
            print(workload, before.seconds, after.seconds, file=sys.stderr)
            agreement = compare_rows(before.rows, after.rows)
            agreements.append(agreement)
            table.append(_table_row(workload, before, after, agreement))
    print(f"{options.model}, {processor()}\n")
    print_table(table)
    return 0 if all(agreement.is_identical for agreement in agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
