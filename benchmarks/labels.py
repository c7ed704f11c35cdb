"""Measures the labels that a task gives by default, and after `batchrun tune`, on tables with gold values.

The folder of --data holds NAME.csv, with the columns `text` and `label`, and a task NAME.yaml with one question, `q`.
The policy was developed on the first 900 rows of each table, so only later rows are judged.
"""

import argparse
import csv
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import batchrun
from batchrun.core.settings.table import DEFAULT_ENCODER, DEFAULT_MODEL
from batchrun.quality.metrics import interval
from batchrun.quality.tuning import macro_f1
from benchmarks.measure import print_table, processor, run_batchrun

Row = dict[str, str]

FIRST_JUDGED_ROW = 900
GOLD_ROWS = 200  # `tune` gets the table's first rows.
DOMINANT_SHARE = 0.95
BOOTSTRAP_SAMPLES = 1000


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path: Path, rows: list[Row]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "label"])
        writer.writeheader()
        writer.writerows(rows)
    return path


def dominated_by(label: str, rows: list[Row], count: int) -> list[Row]:
    """Return `count` rows, of which 95% have this label."""
    num_dominant = round(DOMINANT_SHARE * count)
    dominant = [row for row in rows if row["label"] == label]
    others = [row for row in rows if row["label"] != label]
    return dominant[:num_dominant] + others[: count - num_dominant]


def quality_cells(rows: list[Row], predicted: list[str]) -> list[str]:
    """Return the macro F1 and the accuracy, each with its 95% interval."""
    _, codes = np.unique([row["label"] for row in rows] + predicted, return_inverse=True)
    gold, predictions = np.split(codes, 2)
    resamples = np.random.default_rng(0).integers(len(gold), size=(BOOTSTRAP_SAMPLES, len(gold)))
    low, high = np.percentile([macro_f1(gold[picked], predictions[picked]) for picked in resamples], [2.5, 97.5])
    num_correct = int((gold == predictions).sum())
    lowest, highest = interval(num_correct, len(gold))
    return [
        f"{macro_f1(gold, predictions):.3f} ({low:.2f} to {high:.2f})",
        f"{num_correct / len(gold):.1%} ({lowest:.0%} to {highest:.0%})",
    ]


def run_task(rows: list[Row], task: Path, folder: Path, *flags: str) -> tuple[list[dict], dict]:
    """Run a task on the rows. Return its results in their order, and its summary."""
    manifest = write_rows(folder / "rows.csv", rows)
    summary = run_batchrun("--manifest", manifest, "--task", task, *flags)
    results = batchrun.read_results(folder / "rows.results").to_pylist()
    return sorted(results, key=lambda result: int(result["id"])), summary


def measure_default(rows: list[Row], task: Path, folder: Path, model: str) -> list[str]:
    results, summary = run_task(rows, task, folder, "--model", model)
    letters_flags = ["--model", model, "--scoring", "letter" if len(results[0]["choices"]) <= 26 else "name"]
    by_letters = run_batchrun("check", "--manifest", folder / "rows.csv", "--task", task, *letters_flags)
    confidence = np.mean([max(result["probabilities"]) for result in results])
    num_for_review = sum(result["review_reason"] is not None for result in results)
    return [
        *quality_cells(rows, [result["choice"] for result in results]),
        f"{confidence:.2f}",
        f"{num_for_review / len(rows):.0%}",
        f"{summary['computed_tokens'] / by_letters['computed_tokens']:.2f}",
        results[0]["strategy"],
    ]


def measure_tuned(gold_rows: list[Row], rows: list[Row], task: Path, folder: Path, model: str) -> list[str]:
    gold = write_rows(folder / "gold.csv", gold_rows)
    started = time.monotonic()
    tuned = folder / "tuned.yaml"
    tuning = run_batchrun("tune", "--manifest", gold, "--task", task, "--model", model, "--to", tuned, log=sys.stderr)
    seconds = time.monotonic() - started
    results, _ = run_task(rows, tuned, folder)
    predicted = [result["choice"] for result in results]
    return [*quality_cells(rows, predicted), f"{seconds:.0f}", tuning["questions"][0]["chosen"]]


def measure_baseline(gold_rows: list[Row], rows: list[Row]) -> list[str]:
    """Measure logistic regression on the default encoder's embeddings, without batchrun."""
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    encoder = SentenceTransformer(DEFAULT_ENCODER)
    # Unit vectors have small coordinates, so the library's default penalty would leave little but the classes' shares.
    classifier = LogisticRegression(C=30, max_iter=1000)
    classifier.fit(encoder.encode([row["text"] for row in gold_rows]), [row["label"] for row in gold_rows])
    return quality_cells(rows, classifier.predict(encoder.encode([row["text"] for row in rows])).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="NAME[:LABEL]", help="with LABEL, a cut that is 95%% that label")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--way", choices=["default", "tune", "baseline"], default="default")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="a folder for the tasks and results")
    options = parser.parse_args()

    further_columns = {
        "default": ["Mean confidence", "For review", "Tokens, times letters'", "Strategy"],
        "tune": ["Seconds", "Strategy"],
        "baseline": [],
    }
    table = [["Data", "Macro F1", "Accuracy", *further_columns[options.way]]]
    for name_and_label in options.sets:
        name, _, label = name_and_label.partition(":")
        all_rows = read_rows(options.data / f"{name}.csv")
        task = options.data / f"{name}.yaml"
        rows = all_rows[FIRST_JUDGED_ROW:]
        rows = dominated_by(label, rows, options.rows) if label else rows[: options.rows]
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / name_and_label
            folder.mkdir(parents=True)
            if options.way == "default":
                cells = measure_default(rows, task, folder, options.model)
            elif options.way == "tune":
                cells = measure_tuned(all_rows[:GOLD_ROWS], rows, task, folder, options.model)
            else:
                cells = measure_baseline(all_rows[:GOLD_ROWS], rows)
        table.append([f"`{name_and_label}`", *cells])
        print(*table[-1], sep=" | ", file=sys.stderr, flush=True)  # The whole table can take an hour.
    print(f"{options.model}, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
