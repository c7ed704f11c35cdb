"""Tests that the batch parser gives exactly the same requests as the row parser, whatever a table holds.

The row parser turns one record into its requests. For speed, the batch parser handles ordinary rows a whole column at a
time, and passes unusual ones to the row parser. A "scan" reads a manifest once to index it. It may also "spool" the
requests, which means saving them in a temporary file so that they need not be parsed again.
"""

import csv
import json
import random
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from batchrun.core.errors import JobError, RowError
from batchrun.core.shards import Shard
from batchrun.jobs.command_line import job_from
from batchrun.jobs.inputs import open_manifest
from batchrun.manifests import batch_parser
from batchrun.manifests.formats import line_batches
from batchrun.manifests.record_batch import read_batches
from batchrun.manifests.scanning import scan
from tests.support.cases import slow_after

TEAM_QUESTION = {"question": "Which team?", "choices": ["billing", "other"]}
QUESTION_WITH_DESCRIPTIONS = {"question": "Which team?", "choices": {"billing": "About money", "other": None}}
# Each of these is the content of a task file, which says how to turn a table's row into requests.
TASKS = [
    {"id": "ref", "document": "{{ text }}", "questions": {"team": TEAM_QUESTION | {"gold": "label"}}},
    {
        "document": "{{ title }}: {{ row['text'] }}",
        "questions": {"team": QUESTION_WITH_DESCRIPTIONS, "gist": "Say it briefly"},
    },
    {
        "where": "amount > 5",
        "document": "{{ TEXT|upper }}",
        "questions": {"team": TEAM_QUESTION | {"gold": "amount + 1"}},
    },
    {"id": "ref ~ title", "document": "{{ text }} {{ label }}", "question": "Why?", "temperature": 0.5},
]
USUAL_CELLS = {
    "title": ["Late", "Café", "007"],
    "text": ["It came late.", "Größe passt nicht", 'A "quoted", text', "two\nlines", "two\r\nlines"],
    "label": ["billing", "other"],
    "amount": ["3", "12", "7.5"],
    "note": ["a", "b"],
}
ODD_CELLS = [None, "", " ", " padded ", "n/a", "long " * 50, "longer " * 200, "ref", "<|im_end|>"]
ODD_NON_STRINGS = [0, 7, 2.0, 2.5, True, ["a"], {"a": 1}]


def random_rows(rng, allows_non_strings):
    odd_probability = rng.choice([0, 0.01, 0.2])
    oddities = ODD_CELLS + ODD_NON_STRINGS if allows_non_strings else ODD_CELLS
    rows = []
    for number in range(rng.randint(150, 400)):
        row = {"ref": f"r{number}", "ID": str(number)}
        for name, cells in USUAL_CELLS.items():
            row[name] = rng.choice(cells)
        for name in row:
            if rng.random() < odd_probability:
                row[name] = rng.choice(oddities)
        rows.append(row)
    return rows


def write_csv(path, rows, rng):
    """Write the rows in a random encoding and dialect, with an occasional malformed row between them."""
    with path.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"])) as file:
        writer = csv.writer(file, delimiter=rng.choice(",;"), lineterminator=rng.choice(["\n", "\r\n"]))
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(row.values())
            if rng.random() < 0.01:
                repeated_header = list(row)
                stray_rows = [[], [""] * len(row), repeated_header, ["short"], ["wide"] * 9]
                writer.writerow(rng.choice(stray_rows))


def random_table(folder, suffix, rng):
    path = folder / f"table.{suffix}"
    rows = random_rows(rng, allows_non_strings=suffix == "jsonl")
    if suffix == "csv":
        write_csv(path, rows, rng)
    elif suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    return path


def flag_variants(folder):
    """Yield a job's flags for each of TASKS, and then for a file of questions."""
    for number, task in enumerate(TASKS):
        path = folder / f"task-{number}.json"
        path.write_text(json.dumps(task))
        yield {"task": path}
    questions = folder / "questions.jsonl"
    questions.write_text(json.dumps(TEAM_QUESTION | {"id": "team", "source": "ours"}) + '\n"Why?"\n')
    yield {"questions": questions, "document_field": "text", "shard_by": "label"}


def flags_of_first_task(folder):
    return next(flag_variants(folder))


def manifest_of(path, flags):
    return open_manifest(job_from({"manifest": path} | flags), warn=lambda warning: None)


def comparable(request):
    """Return the request's fields as a tuple. An error is replaced by its message, so that it compares by value."""
    query = request.query.describe("") if isinstance(request.query, RowError) else request.query
    return request.id, request.question_id, request.origin, request.metadata, request.request_hash, request.kind, query


