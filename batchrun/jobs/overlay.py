"""Lays one output's answers over another's, as when a larger model has taken the rows that needed review."""

import json

import pyarrow as pa

from batchrun.errors import Refusal
from batchrun.io.export import as_rows
from batchrun.io.keys import keys_for
from batchrun.io.schema import SCHEMA, Row
from batchrun.jobs.current import current_tables
from batchrun.jobs.results import Results

_REMEDY = "the two tasks need the same 'id', and the same names for their questions"


class Overlay:
    def __init__(self, under: Results, over: Results, is_calibrated: bool) -> None:
        """An error or a stale answer on top leaves the one below as it is."""
        corrections, paths = over.corrections(is_calibrated), [each.folder.path.resolve() for each in (under, over)]
        if paths[0] == paths[1]:
            raise Refusal("--overlay is the output itself; name the other one")
        self._names = [str(each) if paths[0].name == paths[1].name else each.name for each in paths]
        rows = (
            each
            for each in as_rows(map(corrections.applied, current_tables(over, {}, SCHEMA.names)))
            if each["status"] == "ok"
        )
        self._rows = {(each["id"], each["question_id"]): each for each in rows}
        self.question_ids = {question_id for _, question_id in self._rows}
        found, _ = under.stored.find(keys_for(self._rows))
        for (request_id, question_id), is_found in zip(self._rows, found, strict=True):
            if not is_found:
                row = f"id {request_id}" + f", question {question_id}" * (question_id is not None)
                raise Refusal(f"{self._names[1]} answers {row}, which {self._names[0]} does not have; {_REMEDY}")

    def applied(self, table: pa.Table) -> pa.Table:
        """With `answered_by`."""
        schema = table.schema.append(pa.field("answered_by", pa.string()))
        return pa.Table.from_pylist(list(map(self._applied, table.to_pylist())), schema)

    def _applied(self, row: Row) -> Row:
        if (other := self._rows.get((row["id"], row["question_id"]))) is None:
            return row | {"answered_by": self._names[0]}
        ours, theirs = json.loads(row["metadata"]), json.loads(other["metadata"])
        for name in (each for each in ours.keys() & theirs.keys() if not each.startswith("_")):
            if type(ours[name]) is type(theirs[name]) is str and ours[name] != theirs[name]:
                raise Refusal(
                    f"id {row['id']} has another '{name}' in {self._names[1]}, so it is another row; {_REMEDY}"
                )
        if row["kind"] != other["kind"]:
            raise Refusal(f"id {row['id']} is a {row['kind']} in {self._names[0]}, and not in {self._names[1]}")
        return other | {"metadata": row["metadata"], "answered_by": self._names[1]}
