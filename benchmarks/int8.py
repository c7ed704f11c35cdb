"""Compares int8, int8-dynamic and a 4-bit checkpoint with bf16, in memory, speed and agreement of the answers.

Each precision runs two jobs: one of multiple-choice questions ("decisions"), and one that generates text.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean
from string import ascii_uppercase
from typing import Any, NamedTuple

import batchrun
from batchrun.checkpoints.checkpoint import find_checkpoint
from benchmarks.measure import Metrics, add_data_option, manifest_of, print_table, processor, run_batchrun
from benchmarks.quantise import to_compressed_tensors

FOUR_BITS = "W4A16"  # This is the compressed-tensors preset for 4-bit weights and 16-bit activations.
PRECISIONS = ["int8", "int8-dynamic", FOUR_BITS]  # The first two are values of batchrun's --precision.


class Measurement(NamedTuple):
    """Holds the summaries of one precision's two jobs, and the result rows of its decisions, sorted by id."""

    decisions: Metrics
    generations: Metrics
    decision_rows: list[dict[str, Any]]


def measure(precision: str, options: argparse.Namespace, scratch: Path) -> Measurement:
    """Run the first requests of the `choices` and `prompts` workloads in one precision."""
    if precision == FOUR_BITS:
        source = find_checkpoint(options.model, None).folder
        flags = ["--model", to_compressed_tensors(source, scratch / "model", FOUR_BITS), "--precision", "bf16"]
    else:
        flags = ["--model", options.model, "--precision", precision]
    flags += ["--devices", "cpu", "--cache-size", "500MB"]

    def run(workload: str, *more_flags: object) -> Metrics:
        manifest = manifest_of(workload, options.data, scratch)
        return run_batchrun("--manifest", manifest, "--output", scratch / precision / workload, *flags, *more_flags)

    decisions = run("choices", "--limit", options.decisions)
    # Ignore EOS, so that the batch stays equally full even though each precision generates different text.
    generations = run("prompts", "--limit", options.generations, "--ignore-eos")
    rows = batchrun.read_results(scratch / precision / "choices").sort_by("id").to_pylist()
    return Measurement(decisions, generations, rows)


def table_cells(measurement: Measurement, reference: Measurement) -> list[str]:
    """Return a precision's memory, speed and accuracy, and how much its decisions differ from those of `reference`."""
    num_correct = 0
    num_same = 0
    differences = []
    for row, reference_row in zip(measurement.decision_rows, reference.decision_rows, strict=True):
        chosen_letter = ascii_uppercase[row["choice_index"]]
        correct_letter = json.loads(row["metadata"])["answer"]
        num_correct += chosen_letter == correct_letter
        num_same += row["choice"] == reference_row["choice"]
        for probability, expected in zip(row["probabilities"], reference_row["probabilities"], strict=True):
            differences.append(abs(probability - expected))

    peak_bytes = max(measurement.decisions["peak_bytes"], measurement.generations["peak_bytes"])
    tokens_per_s = measurement.generations["generated_tokens"] / measurement.generations["run_s"]
    return [
        f"{peak_bytes / 1e9:.2f} GB",
        f"{measurement.decisions['run_s']:.1f} s",
        f"{tokens_per_s:.1f} tokens/s",
        str(num_correct),
        str(num_same),
        f"{mean(differences):.3f}, {max(differences):.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--decisions", type=int, default=150)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add_data_option(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        measurements = {name: measure(name, options, Path(scratch)) for name in ["bf16", *options.precisions]}

    header = [
        "",
        "Peak memory",
        f"{options.decisions} decisions",
        f"{options.generations} generations",
        "Right",
        "Same choice as bf16",
        "Difference in a probability: mean, largest",
    ]
    rows = [[name, *table_cells(measurement, measurements["bf16"])] for name, measurement in measurements.items()]
    print(f"{options.model}, {processor()}\n")
    print_table([header, *rows])


if __name__ == "__main__":
    main()
