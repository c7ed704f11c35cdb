"""Requests with their gold values, one by one: for examples, and for tuning."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.io.schema import SCHEMA, Row
from batchrun.quality.gold import Gold
from batchrun.quality.graded import Question

_READ = ("id", "question_id", "kind", "status", "metadata", "type", "choices")
_UNANSWERED = ("text", "probabilities", "normalized_scores", "expected_value")
_SCHEMA = pa.schema([*map(SCHEMA.field, (*_READ, *_UNANSWERED)), ("place", pa.int64()), ("gold", pa.null())])


class Graded(NamedTuple):
    row: Row
    gold: Any  # For a decision, the right option of each part. For a generation, the value as it was given.

    @property
    def key(self) -> tuple[str, str | None]:
        return self.row["id"], self.row["question_id"]


@dataclass(frozen=True)
class Labelled:
    """Of one question, in the order of its rows."""

    decisions: tuple[Graded, ...] = ()
    texts: tuple[Graded, ...] = ()
    question: Question = field(default_factory=Question)  # It counts the rows that cannot be used.


def labelled(gold: Gold, requests: Iterable[Row]) -> dict[str | None, Labelled]:
    rows = [each for each in requests if gold.has_field(each)]
    table = pa.Table.from_pylist([{x: row[x] for x in _READ} | {"place": at} for at, row in enumerate(rows)], _SCHEMA)

    def in_order(pairs: Iterable[tuple[int, Any]]) -> tuple[Graded, ...]:
        return tuple(Graded(rows[at], value) for at, value in sorted(pairs, key=lambda pair: pair[0]))

    return {
        name: Labelled(
            in_order(
                x
                for b in each.decisions
                for x in zip(b.rows["place"].to_pylist(), b.gold.astype(np.int64), strict=True)
            ),
            in_order(
                (x["place"], msgspec.json.decode(x["gold"])) for block in each.texts for x in block.rows.to_pylist()
            ),
            each,
        )
        for name, each in gold.questions([table]).items()
    }
