"""A decision's probabilities in one form, whatever the type of its question."""

from collections.abc import Sequence

import numpy as np

from batchrun.io.schema import Row
from batchrun.requests import scale_of

_SMALLEST = 1e-300


def is_multi_label(row: Row) -> bool:
    return row["type"] == "multi_label"


def belief(row: Row, temperature: float = 1.0) -> np.ndarray:
    """[parts, options]. A multi-label question has a part for each label, of yes and no. Any other has one part."""
    shares = np.array(row["probabilities"])
    parts = np.stack([shares, 1 - shares], 1) if is_multi_label(row) else shares[None]
    return parts if temperature == 1 else np.exp(log_shares(parts, temperature))


def log_shares(parts: np.ndarray, temperature: float) -> np.ndarray:
    scaled = np.log(parts.clip(_SMALLEST)) / temperature
    return scaled - np.logaddexp.reduce(scaled, -1, keepdims=True)


def picks(row: Row) -> np.ndarray:
    """The chosen option of each part."""
    shares = np.array(row["probabilities"])
    return (shares <= 0.5).astype(int) if is_multi_label(row) else np.array([shares.argmax()])


def confidence(row: Row, temperature: float = 1.0) -> float:
    """The probability that the whole answer is right."""
    return float(belief(row, temperature).max(1).prod())


def labels(row: Row, chosen: Sequence[int] | np.ndarray | None = None) -> list[str]:
    chosen = picks(row) if chosen is None else chosen
    if is_multi_label(row):
        return [label for label, pick in zip(row["choices"], chosen, strict=True) if pick == 0]
    return [row["choices"][chosen[0]]]


def with_belief(row: Row, parts: np.ndarray) -> Row:
    """With all the columns that follow from its probabilities."""
    shares = (parts[:, 0] if is_multi_label(row) else parts[0]).tolist()
    row = row | {"probabilities": shares, "calibrated": True}
    if is_multi_label(row):
        row["labels"] = labels(row)
    elif row["choice_index"] is not None:
        row |= {"choice": labels(row)[0], "choice_index": int(picks(row)[0])}
    if row["expected_value"] is not None:
        row["expected_value"] = float(np.dot(shares, scale_of(row["choices"])))
    if row.get("yes_probability") is not None:
        row["yes_probability"] = shares[0]
    return row
