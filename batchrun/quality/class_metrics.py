"""Computes precision, recall and F1 for each class, and Cohen's kappa, from the weights of pairs of labels."""

from collections import defaultdict
from statistics import fmean
from typing import Any

# The total weight of the rows with each pair of (gold labels, predicted labels). A row's weight is 1 by default.
LabelPairs = dict[tuple[tuple[str, ...], tuple[str, ...]], float]


def class_metrics(weights: LabelPairs, counts: LabelPairs) -> dict[str, dict[str, Any]]:
    """Return the metrics of each label that is gold or predicted at least once. `counts` has the numbers of rows.

    A label that is never predicted has no precision, and one that is never gold has no recall.
    """
    gold, predicted, hits = _totals(weights)
    gold_rows, _, _ = _totals(counts)
    by_label = {}
    for label in sorted(gold.keys() | predicted.keys()):
        by_label[label] = {
            "precision": hits[label] / predicted[label] if predicted[label] else None,
            "recall": hits[label] / gold[label] if gold[label] else None,
            "f1": 2 * hits[label] / (gold[label] + predicted[label]),
            "gold_rows": round(gold_rows[label]),
        }
    return by_label


def macro_f1(classes: dict[str, dict[str, Any]]) -> float:
    """Return the mean F1 of the labels that `class_metrics` lists."""
    if not classes:  # No label is gold or predicted in any multi-label row, so every row is correct.
        return 1.0
    return fmean(metrics["f1"] for metrics in classes.values())


def cohens_kappa(weights: LabelPairs) -> float | None:
    """Return how far the agreement of single labels lies above chance. It is None if chance alone agrees always."""
    gold, predicted, hits = _totals(weights)
    total = sum(weights.values())
    if len(gold.keys() | predicted.keys()) < 2:
        return None
    by_chance = sum(weight * predicted[label] for label, weight in gold.items()) / total**2
    return (sum(hits.values()) / total - by_chance) / (1 - by_chance)


def _totals(pairs: LabelPairs) -> tuple[dict[str, float], dict[str, float], dict[str, float]]:
    """Return each label's weight where it is gold, where it is predicted, and where it is both."""
    gold: dict[str, float] = defaultdict(float)
    predicted: dict[str, float] = defaultdict(float)
    hits: dict[str, float] = defaultdict(float)
    for (gold_labels, predicted_labels), weight in pairs.items():
        for label in gold_labels:
            gold[label] += weight
        for label in predicted_labels:
            predicted[label] += weight
        for label in set(gold_labels) & set(predicted_labels):
            hits[label] += weight
    return gold, predicted, hits
