"""Computes the metrics of generations from their graded blocks: exact match, F1, pass@k and each field's accuracy."""

import math

import numpy as np

from batchrun.quality.graded import Texts, weights_of
from batchrun.quality.metrics import Metrics, share_of

_USUAL_KS = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256, 512)


def text_metrics(blocks: list[Texts]) -> Metrics:
    """Return the metrics of generations. Those that apply to none of the rows are left out."""
    weights = np.concatenate([weights_of(block) for block in blocks])

    def joined(name: str) -> np.ndarray:
        return np.concatenate([block.grades[name] for block in blocks])

    exact_match, interval = share_of(joined("is_correct"), weights)
    metrics: Metrics = {
        "rows": len(weights),
        "exact_match": exact_match,
        "interval": interval,
        "f1": math.fsum(joined("f1") * weights) / float(weights.sum()),
    }
    if any(block.weights is not None for block in blocks):
        metrics["is_weighted"] = True
    rules = sorted({block.rule for block in blocks if block.rule})
    if rules:
        metrics["extract"] = ", ".join(rules)
        metrics["without_answer"] = int((~joined("has_answer")).sum())
    num_samples = joined("num_samples")
    fewest_samples = int(num_samples.min())
    if fewest_samples > 1:
        ks = sorted({k for k in (*_USUAL_KS, fewest_samples) if k <= fewest_samples})
        chances = {k: _pass_at(k, num_samples, joined("num_correct_samples")) for k in ks}
        metrics["samples"] = fewest_samples
        metrics["pass_at"] = {str(k): float(np.average(chances[k], weights=weights)) for k in ks}
    fields = _field_metrics(blocks)
    if fields:
        metrics["fields"] = fields
    return metrics


def _pass_at(k: int, num_samples: np.ndarray, num_correct: np.ndarray) -> np.ndarray:
    """Return each row's chance that k distinct ones of its samples hold a right one (Chen et al., 2021)."""
    chance_of_none = np.ones(len(num_samples))
    for drawn in range(k):
        chance_of_none *= (num_samples - num_correct - drawn).clip(0) / (num_samples - drawn)
    return 1 - chance_of_none


def _field_metrics(blocks: list[Texts]) -> Metrics:
    """Return the accuracy of each field that any gold object has, over all the rows whose gold value is an object."""
    grades = []
    weights = []
    for block in blocks:
        if block.field_grades is None:
            continue
        for grade, weight in zip(block.field_grades, weights_of(block), strict=True):
            if grade is not None:
                grades.append(grade)
                weights.append(weight)
    by_field = {}
    for name in sorted(set().union(*(grade.gold_fields for grade in grades))):
        is_right = np.array([grade.wrong_fields is not None and name not in grade.wrong_fields for grade in grades])
        accuracy, interval = share_of(is_right, np.array(weights))
        by_field[name] = {"accuracy": accuracy, "interval": interval}
    return by_field
