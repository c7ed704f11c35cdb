"""Test helpers that build result rows and grade them against their gold values (the known right answers)."""

import json

import pyarrow as pa

from batchrun.io.schema import SCHEMA
from batchrun.quality import calibration, evaluation
from batchrun.quality.gold import GoldReader

ANIMALS = ("cat", "dog", "big_bird")
SURE_OF_CAT = [0.95, 0.03, 0.02]  # These are probabilities for ANIMALS.


def make_row(request_id, gold, probabilities=None, choices=ANIMALS, **columns):
    """Return a result row with `gold` in its metadata. `columns` override any of its columns.

    With `probabilities`, the row is a decision (a pick among `choices`). Otherwise it is a generation (free text).
    """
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
    """Compare the rows with their gold values, and return the graded rows by question id.

    `read_as` is the value of --gold-as: "text", "letter", "index" or "number". None detects it from the values.
    """
    table = make_table(rows)
    # Split the table unevenly, to catch any metric that depends on how the rows are batched.
    batches = [table[:1], table[1:3], table[3:]]
    return GoldReader([], read_as).questions(batches)


def evaluate(rows, read_as=None):
    return evaluation.evaluate(grade(rows, read_as))


def calibrate(questions, precision, confidence=0.95):
    return calibration.calibrate(questions, precision, held_out_share=0.5, confidence=confidence)
