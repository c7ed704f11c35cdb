"""The rows of an examples file. It travels with the task, so it holds no more of a table than the model is shown."""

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
from batchrun.quality import beliefs
from batchrun.quality.labelled import Graded
from batchrun.tasks.task import Question

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")


def write_examples(path: Path, job: Job, name: str, question: Question, examples: list[Graded]) -> bool:
    """Write JSON Lines with each example's answer, and the cells that its prompt for that question depends on.

    Return False if the rows would not give the same prompts from that file, as when a cell's type has no JSON form.
    """
    assert job.task_content is not None
    task = job.task_content.for_examples(name, question.replace(gold=None))
    reading = replace(job.with_task(task).reading, hashes=False)
    parser = RecordParser(reading, lambda warning: None, needs_ids=False)
    rows = []
    for example in examples:
        labels = beliefs.labels(example.row, example.gold)
        answer = labels if beliefs.is_multi_label(example.row) else labels[0]
        rows.append(_used_cells(parser, example) | {GOLD: answer})
    wanted = [parser.parse(*example.row["record"]).requests[0].query for example in examples]
    reading = replace(reading, encoding=None, header=None, table=None)  # These describe the manifest.
    # A template may add two cells of a CSV file, but not two texts of a JSON file.
    for candidate in (rows, list(map(_with_numbers, rows))):
        path.write_bytes(msgspec.json.Encoder(enc_hook=str).encode_lines(candidate))
        written = Manifest([path], reading, lambda warning: None)
        if [written.parser.parse(*record).requests[0].query for record in written.records()] == wanted:
            return True
    return False


def _with_numbers(row: Fields) -> Fields:
    """Return the row with each cell that spells a plain number as that number."""
    return {
        name: json.loads(cell) if name != GOLD and isinstance(cell, str) and _NUMBER.fullmatch(cell) else cell
        for name, cell in row.items()
    }


def _used_cells(parser: RecordParser, example: Graded) -> Fields:
    """Take out each cell in turn, and put it back if the request changes.

    The template's own list of names would miss row[name], and would keep all of `post` for `post.body`.
    """
    source, line, position, record = example.row["record"]
    row = _copy_of(record)

    def query_now() -> object:
        try:
            return parser.parse(source, line, position, row).requests[0].query
        except Refusal:
            return None

    def prune(value: Any) -> None:
        if isinstance(value, list):
            for item in value:
                prune(item)
        elif isinstance(value, dict):
            whole = dict(value)
            unused = set()
            for key in whole:
                del value[key]
                if query_now() == wanted:
                    unused.add(key)
                else:  # It goes back in its place, since a template may show an object whole.
                    value.clear()
                    value.update({name: cell for name, cell in whole.items() if name not in unused})
                    prune(value[key])

    wanted = query_now()
    prune(row)
    return row


def _copy_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_of(item) for item in value]
    return value
