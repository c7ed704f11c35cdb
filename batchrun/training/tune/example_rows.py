"""Writes a file of few-shot examples for a tuned task.

The file travels with the task, so it holds no more of the user's table than the model is shown.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from batchrun.core.errors import Refusal
from batchrun.core.requests import GOLD
from batchrun.jobs.job import Job
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import RecordParser
from batchrun.manifests.record import Fields
from batchrun.quality import decisions
from batchrun.quality.labelled import Graded
from batchrun.tasks.task import Question

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_encode_lines = msgspec.json.Encoder(enc_hook=str).encode_lines


def write_examples(path: Path, job: Job, question_id: str, question: Question, examples: list[Graded]) -> bool:
    """Write JSON Lines with each example's answer, and the cells that its prompt for that question depends on.

    Return False if the rows would not give the same prompts from that file, as when a cell's type has no JSON form.
    """
    assert job.task_content is not None
    task = job.task_content.for_examples(question_id, question.replace(gold=None))
    reading = replace(job.with_task(task).reading, hashes=False)
    parser = RecordParser(reading, lambda warning: None, needs_ids=False)
    rows = [_used_cells(parser, example) | {GOLD: _answer_of(example)} for example in examples]
    wanted_queries = [_query_of(parser, example.row["record"]) for example in examples]

    file_reading = replace(reading, encoding=None, header=None, table=None)  # These describe the manifest.
    # A template may add two cells of a CSV file, but not two texts of a JSON file.
    rows_with_numbers = [_with_numbers(row) for row in rows]
    for candidate_rows in (rows, rows_with_numbers):
        path.write_bytes(_encode_lines(candidate_rows))
        written = Manifest([path], file_reading, lambda warning: None)
        queries = [_query_of(written.parser, record) for record in written.records()]
        if queries == wanted_queries:
            return True
    return False


def _query_of(parser: RecordParser, located_record: tuple[Any, ...]) -> object:
    """Return what the parser asks the model about a record, which is given as (source, line, position, fields)."""
    parsed = parser.parse(*located_record)
    return parsed.requests[0].query


def _answer_of(example: Graded) -> Any:
    """Return the name of the right option, or for a multi-label question the list of them."""
    labels = decisions.labels(example.row, example.gold)
    return labels if decisions.is_multi_label(example.row) else labels[0]


def _with_numbers(row: Fields) -> Fields:
    """Return the row with each cell that spells a plain number as that number."""
    converted = dict(row)
    for name, cell in row.items():
        if name != GOLD and isinstance(cell, str) and _JSON_NUMBER.fullmatch(cell):
            converted[name] = json.loads(cell)
    return converted


def _used_cells(parser: RecordParser, example: Graded) -> Fields:
    """Return the cells that the example's request depends on.

    Each cell is taken out in turn, and put back if the request changes. The template's own list of names would miss
    row[name], and would keep all of `post` for `post.body`.
    """
    source, line, position, record = example.row["record"]
    row = _copy_of(record)

    def current_query() -> object:
        try:
            return _query_of(parser, (source, line, position, row))
        except Refusal:
            return None

    def prune(value: Any) -> None:
        """Remove, in place, the keys in this part of `row` that make no difference."""
        if isinstance(value, list):
            for item in value:
                prune(item)
        elif isinstance(value, dict):
            whole = dict(value)
            unused = set()
            for key in whole:
                del value[key]
                if current_query() == wanted_query:
                    unused.add(key)
                else:  # It goes back in its place, since a template may show an object whole.
                    value.clear()
                    value.update({name: cell for name, cell in whole.items() if name not in unused})
                    prune(value[key])

    wanted_query = current_query()
    prune(row)
    return row


def _copy_of(value: Any) -> Any:
    """Return a copy that shares no dict or list with the value."""
    if isinstance(value, dict):
        return {key: _copy_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_of(item) for item in value]
    return value
