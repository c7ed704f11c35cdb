"""Builds rows of results with gold values, which are the known right answers, and grades them."""

import json

import pyarrow as pa

from batchrun.io.schema import SCHEMA
from batchrun.quality import calibration, evaluation
from batchrun.quality.gold import Gold

ANIMALS = ("cat", "dog", "big_bird")
SURE_OF_CAT = [0.95, 0.03, 0.02]


def make_row(request_id, gold, probabilities=None, choices=ANIMALS, **columns):
    """Return an answered row: a decision if it has probabilities, and else a generation."""
    return dict.fromkeys(SCHEMA.names) | {
        "id": str(request_id),
        "status": "ok",
        "kind": "decision" if probabilities else "generation",
        "choices": list(choices),
        "probabilities": probabilities,
        "metadata": json.dumps({"Label": gold}),
        "request_hash": "",
        "fingerprint": "",
        **columns,
    }


def make_table(rows):
    return pa.Table.from_pylist(list(rows), SCHEMA)


def grade(rows, read_as=None):
    """Grade the rows as several tables, so that no metric may depend on which rows come together."""
    table = make_table(rows)
    return Gold([], read_as).questions([table[:1], table[1:3], table[3:]])


def evaluate(rows, read_as=None):
    return evaluation.evaluate(grade(rows, read_as))


def calibrate(questions, precision, confidence=0.95):
    return calibration.calibrate(questions, precision, held_out_share=0.5, confidence=confidence)
