"""Computes the metrics of an evaluation, such as accuracy, F1 and calibration error, from blocks of graded rows.

A graded row has a gold value, which is its known right answer. A block (`graded.py`) is a batch of such rows:
either decisions, which choose among options, or generated texts (`text_metrics.py`). If a review drew some of the rows,
they have weights (`sampling.py`), and every metric is an estimate for the whole table.
"""

import math
from collections import defaultdict
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.columns import distinct
from batchrun.core.values import LETTERS
from batchrun.quality import decisions
from batchrun.quality.class_metrics import LabelPairs, class_metrics, cohens_kappa, macro_f1
from batchrun.quality.graded import Decisions, Outcomes, count_of, outcomes_of, weights_of

_NUM_BINS = 10
_ROWS_AT_ONCE = 1 << 18  # The chunk size in `reliability`, which limits the memory of its temporary arrays.
_Z = 1.959964  # The normal quantile of a two-sided 95% interval.

Metrics = dict[str, Any]  # Metrics by name, in the form that `batchrun evaluate --json` prints.


class ReliabilityBin(NamedTuple):
    """The rows whose confidences lie in one range."""

    mean_confidence: float
    accuracy: float
    num_rows: int
    weight: float  # The total weight of those rows.


class CoveragePoint(NamedTuple):
    """The rows whose confidence is at least `threshold`."""

    threshold: float
    num_rows: float  # Their total weight, which is their number unless the rows have weights.
    accuracy: float


def interval(num_correct: float, num_rows: float) -> list[float]:
    """Return Wilson's 95% interval of a proportion, as its lower and upper bound."""
    centre = num_correct + _Z**2 / 2
    spread = _Z * math.sqrt(num_correct * (num_rows - num_correct) / num_rows + _Z**2 / 4)
    denominator = num_rows + _Z**2
    return [max((centre - spread) / denominator, 0.0), min((centre + spread) / denominator, 1.0)]


def share_of(is_true: np.ndarray, weights: np.ndarray | None) -> tuple[float, list[float]]:
    """Return the share of the rows for which something is true, and its 95% interval."""
    share = float(np.average(is_true, weights=weights))
    # Kish's effective size is that of a uniform sample which is as precise.
    num_rows = len(is_true) if weights is None else float(weights.sum() ** 2 / (weights**2).sum())
    return share, interval(share * num_rows, num_rows)


def reliability(outcomes: Outcomes) -> list[ReliabilityBin]:
    """Sort the rows into confidence bins of equal width, and return the bins that are not empty."""
    confidence_sums = np.zeros(_NUM_BINS)
    correct_counts = np.zeros(_NUM_BINS)
    row_counts = np.zeros(_NUM_BINS, int)
    bin_weights = np.zeros(_NUM_BINS)
    for start in range(0, len(outcomes.is_correct), _ROWS_AT_ONCE):
        confidences = outcomes.confidences[start : start + _ROWS_AT_ONCE]
        is_correct = outcomes.is_correct[start : start + _ROWS_AT_ONCE]
        weights = (
            np.ones(len(is_correct)) if outcomes.weights is None else outcomes.weights[start : start + _ROWS_AT_ONCE]
        )
        bin_of_row = (confidences * _NUM_BINS).astype(int).clip(max=_NUM_BINS - 1)
        confidence_sums += np.bincount(bin_of_row, weights=confidences * weights, minlength=_NUM_BINS)
        correct_counts += np.bincount(bin_of_row, weights=is_correct * weights, minlength=_NUM_BINS)
        row_counts += np.bincount(bin_of_row, minlength=_NUM_BINS)
        bin_weights += np.bincount(bin_of_row, weights=weights, minlength=_NUM_BINS)

    bins = []
    for index, num_rows in enumerate(row_counts.tolist()):
        if num_rows:
            weight = float(bin_weights[index])
            mean_confidence = float(confidence_sums[index]) / weight
            accuracy = float(correct_counts[index]) / weight
            bins.append(ReliabilityBin(mean_confidence, accuracy, num_rows, weight))
    return bins


def calibration_error(outcomes: Outcomes) -> float:
    """Return the expected calibration error: the mean gap between a bin's confidence and its accuracy."""
    bins = reliability(outcomes)
    gaps = [abs(row_bin.mean_confidence - row_bin.accuracy) * row_bin.weight for row_bin in bins]
    return sum(gaps) / sum(row_bin.weight for row_bin in bins)


