"""Counts how often a student breaks each kind of promise, on simulated tables whose model labels are all known.

Every table has a rare class, noisy labels and repeated rows, and is sorted by label.
"""

import argparse
from collections.abc import Sequence
from multiprocessing import Pool
from typing import NamedTuple

import numpy as np

from batchrun.jobs.strategy.policy import wanted_sample_rows
from batchrun.quality.metrics import interval
from batchrun.quality.students.course import Answers, Course, Graduation, Table
from batchrun.quality.students.promises import Promise, are_taken
from benchmarks.measure import print_table

CHOICES = ("common", "usual", "seldom", "rare")
CLASS_SHARES = (0.5, 0.3, 0.15, 0.05)
PROMISES = {
    "agreement": [Promise("agreement", 0.95)],
    "recall": [Promise("recall", 0.85, "rare")],
    "precision": [Promise("precision", 0.9, "rare")],
    "all three": [Promise("agreement", 0.95), Promise("recall", 0.85, "rare"), Promise("precision", 0.9, "rare")],
}
_DIMENSIONS = 6
_REPEATED_SHARE = 0.1


class Labelling(NamedTuple):
    """What a course made of a table."""

    labels: np.ndarray
    num_rounds: int  # How often the model was asked before the student answered.
    num_asked: int  # How many rows that took.
    num_by_student: int
    graduation: Graduation


def label_table(
    features: np.ndarray,
    model_labels: np.ndarray,
    twins: np.ndarray,
    choices: Sequence[str],
    promises: Sequence[Promise],
    delta: float,
    random: np.random.Generator,
) -> Labelling:
    """Label a table as a job would, with `model_labels` in place of the model."""
    table = Table(
        choices=choices,
        twins=twins,
        sample_order=random.permutation(len(twins)),
        test_order=random.permutation(len(twins)),
        first_sample_rows=wanted_sample_rows(len(choices)),
        read=features.__getitem__,
        reading_cost=0.01,
    )
    course = Course(table, promises, delta).run()
    is_asked = np.zeros(len(twins), bool)
    num_rounds = 0
    try:
        rows = next(course)
        while True:
            is_asked[rows] = True
            num_rounds += 1
            rows = course.send(Answers(model_labels[rows], np.eye(len(choices))[model_labels[rows]]))
    except StopIteration as end:
        graduation: Graduation = end.value

    labels = model_labels.copy()
    is_taken = np.zeros(len(twins), bool)
    if graduation.student and graduation.bounds:
        probabilities = graduation.student.probabilities(features)
        is_taken = are_taken(probabilities, graduation.bounds, choices) & ~is_asked
        labels[is_taken] = probabilities.argmax(axis=1)[is_taken]
    return Labelling(labels, num_rounds, int(is_asked.sum()), int(is_taken.sum()), graduation)


def simulated_table(random: np.random.Generator, num_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's features, the model's label, and a number that it shares with its repeats."""
    num_distinct = round((1 - _REPEATED_SHARE) * num_rows)
    classes = random.choice(len(CHOICES), num_distinct, p=CLASS_SHARES)
    separation = random.uniform(2, 3.5)
    features = separation * np.eye(len(CHOICES), _DIMENSIONS)[classes] + random.normal(size=(num_distinct, _DIMENSIONS))
    is_noise = random.random(num_distinct) < random.uniform(0, 0.04)  # The student cannot foresee these labels.
    labels = np.where(is_noise, random.choice(len(CHOICES), num_distinct, p=CLASS_SHARES), classes)
    twins = np.concatenate([np.arange(num_distinct), random.integers(num_distinct // 20, size=num_rows - num_distinct)])
    twins = twins[np.argsort(labels[twins], kind="stable")]
    return features[twins], labels[twins], twins


def achieved(promise: Promise, labels: np.ndarray, model_labels: np.ndarray, choices: Sequence[str]) -> float:
    """Return the share that a promise is about, straight from its definition."""
    is_counted = np.ones(len(labels), bool)
    if promise.option is not None:
        is_counted = (model_labels if promise.kind == "recall" else labels) == choices.index(promise.option)
    return float((labels == model_labels)[is_counted].mean())


def simulate(name: str, seed: int, confidence: float, num_rows: int) -> tuple[bool, float, int]:
    """Return whether a promise was broken, the student's share of the rows, and the number of rounds."""
    random = np.random.default_rng(seed)
    features, model_labels, twins = simulated_table(random, num_rows)
    promises = PROMISES[name]
    labelling = label_table(features, model_labels, twins, CHOICES, promises, 1 - confidence, random)
    is_broken = any(achieved(promise, labelling.labels, model_labels, CHOICES) < promise.share for promise in promises)
    return is_broken, labelling.num_by_student / num_rows, labelling.num_rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--confidence", type=float, default=0.95)
    options = parser.parse_args()

    table = [["Promise", "Broken", "The student's mean share of the rows", "Runs with a refit"]]
    with Pool() as pool:
        for name in PROMISES:
            runs = [(name, seed, options.confidence, options.rows) for seed in range(options.runs)]
            are_broken, shares, rounds = np.array(pool.starmap(simulate, runs)).T
            low, high = interval(int(are_broken.sum()), options.runs)
            has_refit = rounds > 2  # The first sample and the test are two rounds.
            broken = f"{are_broken.mean():.1%} ({low:.1%} to {high:.1%})"
            table.append([name, broken, f"{shares.mean():.0%}", f"{has_refit.mean():.0%}"])
    print_table(table)


if __name__ == "__main__":
    main()
