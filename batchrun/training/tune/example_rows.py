"""Writes a file of few-shot examples for a tuned task.

The file may be shared along with the task, so it holds only the answers and the cells that the model is shown.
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

# This matches a JSON number without an exponent. With at most 18 digits, the integer part always fits in an int64.
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_encode_lines = msgspec.json.Encoder(enc_hook=str).encode_lines


def write_examples(path: Path, job: Job, question_id: str, question: Question, examples: list[Graded]) -> bool:
    """Write a JSON Lines file with each example's answer, and the cells that its prompt for the question depends on.

    Return False if reading the file back does not reproduce the prompts, as when a cell's type has no JSON form.
    """
    assert job.task_content is not None
    task = job.task_content.for_examples(question_id, question.replace(gold=None))
    read_options = replace(job.with_task(task).reading, hashes=False)
    parser = RecordParser(read_options, lambda warning: None, needs_ids=False)
    rows = [_used_cells(parser, example) | {GOLD: _answer_of(example)} for example in examples]
    wanted_queries = [_query_of(parser, example.row["record"]) for example in examples]

    # The manifest's encoding, header and table options do not apply to the new file.
    file_read_options = replace(read_options, encoding=None, header=None, table=None)
    # CSV cells act as numbers in `{{ a + b }}`, but JSON strings do not. So retry with real numbers if necessary.
    rows_with_numbers = [_with_numbers(row) for row in rows]
    for candidate_rows in (rows, rows_with_numbers):
        path.write_bytes(_encode_lines(candidate_rows))
        written = Manifest([path], file_read_options, lambda warning: None)
        queries = [_query_of(written.parser, record) for record in written.records()]
        if queries == wanted_queries:
            return True
    return False


def _query_of(parser: RecordParser, located_record: tuple[Any, ...]) -> object:
    """Parse a record, given as (source, line, position, fields), and return its query: what the model is asked."""
    parsed = parser.parse(*located_record)
    return parsed.requests[0].query


def _answer_of(example: Graded) -> Any:
    """Return the name of the right option, or for a multi-label question the list of them."""
    labels = decisions.labels(example.row, example.gold)
    return labels if decisions.is_multi_label(example.row) else labels[0]


def _with_numbers(row: Fields) -> Fields:
    """Return a copy of the row with strings like "12" and "0.5" converted to numbers, except in the gold answer."""
    converted = dict(row)
    for name, cell in row.items():
        if name != GOLD and isinstance(cell, str) and _JSON_NUMBER.fullmatch(cell):
            converted[name] = json.loads(cell)
    return converted


def _used_cells(parser: RecordParser, example: Graded) -> Fields:
    """Return the cells that the example's request depends on.

    Remove each cell in turn, and put it back if the request changes. The template's list of column names is not enough:
    it misses a dynamic lookup like `row[name]`, and would keep all of `post` when only `post.body` is used.
    """
    source, line, position, record = example.row["record"]
    row = _copy_of(record)

    def current_query() -> object:
        try:
            return _query_of(parser, (source, line, position, row))
        except Refusal:
            return None

    def prune(value: Any) -> None:
        """Remove, in place, the keys in this part of `row` that do not affect the query."""
        if isinstance(value, list):
            for item in value:
                prune(item)
        elif isinstance(value, dict):
            original = dict(value)
            unused = set()
            for key in original:
                del value[key]
                if current_query() == wanted_query:
                    unused.add(key)
                else:
                    # Restore the key at its original position, since a template may print the whole dict in order.
                    value.clear()
                    value.update({name: cell for name, cell in original.items() if name not in unused})
                    prune(value[key])

    wanted_query = current_query()
    prune(row)
    return row


def _copy_of(value: Any) -> Any:
    """Copy nested dicts and lists. Unlike `copy.deepcopy`, this makes separate copies of one that occurs twice."""
    if isinstance(value, dict):
        return {key: _copy_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_of(item) for item in value]
    return value