def coverage_curve(outcomes: Outcomes, max_points: int, from_top: bool) -> list[CoveragePoint]:
    """Return the number and the accuracy of the rows that reach each of up to about `max_points` confidence thresholds.

    The thresholds are every n-th of the distinct confidences. With `from_top` they descend from the highest, and always
    end with the lowest. Otherwise they ascend from the lowest.
    """
    all_sorted = np.sort(outcomes.confidences)
    correct_sorted = np.sort(outcomes.confidences[outcomes.is_correct])
    # This is np.unique, without the second sorted copy that it would make.
    differs_from_previous = np.append(True, all_sorted[1:] != all_sorted[:-1])
    thresholds = all_sorted[differs_from_previous]
    if from_top:
        above_lowest = thresholds[1:]
        step = len(above_lowest) // max_points + 1
        thresholds = np.append(above_lowest[::-step], thresholds[0])
    else:
        step = len(thresholds) // max_points + 1
        thresholds = thresholds[::step]
    row_counts = len(all_sorted) - all_sorted.searchsorted(thresholds)
    correct_counts = len(correct_sorted) - correct_sorted.searchsorted(thresholds)
    if outcomes.weights is not None:  # A review has few rows, so a mask for each threshold is small.
        is_accepted = outcomes.confidences >= thresholds[:, None]
        row_counts = is_accepted @ outcomes.weights
        correct_counts = is_accepted @ (outcomes.weights * outcomes.is_correct)
    accuracies = correct_counts / row_counts
    return list(map(CoveragePoint, thresholds.tolist(), row_counts.tolist(), accuracies.tolist()))


def decision_metrics(blocks: list[Decisions]) -> Metrics:
    """Return the metrics of decisions. A metric that does not apply to every row is left out."""
    outcomes = outcomes_of(blocks)
    num_rows = len(outcomes.is_correct)
    total_weight = num_rows if outcomes.weights is None else float(outcomes.weights.sum())
    accuracy, accuracy_interval = share_of(outcomes.is_correct, outcomes.weights)
    options_are_classes = _options_are_classes(blocks)
    pair_counts, pair_weights = _count_label_pairs(blocks, options_are_classes)
    classes = class_metrics(pair_weights, pair_counts)
    metrics: Metrics = {
        "rows": num_rows,
        "accuracy": accuracy,
        "interval": accuracy_interval,
        "macro_f1": macro_f1(classes),
        "calibration_error": calibration_error(outcomes),
    }
    if outcomes.weights is not None:
        metrics["is_weighted"] = True
    if options_are_classes:
        metrics["classes"] = classes
    if not any(block.probabilities.is_multi_label for block in blocks):
        metrics["confusion"] = _confusion_matrix(pair_counts)
        metrics["kappa"] = cohens_kappa(pair_weights)
        if not options_are_classes:  # A judge of pairs, or an exam's taker, may prefer whatever comes first.
            metrics["first_option"] = _shares_of_first_option(pair_weights)
    if all(_has_normalized_predictions(block) for block in blocks):
        correct_weights = [(block.normalized_predictions == block.gold[:, 0]) @ weights_of(block) for block in blocks]
        metrics["normalized_accuracy"] = math.fsum(correct_weights) / total_weight
    if all(_has_expected_values(block) for block in blocks):
        metrics["mean_absolute_error"] = math.fsum(_total_absolute_error(block) for block in blocks) / total_weight
    return metrics


def _shares_of_first_option(weights: LabelPairs) -> dict[str, float]:
    """Return how often the first option is chosen, and how often it is right. The labels must be the letters."""
    first = (LETTERS[0],)
    total = sum(weights.values())
    return {
        "chosen": sum(weight for (_, predicted), weight in weights.items() if predicted == first) / total,
        "gold": sum(weight for (gold, _), weight in weights.items() if gold == first) / total,
    }


def _has_normalized_predictions(block: Decisions) -> bool:
    """Return whether every row has a prediction by length-normalised score. A row without one holds -1."""
    return block.normalized_predictions is not None and block.normalized_predictions.min() >= 0


def _has_expected_values(block: Decisions) -> bool:
    return block.expected_values is not None and not np.isnan(block.expected_values).any()


def _total_absolute_error(block: Decisions) -> float:
    """Sum the distances between the rows' expected values and the numbers that their gold options stand for."""
    scales = decisions.scales_in(block.option_sets)
    gold_values = scales[block.option_set_of_row, block.gold[:, 0]]
    return abs(block.expected_values - gold_values) @ weights_of(block)


def _confusion_matrix(label_pairs: LabelPairs) -> dict[str, dict[str, int]]:
    """Return the row counts by gold label and then by predicted label. The rows must not be multi-label."""
    confusion: dict[str, dict[str, int]] = {}
    for (gold_labels, predicted_labels), num_rows in sorted(label_pairs.items()):
        confusion.setdefault(gold_labels[0], {})[predicted_labels[0]] = round(num_rows)
    return confusion


