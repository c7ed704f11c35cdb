"""Measures the intervals of `batchrun estimate`: their coverage in simulations, and their width on real outputs.

An output must have a gold value in every row. Samples of those are then taken for the gold rows.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchrun.io.folder import OutputFolder
from batchrun.quality import sampling
from batchrun.quality.gold import GoldReader
from batchrun.quality.prediction_powered import Estimate, Moments, gold_only, prediction_powered
from batchrun.results.grading import configure_gold, grade, tables_to_grade
from batchrun.results.results import Results
from benchmarks.measure import print_table

DESIGNS = ("uniform", "review")
_NUM_TRIALS = 1000


class Coverage(NamedTuple):
    """The outcome of many trials."""

    coverage: float  # The share of the intervals that held the truth.
    relative_width: float  # Their mean width, as a share of that from as many uniform gold rows alone.
    coverage_of_labels: float  # The coverage of an interval from the model's labels alone.


def biased_labeller(generator: np.random.Generator, rate: float, num_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return true labels of 0 and 1, and the probabilities of a labeller that says 1 too often and is too sure."""
    truth = (generator.random(num_rows) < rate).astype(float)
    logits = 2 * (2.5 * truth - 0.7 + generator.normal(size=num_rows))
    return truth, 1 / (1 + np.exp(-logits))


def gold_sample(
    design: str, doubts: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the gold rows, and their weights."""
    if design == "uniform":
        return generator.choice(len(doubts), count, replace=False), np.ones(count)
    probabilities = sampling.draw_probabilities(doubts, count)
    rows = sampling.draw(probabilities, generator)
    return rows, 1 / probabilities[rows]


def _covers(estimate: Estimate, truth: float) -> bool:
    return estimate.low <= truth <= estimate.high


def _trial(
    truth: np.ndarray, model: np.ndarray, rows: np.ndarray, weights: np.ndarray, rate: float
) -> tuple[bool, float, bool]:
    """Return whether the interval covers the rate, its width, and whether that of the model's labels covers it."""
    powered = prediction_powered(truth[rows], model[rows], weights, Moments(len(model), model.mean(), model.var()))
    from_labels = gold_only((model > 0.5).astype(float), np.ones(len(model)))
    return _covers(powered, rate), powered.high - powered.low, _covers(from_labels, rate)


def _width_of_gold_alone(truth: np.ndarray, count: int, generator: np.random.Generator) -> float:
    estimate = gold_only(generator.choice(truth, count, replace=False), np.ones(count))
    return estimate.high - estimate.low


def coverage(rate: float, num_gold: int, design: str, num_rows: int = 10_000) -> Coverage:
    """Simulate tables that `biased_labeller` answers."""
    trials = []
    for seed in range(_NUM_TRIALS):
        generator = np.random.default_rng(seed)
        truth, model = biased_labeller(generator, rate, num_rows)
        rows, weights = gold_sample(design, np.minimum(model, 1 - model), num_gold, generator)
        trials.append((*_trial(truth, model, rows, weights, rate), _width_of_gold_alone(truth, num_gold, generator)))
    covered, width, labels_covered, gold_width = np.mean(trials, axis=0)
    return Coverage(covered, width / gold_width, labels_covered)


def on_output(output: Path, num_gold: int, design: str) -> Coverage:
    """Resample tables from an output's rows, and average over its first question's labels."""
    results = Results(OutputFolder(output))
    gold = GoldReader((), None)
    configure_gold(gold, results, {})
    blocks = next(iter(grade(gold, tables_to_grade(results, {}), skips_unmatched=False).values())).decisions
    all_probabilities = np.concatenate([block.probabilities.values for block in blocks])
    all_truths = np.eye(all_probabilities.shape[1])[np.concatenate([block.gold[:, 0] for block in blocks])]
    trials = []
    for seed in range(_NUM_TRIALS):
        generator = np.random.default_rng(seed)
        table = generator.integers(len(all_truths), size=len(all_truths))
        probabilities = all_probabilities[table]
        rows, weights = gold_sample(design, 1 - probabilities.max(1), num_gold, generator)
        for truth, model, rate in zip(all_truths[table].T, probabilities.T, all_truths.mean(0), strict=True):
            trials.append(
                (*_trial(truth, model, rows, weights, rate), _width_of_gold_alone(truth, num_gold, generator))
            )
    covered, width, labels_covered, gold_width = np.mean(trials, axis=0)
    return Coverage(covered, width / gold_width, labels_covered)


def _cases(outputs: list[Path], num_gold: int) -> Iterator[tuple[str, str, Coverage]]:
    for design in DESIGNS:
        for output in outputs:
            yield f"`{output.stem}`, {num_gold} gold", design, on_output(output, num_gold, design)
        if not outputs:
            for rate, count in [(0.3, 200), (0.3, 1000), (0.3, 50), (0.3, 20), (0.05, 200), (0.01, 200)]:
                yield f"Rate {rate}, {count} gold", design, coverage(rate, count, design)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outputs", nargs="*", type=Path, help="results folders; without any, it simulates")
    parser.add_argument("--gold", type=int, default=200)
    options = parser.parse_args()
    table = [["Table", "Gold rows", "Coverage", "Width against gold alone", "Coverage of the labels alone"]]
    for name, design, result in _cases(options.outputs, options.gold):
        table.append([name, design, *(f"{share:.1%}" for share in result)])
    print_table(table)


if __name__ == "__main__":
    main()