def comparable_requests(index, chosen):
    """Return the chosen requests of an index, each with its number in the index."""
    return [(number, comparable(request)) for number, request in index.requests(chosen)]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(line_batches, "_CHARACTERS_AT_ONCE", 700)
    monkeypatch.setattr(batch_parser, "_MAX_REQUESTS", 50)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("seed", slow_after(2, range(20)))
def test_columns_give_the_row_parsers_requests(tmp_path, small_batches, monkeypatch, suffix, seed):
    path = random_table(tmp_path, suffix, random.Random(seed))
    for flags in flag_variants(tmp_path):
        row_parsed_manifest = manifest_of(path, flags)
        expected = []
        for record in row_parsed_manifest.records():
            expected += row_parsed_manifest.parser.parse(*record).requests
        manifest = manifest_of(path, flags)
        index = scan(manifest)
        requests = [request for _, request in index.requests(np.arange(len(index.entries)))]
        assert list(map(comparable, requests)) == list(map(comparable, expected))
        assert sorted(manifest.warnings) == sorted(row_parsed_manifest.warnings)

        shard = index.select(Shard(1, 5))  # This shard is sparse enough that the reader seeks to each record.
        shard_requests = [request for _, request in shard.requests(np.arange(len(shard.entries)))]
        expected_in_shard = [comparable(expected[number]) for number in shard.entries["number"]]
        assert list(map(comparable, shard_requests)) == expected_in_shard

        # With the column-wise path disabled, the scan must build an identical index.
        with monkeypatch.context() as patch:
            patch.setattr(batch_parser, "_parse_columns", lambda *arguments: None)
            assert scan(manifest_of(path, flags)).entries.tobytes() == index.entries.tobytes()


@pytest.mark.parametrize("seed", slow_after(5, range(50)))
def test_batches_of_a_csv_file_hold_its_records_with_their_lines_and_offsets(tmp_path, small_batches, seed):
    path = random_table(tmp_path, "csv", random.Random(seed))
    reader, _ = manifest_of(path, flags_of_first_task(tmp_path)).open(0)
    batched = []
    for batch in read_batches(reader):
        for line, offset, record in zip(batch.lines, batch.offsets, batch.records(), strict=True):
            batched.append((line, offset, str(record)))
    assert batched == [(line, offset, str(record)) for (line, offset), record in reader.read_all()]


def tidy_table(folder, text="Order"):
    path = folder / "table.csv"
    lines = [f"r{number},Late,{text} {number},billing,9\n" for number in range(2000)]
    path.write_text("ref,title,text,label,amount\n" + "".join(lines))
    return path


def test_few_rows_of_a_tidy_table_fall_back_to_the_row_parser(tmp_path):
    for flags in flag_variants(tmp_path):
        manifest = manifest_of(tidy_table(tmp_path), flags)
        manifest.parser.parse = mock.Mock(wraps=manifest.parser.parse)
        assert scan(manifest).num_records == 2000
        assert manifest.parser.parse.call_count < 20


def test_a_table_that_changes_after_the_scan_is_not_answered(tmp_path):
    index = scan(manifest_of(tidy_table(tmp_path), flags_of_first_task(tmp_path)))
    tidy_table(tmp_path, text="Other")
    with pytest.raises(JobError, match="changed during the run"):
        list(index.request_batches(np.ones(2000, bool)))


def test_a_table_that_was_cut_after_the_scan_is_not_answered(tmp_path):
    path = tidy_table(tmp_path)
    index = scan(manifest_of(path, flags_of_first_task(tmp_path)))
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-1]))
    with pytest.raises(JobError, match="changed during the run"):
        list(index.request_batches(np.ones(2000, bool)))


def test_spooled_requests_are_those_that_parsing_again_gives(tmp_path, small_batches):
    path = random_table(tmp_path, "csv", random.Random(0))
    flags = flags_of_first_task(tmp_path)
    manifest = manifest_of(path, flags)
    manifest.spool_folder = tmp_path
    index = scan(manifest)
    is_chosen = np.random.default_rng(0).random(len(index.entries)) < 0.7
    expected = comparable_requests(scan(manifest_of(path, flags)), is_chosen)
    path.unlink()  # The requests can now come only from the spool.
    assert comparable_requests(index, is_chosen) == expected


def test_long_requests_are_not_spooled(tmp_path):
    manifest = manifest_of(tidy_table(tmp_path, text="word " * 300), flags_of_first_task(tmp_path))
    manifest.spool_folder = tmp_path
    assert scan(manifest).spool is None