def _count_label_pairs(blocks: list[Decisions], options_are_classes: bool) -> tuple[LabelPairs, LabelPairs]:
    """Return the number of rows, and their total weight, for each pair of gold and predicted labels.

    Where most rows have options of their own, as in an exam, the labels are the options' letters.
    """
    counts: LabelPairs = defaultdict(float)
    weights: LabelPairs = defaultdict(float)
    for block in blocks:
        row = block.row(0)  # `decisions.labels` needs a row, so reuse this one and replace its choices below.
        if options_are_classes:
            option_sets = block.option_sets.to_pylist()
            option_set_of_row = block.option_set_of_row
        else:
            option_sets = [_position_names(len(row["choices"]))]
            option_set_of_row = np.zeros(len(block), int)
        predictions = block.probabilities.predictions()
        first_rows, pair_of_row = distinct(option_set_of_row, _answer_codes(block.gold), _answer_codes(predictions))
        pair_counts = np.bincount(pair_of_row).tolist()
        pair_weights = np.bincount(pair_of_row, block.weights).tolist()
        for index, num_rows, weight in zip(first_rows.tolist(), pair_counts, pair_weights, strict=True):
            row["choices"] = option_sets[option_set_of_row[index]]
            gold_labels = tuple(decisions.labels(row, block.gold[index]))
            predicted_labels = tuple(decisions.labels(row, predictions[index]))
            counts[gold_labels, predicted_labels] += num_rows
            weights[gold_labels, predicted_labels] += weight
    return counts, weights


def _options_are_classes(blocks: list[Decisions]) -> bool:
    """Return whether rows share their options, as in classification, rather than each having its own, as in an exam.

    They do if there is only one set of options, or if there are at least two rows per set on average.
    """
    hashes = []  # An array for each block, since a Python set of millions would take too much memory.
    for block in blocks:
        used_sets = block.option_sets.take(np.unique(block.option_set_of_row)).to_pylist()
        hashes.append(np.array([hash(frozenset(options)) for options in used_sets]))
    num_option_sets = len(np.unique(np.concatenate(hashes)))
    return num_option_sets == 1 or 2 * num_option_sets <= count_of(blocks)


def _position_names(num_options: int) -> list[str]:
    """Return a letter for each option, and numbers from where the letters run out."""
    numbers = [str(number) for number in range(len(LETTERS) + 1, num_options + 1)]
    return list(LETTERS[:num_options]) + numbers


def _answer_codes(options: np.ndarray) -> np.ndarray:
    """Return an integer code for each row of a 2-D array of option indices. Equal rows get equal codes."""
    if options.shape[1] == 1:
        return options[:, 0]
    _, codes = np.unique(options, axis=0, return_inverse=True)
    return codes.ravel()


def paired_difference(first: np.ndarray, second: np.ndarray) -> Metrics:
    """Compare two outputs' accuracies, given whether each is correct on the same rows.

    The difference has Agresti and Min's 95% interval. That is the Wald interval after adding 0.5 to each cell of the
    2x2 table of right and wrong, which explains the `+ 2` and `+ 1` below.
    """
    num_rows = len(first)
    only_first = int((first & ~second).sum())
    only_second = int((second & ~first).sum())
    lead = only_first - only_second
    centre = lead / (num_rows + 2)
    spread = _Z * math.sqrt(only_first + only_second + 1 - lead * centre) / (num_rows + 2)
    return {
        "rows": num_rows,
        "accuracy": float(first.mean()),
        "other_accuracy": float(second.mean()),
        "difference": lead / num_rows,
        "interval": [max(centre - spread, -1.0), min(centre + spread, 1.0)],
        "only_this_right": only_first,
        "only_other_right": only_second,
        "p_value": _mcnemar_p_value(only_first, only_second),
    }


def weighted_difference(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> Metrics:
    """Return what `paired_difference` does, for rows with weights. The interval and the p-value are the normal ones."""
    shares = weights / weights.sum()
    differences = first.astype(float) - second
    difference = float(shares @ differences)
    # As in Agresti and Min's interval, one more differing row keeps the variance above 0.
    error = math.sqrt(np.sum((shares * (differences - difference)) ** 2) + shares.max() ** 2)
    return paired_difference(first, second) | {
        "accuracy": float(shares @ first),
        "other_accuracy": float(shares @ second),
        "difference": difference,
        "interval": [max(difference - _Z * error, -1.0), min(difference + _Z * error, 1.0)],
        "p_value": 2 * NormalDist().cdf(-abs(difference) / error),
    }


def _mcnemar_p_value(only_first: int, only_second: int) -> float:
    """Return McNemar's exact p-value: the chance that coin flips split the differing rows at least this unevenly."""
    num_differing = only_first + only_second

    def chance_of_split(num_heads: int) -> float:
        log_factorials = math.lgamma(num_heads + 1) + math.lgamma(num_differing - num_heads + 1)
        log_binomial = math.lgamma(num_differing + 1) - log_factorials
        return math.exp(log_binomial - num_differing * math.log(2))

    tail = sum(chance_of_split(num_heads) for num_heads in range(min(only_first, only_second) + 1))
    return min(2 * tail, 1.0)
