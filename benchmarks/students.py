"""Measures --agreement on tables with gold values: the time that it saves, its true agreement, and its accuracy.

The folder of --data is that of `benchmarks.labels`. Each further agreement raises the one before in the same output,
and its time is the sum of those runs.
With --gold-teacher no language model runs, and the gold labels stand in for it.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import batchrun
from batchrun.core.shards import WHOLE
from batchrun.io.folder import OutputFolder
from batchrun.jobs.cohorts import read_register
from batchrun.jobs.records import last_job
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.strategy.policy import wanted_sample_rows
from batchrun.quality.metrics import interval
from batchrun.quality.students.promises import Promise
from benchmarks.labels import read_rows
from benchmarks.measure import print_table, processor, run_batchrun
from benchmarks.promises import label_table

_GOLD_SEEDS = 3
_LARGE_TABLE_ROWS = 1_000_000


def results_by_id(output: Path) -> dict[int, dict[str, Any]]:
    results = batchrun.read_results(output).select(["id", "choice", "choices", "student"]).to_pylist()
    return {int(result["id"]): result for result in results}


def share_cell(is_true: list[bool]) -> str:
    low, high = interval(sum(is_true), len(is_true))
    return f"{np.mean(is_true):.1%} ({100 * low:.1f} to {100 * high:.1f})"


def speedup_on_large_table(output: Path, account: dict[str, Any], num_options: int) -> float:
    """Extrapolate: the random rows are paid for once, and the model's share of the other rows stays as it is."""
    register = read_register(OutputFolder(output))
    assert register is not None
    num_random = wanted_sample_rows(num_options) + account["test_rows"]
    num_doubted = account["model_rows"] - num_random
    doubted_share = num_doubted / (num_doubted + account["student_rows"])
    reading_cost = register.timing.student_row / register.timing.model_row
    return 1 / (num_random / _LARGE_TABLE_ROWS + doubted_share + reading_cost)


def measure_job(manifest: Path, task: Path, output: Path, options: argparse.Namespace) -> list[list[str]]:
    flags = ["--manifest", manifest, "--task", task, "--output", output]
    seconds = 0.0
    runs = []
    for agreement in options.agreements:
        summary = run_batchrun(*flags, "--agreement", agreement, log=sys.stderr)
        seconds += summary["wall_s"]
        results = results_by_id(output)
        (account,) = summary["students"].values()
        extrapolated = speedup_on_large_table(output, account, len(results[1]["choices"])) if account["student"] else 1
        runs.append((agreement, seconds, results, account, extrapolated))

    model_seconds, of_model = measure_model_alone(flags, output, options.sample)
    sampled = list(of_model)
    gold = {number: row["label"] for number, row in enumerate(read_rows(manifest), 1)}
    model_accuracy = np.mean([of_model[number] == gold[number] for number in sampled])

    rows = []
    for agreement, seconds, results, account, extrapolated in runs:
        accuracy = np.mean([results[number]["choice"] == gold[number] for number in sampled])
        cells = [
            str(agreement),
            f"{account['student_rows'] / len(results):.0%}",
            share_cell([results[number]["choice"] == of_model[number] for number in sampled]),
            f"{accuracy:.1%} against {model_accuracy:.1%}",
            f"{seconds:,.0f} against {model_seconds:,.0f}",
            f"{model_seconds / seconds:.1f}",
            f"{extrapolated:.1f}",
        ]
        rows.append(cells)
    return rows


def measure_model_alone(flags: list[Any], output: Path, sample: int | None) -> tuple[float, dict[int, str]]:
    """Return the whole job's seconds without --agreement, and the model's labels by id. A sample gives an estimate."""
    if sample is None:
        output = output.with_suffix(".alone")
        seconds = run_batchrun(*flags, "--output", output, log=sys.stderr)["wall_s"]
        return seconds, {number: result["choice"] for number, result in results_by_id(output).items()}
    # In the same output, the model answers only those of the sample's rows that the student had.
    seconds = run_batchrun(*flags, "--sample", sample, log=sys.stderr)["estimated_s"]
    results = results_by_id(output)
    return seconds, {number: results[number]["choice"] for number in sampled_ids(output, sample)}


def sampled_ids(output: Path, count: int) -> list[int]:
    """Return the ids of the rows that --sample has drawn. In a table without ids, they are the rows' positions."""
    job = last_job(OutputFolder(output), {})
    assert job is not None
    return Indexer(job).index(WHOLE).sampled_positions(count, seed=0).tolist()


def measure_gold_teacher(manifest: Path, options: argparse.Namespace) -> list[list[str]]:
    table = pa.Table.from_pylist(read_rows(manifest))
    features = np.array(batchrun.embed(table, long="chunks")["text_embedding"].to_pylist(), np.float32)
    choices, gold = np.unique(table["label"].to_pylist(), return_inverse=True)
    rows = []
    for agreement in options.agreements:
        figures = []
        for seed in range(_GOLD_SEEDS):
            promises = [Promise("agreement", agreement)]
            random = np.random.default_rng(seed)
            labelling = label_table(features, gold, np.arange(len(gold)), choices.tolist(), promises, 0.05, random)
            figures.append([labelling.num_asked, labelling.num_by_student, np.mean(labelling.labels == gold)])
        num_asked, num_by_student, achieved = np.mean(figures, axis=0)
        shares = [num_by_student / (len(gold) - num_asked), num_by_student / len(gold)]
        rows.append([str(agreement), f"{num_asked:,.0f}", *(f"{share:.0%}" for share in shares), f"{achieved:.1%}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="NAME[:TASK]", help="with TASK, that file in place of NAME.yaml")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--agreements", type=float, nargs="+", default=[0.9, 0.95])
    parser.add_argument("--sample", type=int, help="run the model alone on only this many random rows")
    parser.add_argument("--gold-teacher", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    options = parser.parse_args()

    job_columns = ["Student's rows", "True agreement", "Accuracy", "Seconds", "Times as fast", "At a million rows"]
    gold_columns = ["Rows to teach and test", "Student's share of the rest", "Of the table", "True agreement"]
    table = [["Data", "Promise", *(gold_columns if options.gold_teacher else job_columns)]]
    for name_and_task in options.sets:
        name, _, task = name_and_task.partition(":")
        manifest = options.data / f"{name}.csv"
        with tempfile.TemporaryDirectory() as scratch:
            if options.gold_teacher:
                rows = measure_gold_teacher(manifest, options)
            else:
                output = (options.keep or Path(scratch)) / f"{name}.results"
                rows = measure_job(manifest, Path(task or manifest.with_suffix(".yaml")), output, options)
        for cells in rows:
            table.append([f"`{name}`", *cells])
            print(*table[-1], sep=" | ", file=sys.stderr, flush=True)  # The whole table can take an hour.
    print(f"{processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
