"""The figures of an evaluation."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from batchrun.core.columns import distinct
from batchrun.core.values import LETTERS
from batchrun.quality import beliefs
from batchrun.quality.graded import Decisions, Texts, count_of, outcomes_of

BINS = 10
_AT_ONCE = 1 << 18
_Z = 1.959964  # For 95% intervals.

Figures = dict[str, Any]
_Pairs = Counter[tuple[tuple[str, ...], tuple[str, ...]]]


def interval(right: float, count: int) -> list[float]:
    """Wilson's."""
    centre, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [max((centre - spread) / (count + _Z**2), 0.0), min((centre + spread) / (count + _Z**2), 1.0)]


def reliability(confidences: np.ndarray, rights: np.ndarray) -> list[tuple[float, float, int]]:
    """For each bin of equal width that has rows: their mean confidence, their accuracy and their number."""
    totals = np.zeros((3, BINS))
    for at in range(0, len(rights), _AT_ONCE):
        own = confidences[at : at + _AT_ONCE], rights[at : at + _AT_ONCE], None
        bins = (own[0] * BINS).astype(int).clip(max=BINS - 1)
        totals += [np.bincount(bins, weights, BINS) for weights in own]
    sums = totals.tolist()
    return [(sure / count, right / count, int(count)) for sure, right, count in zip(*sums, strict=True) if count]


def calibration_error(confidences: np.ndarray, rights: np.ndarray) -> float:
    return sum(abs(sure - right) * count for sure, right, count in reliability(confidences, rights)) / len(rights)


def coverage_curve(
    confidences: np.ndarray, rights: np.ndarray, most: int, from_top: bool
) -> list[tuple[float, int, float]]:
    """For about so many of the confidences that occur: each, how many rows reach it, and their accuracy.

    They are evenly spaced, from the highest down and then the lowest, or else from the lowest up.
    """
    ranked, of_right = np.sort(confidences), np.sort(confidences[rights])
    levels = ranked[np.append(True, ranked[1:] != ranked[:-1])]
    step = (len(levels) - from_top) // most + 1
    levels = np.append(levels[:0:-1][::step], levels[0]) if from_top else levels[::step]
    counts, hits = (len(each) - each.searchsorted(levels) for each in (ranked, of_right))
    return list(zip(levels.tolist(), counts.tolist(), (hits / counts).tolist(), strict=True))


def decision_figures(blocks: list[Decisions]) -> Figures:
    confidences, rights = outcomes_of(blocks)
    count, right, pairs = len(rights), int(rights.sum()), _label_pairs(blocks)
    figures: Figures = {"rows": count, "accuracy": right / count, "interval": interval(right, count)}
    figures |= {"macro_f1": _macro_f1(pairs), "calibration_error": calibration_error(confidences, rights)}
    if not any(each.beliefs.is_multi_label for each in blocks):
        figures["confusion"] = confusion = dict[str, dict[str, int]]()
        for ((gold,), (given,)), times in sorted(pairs.items()):
            confusion.setdefault(gold, {})[given] = times
    if all(each.normalized_picks is not None and each.normalized_picks.min() >= 0 for each in blocks):
        figures["normalized_accuracy"] = sum(int(np.sum(x.normalized_picks == x.gold[:, 0])) for x in blocks) / count
    if all(each.expected_values is not None and not np.isnan(each.expected_values).any() for each in blocks):
        errors = (abs(x.expected_values - beliefs.scales_in(x.option_sets)[x.set_of, x.gold[:, 0]]) for x in blocks)
        figures["mean_absolute_error"] = math.fsum(each.sum() for each in errors) / count
    return figures


def _label_pairs(blocks: list[Decisions]) -> _Pairs:
    """Gold and given labels. Where most rows have options of their own, the classes are the options' places."""
    used = (each.option_sets.take(np.unique(each.set_of)).to_pylist() for each in blocks)
    num_sets = len(np.unique(np.concatenate([[hash(frozenset(x)) for x in sets] for sets in used])))
    has_classes, pairs = 2 * num_sets <= count_of(blocks) or num_sets == 1, _Pairs()
    for block in blocks:
        picks, row = block.beliefs.picks(), block.row(0)
        sets = (
            block.option_sets.to_pylist()
            if has_classes
            else [[*LETTERS, *map(str, range(len(LETTERS) + 1, len(row["choices"]) + 1))][: len(row["choices"])]]
        )
        set_of = block.set_of if has_classes else np.zeros(len(block), int)
        firsts, numbers = distinct(set_of, _codes(block.gold), _codes(picks))
        for at, count in zip(firsts.tolist(), np.bincount(numbers).tolist(), strict=True):
            row["choices"] = sets[set_of[at]]
            pairs[tuple(beliefs.labels(row, block.gold[at])), tuple(beliefs.labels(row, picks[at]))] += count
    return pairs


def _codes(options: np.ndarray) -> np.ndarray:
    return options[:, 0] if options.shape[1] == 1 else np.unique(options, axis=0, return_inverse=True)[1].ravel()


def _macro_f1(pairs: _Pairs) -> float:
    """Over the labels that are gold or given at least once."""
    mentions, hits = Counter[str](), Counter[str]()
    for (gold, given), count in pairs.items():
        for label in (*gold, *given):
            mentions[label] += count
        hits.update(dict.fromkeys({*gold} & {*given}, count))
    return fmean(2 * hits[label] / count for label, count in mentions.items()) if mentions else 1.0


def text_figures(blocks: list[Texts]) -> Figures:
    count, exact = count_of(blocks), sum(int(each.is_right.sum()) for each in blocks)
    f1 = math.fsum(each.f1.sum() for each in blocks) / count
    return {"rows": count, "exact_match": exact / count, "interval": interval(exact, count), "f1": f1}


def paired_difference(first: np.ndarray, second: np.ndarray) -> Figures:
    """Of two outputs on the same rows, with McNemar's exact test and the interval of Agresti and Min."""
    count = len(first)
    only_first, only_second = int((first & ~second).sum()), int((second & ~first).sum())
    differing = only_first + only_second
    log_ways = (math.lgamma(k + 1) + math.lgamma(differing - k + 1) for k in range(min(only_first, only_second) + 1))
    tail = sum(math.exp(math.lgamma(differing + 1) - each - differing * math.log(2)) for each in log_ways)
    centre = (only_first - only_second) / (count + 2)
    spread = _Z * math.sqrt(differing + 1 - (only_first - only_second) * centre) / (count + 2)
    return {
        "rows": count,
        "accuracy": float(first.mean()),
        "other_accuracy": float(second.mean()),
        "difference": (only_first - only_second) / count,
        "interval": [max(centre - spread, -1.0), min(centre + spread, 1.0)],
        "only_this_right": only_first,
        "only_other_right": only_second,
        "p_value": min(2 * tail, 1.0),
    }
