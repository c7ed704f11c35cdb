"""The figures of an evaluation."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from batchrun.quality import beliefs
from batchrun.quality.gold import Graded
from batchrun.quality.words import words
from batchrun.requests import scale_of
from batchrun.values import LETTERS

BINS = 10
_Z = 1.959964  # For 95% intervals.

Figures = dict[str, Any]


def interval(right: float, count: int) -> list[float]:
    """Wilson's."""
    centre, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [max((centre - spread) / (count + _Z**2), 0.0), min((centre + spread) / (count + _Z**2), 1.0)]


def reliability(confidences: Sequence[float], rights: Sequence[bool]) -> list[tuple[float, float, int]]:
    """For each bin of equal width that has rows: their mean confidence, their accuracy and their number."""
    bins = (np.array(confidences) * BINS).astype(int).clip(max=BINS - 1)
    sums = (np.bincount(bins, weights).tolist() for weights in (confidences, rights, None))
    return [(sure / count, right / count, count) for sure, right, count in zip(*sums, strict=True) if count]


def calibration_error(confidences: Sequence[float], rights: Sequence[bool]) -> float:
    return sum(abs(sure - right) * count for sure, right, count in reliability(confidences, rights)) / len(rights)


def coverage_curve(confidences: Sequence[float], rights: Sequence[bool]) -> list[tuple[float, int, float]]:
    """For each confidence that occurs, from the highest: how many rows reach it, and their accuracy."""
    order = np.argsort(np.negative(confidences), kind="stable")
    ranked, totals = np.array(confidences)[order], np.array(rights)[order].cumsum()
    lasts = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    return list(zip(ranked[lasts].tolist(), (lasts + 1).tolist(), (totals[lasts] / (lasts + 1)).tolist(), strict=True))


def decision_figures(graded: list[Graded]) -> Figures:
    rights, confidences = [each.is_right for each in graded], [beliefs.confidence(each.row) for each in graded]
    figures: Figures = {"rows": len(graded), "accuracy": fmean(rights), "interval": interval(sum(rights), len(rights))}
    pairs = _label_pairs(graded)
    figures |= {"macro_f1": _macro_f1(pairs), "calibration_error": calibration_error(confidences, rights)}
    if not any(beliefs.is_multi_label(each.row) for each in graded):
        figures["confusion"] = confusion = dict[str, dict[str, int]]()
        for (gold, given), count in sorted(Counter((gold[0], given[0]) for gold, given in pairs).items()):
            confusion.setdefault(gold, {})[given] = count
    if all(row["normalized_scores"] for row, _ in graded):
        figures["normalized_accuracy"] = fmean(np.argmax(row["normalized_scores"]) == gold[0] for row, gold in graded)
    if all(row["expected_value"] is not None for row, _ in graded):
        errors = (abs(row["expected_value"] - scale_of(row["choices"])[gold[0]]) for row, gold in graded)
        figures["mean_absolute_error"] = fmean(errors)
    return figures


def _label_pairs(graded: list[Graded]) -> list[tuple[list[str], list[str]]]:
    """Gold and given labels. Where most rows have options of their own, the classes are the options' places."""
    option_sets = {frozenset(each.row["choices"]) for each in graded}
    if 2 * len(option_sets) <= len(graded) or len(option_sets) == 1:
        return [(beliefs.labels(row, gold), beliefs.labels(row)) for row, gold in graded]
    places = [*LETTERS, *map(str, range(len(LETTERS) + 1, max(map(len, option_sets)) + 2))]
    lettered = [(row | {"choices": [*places, *row["choices"]][: len(row["choices"])]}, gold) for row, gold in graded]
    return [(beliefs.labels(row, gold), beliefs.labels(row)) for row, gold in lettered]


def _macro_f1(pairs: list[tuple[list[str], list[str]]]) -> float:
    """Over the labels that are gold or given at least once."""
    mentions = Counter(label for gold, given in pairs for label in (*gold, *given))
    hits = Counter(label for gold, given in pairs for label in {*gold} & {*given})
    return fmean(2 * hits[label] / count for label, count in mentions.items()) if mentions else 1.0


def is_exact(graded: Graded) -> bool:
    return words(graded.row["text"] or "") in map(words, graded.gold)


def _overlap(given: list[str], gold: list[str]) -> float:
    return 2 * (Counter(given) & Counter(gold)).total() / (len(given) + len(gold)) if given or gold else 1.0


def text_figures(graded: list[Graded]) -> Figures:
    exact = sum(map(is_exact, graded))
    f1 = fmean(max(_overlap(words(row["text"] or ""), words(each)) for each in gold) for row, gold in graded)
    return {"rows": len(graded), "exact_match": exact / len(graded), "interval": interval(exact, len(graded)), "f1": f1}


def paired_difference(first: list[bool], second: list[bool]) -> Figures:
    """Of two outputs on the same rows, with McNemar's exact test and the interval of Agresti and Min."""
    count = len(first)
    only_first, only_second = (
        sum(a and not b for a, b in zip(*pair, strict=True)) for pair in ((first, second), (second, first))
    )
    differing = only_first + only_second
    log_ways = (math.lgamma(k + 1) + math.lgamma(differing - k + 1) for k in range(min(only_first, only_second) + 1))
    tail = sum(math.exp(math.lgamma(differing + 1) - each - differing * math.log(2)) for each in log_ways)
    centre = (only_first - only_second) / (count + 2)
    spread = _Z * math.sqrt(differing + 1 - (only_first - only_second) * centre) / (count + 2)
    return {
        "rows": count,
        "accuracy": fmean(first),
        "other_accuracy": fmean(second),
        "difference": (only_first - only_second) / count,
        "interval": [max(centre - spread, -1.0), min(centre + spread, 1.0)],
        "only_this_right": only_first,
        "only_other_right": only_second,
        "p_value": min(2 * tail, 1.0),
    }
