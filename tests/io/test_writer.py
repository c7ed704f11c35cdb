"""Tests writing rows into parts, which are the Arrow files of an output folder, and reading them back."""

import pyarrow.dataset
import pytest

import batchrun
from batchrun.core.errors import JobError, Refusal
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Answer, Query, Request
from batchrun.core.settings.table import Settings
from batchrun.io import writer
from batchrun.io.folder import OutputFolder
from batchrun.io.result_batch import ResultBatch
from batchrun.io.schema import SCHEMA


def write_rows(folder, run_name, rows):
    """Write the rows as one run would, with a flush after each."""
    part_writer = writer.PartWriter(folder, run_name)
    for row in rows:
        part_writer.add_table(pyarrow.Table.from_pylist([{"row_version": 1} | row], SCHEMA))
        part_writer.flush()


@pytest.fixture
def folder(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.create()
    return folder


def test_the_number_of_files_follows_size_and_not_flushes(folder, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 200_000)
    request_ids = [str(number) for number in range(50)]
    write_rows(folder, "a", [{"id": request_id, "text": "x" * 10_000} for request_id in request_ids])
    assert len(folder.parts()) == 3
    table = pyarrow.dataset.dataset(folder.path, format="arrow").to_table()
    assert table["id"].to_pylist() == request_ids


def test_the_highest_version_wins_and_then_the_first_part(folder):
    rows_of_second_part = [
        {"id": "1", "text": "late"},
        {"id": "2", "text": "new", "row_version": 2},
    ]
    rows_of_first_part = [
        {"id": "1", "text": "early"},
        {"id": "2", "text": "old"},
        {"id": "2", "question_id": "", "text": "q"},  # An empty question id differs from None, so this is a new row.
    ]
    # Parts are ordered by file name, so run "a" comes first even though it is written last.
    write_rows(folder, "b", rows_of_second_part)
    write_rows(folder, "a", rows_of_first_part)
    assert sorted(batchrun.read_results(folder.path)["text"].to_pylist()) == ["early", "new", "q"]


def test_a_newer_format_is_refused(folder):
    (folder.state / "format.json").write_text('{"format_version": 99}')
    with pytest.raises(Refusal, match="upgrade batchrun"):
        batchrun.read_results(folder.path)


def many_results(count):
    """Return `count` results. Tests ask for enough to fill the writer's buffer, which starts a background write."""
    query = Query(Settings(), prompt="p")
    request_hash = "0" * 64
    requests = [Request(str(number), None, "", "{}", request_hash, query, "generation") for number in range(count)]
    answer = Answer(prompt_tokens=1, reused_tokens=0, executed_layers=1, execution="cached")
    outcomes = OutcomeBatch.of_outcomes([answer] * count)
    fingerprints = ["f"] * count
    versions = [1] * count
    return ResultBatch(RequestBatch.of_requests(requests), outcomes, fingerprints, versions)


def test_a_flush_waits_for_the_parts_that_the_thread_writes(folder):
    part_writer = writer.PartWriter(folder, "a")
    part_writer.add(many_results(30_000))
    part_writer.add(many_results(30_000))
    part_writer.flush()
    assert pyarrow.dataset.dataset(folder.path, format="arrow").count_rows() == 60_000


def test_a_write_that_fails_on_the_thread_fails_the_next_flush(folder, monkeypatch):
    def fail(path, table):
        raise JobError("the disk is full")

    monkeypatch.setattr(folder, "add_part", fail)
    part_writer = writer.PartWriter(folder, "a")
    part_writer.add(many_results(20_000))
    with pytest.raises(JobError, match="the disk is full"):
        part_writer.flush()
