"""The rows most worth a person's label: out as a table, and back in as gold."""

import heapq
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.errors import Refusal, RowError
from batchrun.io.export import unescaped
from batchrun.io.keys import keys_for, look_up
from batchrun.io.schema import Row
from batchrun.jobs import console
from batchrun.jobs.wide import WideTable
from batchrun.manifests.formats import open_reader
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Hints, folded
from batchrun.quality.gold import REVIEW_ID, Gold, reviewed_column


def review_table(wide: WideTable, index: ManifestIndex, rows: Iterable[Row], gold: Gold, count: int) -> pa.Table:
    """The records with the least confident decisions that have no gold value yet, the least confident first."""
    doubts, columns = dict[str, tuple[float, str, str | None]](), dict[str, None]()
    for row in rows:
        if row["status"] == "ok" and row["kind"] == "decision":
            columns[reviewed_column(row["question_id"])] = None
            if not gold.has_value(row) and row["confidence"] < doubts.get(row["id"], (2,))[0]:
                doubts[row["id"]] = row["confidence"], row["id"], row["question_id"]
    if not (chosen := heapq.nsmallest(count, doubts.values())):
        raise Refusal("there is nothing to review: no decision is without a gold value")
    keys, entries = keys_for(each[1:] for each in chosen), index.entries
    own = entries[look_up(np.sort(keys), entries["key"]) >= 0]
    place_of = dict(zip(own["key"].tolist(), (own["position"].astype(int) - 1).tolist(), strict=True))
    places, pieces, start = np.array([place_of[key] for key in keys.tolist()]), [], 0
    for table in wide.tables():
        pieces.append(table.filter(pa.array(np.isin(np.arange(start, start + len(table)), places))))
        start += len(table)
    table = pa.concat_tables(pieces).take(places.argsort().argsort())
    table = table.drop_columns([name for name in table.schema.names if name in (REVIEW_ID, *columns)])
    for name in sorted(columns):
        table = table.append_column(name, pa.nulls(len(table), pa.string()))
    return table.append_column(REVIEW_ID, pa.array([each[1] for each in chosen]))


def read_gold_files(paths: Iterable[Path]) -> dict[str, list[Row]]:
    """Their rows by id, in the order of the files."""
    found: dict[str, list[Row]] = {}
    for path in matching_files(list(paths), console.warn) if paths else ():
        reader = open_reader(path, Hints((REVIEW_ID, "id"), (), True, None, [], None, console.warn, {}))
        for (line, _), record in reader.read_all():
            if isinstance(record, RowError):
                raise Refusal(record.describe(f"{path}, {reader.unit} {line}"))
            row = {folded(name): unescaped(value) for name, value in record.items()}
            if (request_id := row.get(REVIEW_ID, row.get("id"))) is None:
                raise Refusal(f"{path}, {reader.unit} {line} has no '{REVIEW_ID}' and no 'id'")
            found.setdefault(str(request_id), []).append(row)
    return found
