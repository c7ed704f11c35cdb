"""Tests caching ("keeping") a large manifest's index in the output, so that each shard parses only its own records.

The index has one entry for each request, which says where its record is in the manifest.
"""

import shutil

import pytest

from batchrun.core.shards import WHOLE, Shard
from batchrun.jobs.job import Job
from batchrun.jobs.resume import indexing
from batchrun.manifests.parser import RecordParser
from tests.support.command import prompts

# This line holds the only record that names a file. The file may have changed, so it is parsed despite the cache.
DOCUMENT_LINE = 201


def new_indexer(job, **defaults):
    return indexing.Indexer(Job((job.manifest,), defaults=defaults))


@pytest.fixture
def indexed_job(quick_job, monkeypatch):
    """Return a job whose index has been cached, as if its manifest were large."""
    monkeypatch.setattr(indexing, "MIN_BYTES_TO_CACHE", 0)
    # The indexer waits one clock tick before it trusts a new file's timestamp. Shorten that wait.
    monkeypatch.setattr("batchrun.core.stamps.CLOCK_TICK_SECONDS", 0.05)
    monkeypatch.setattr(indexing, "CLOCK_TICK_SECONDS", 0.05)
    quick_job.manifest.with_name("d.txt").write_text("old")
    quick_job.write([*prompts(DOCUMENT_LINE - 1), {"id": "d", "document_path": "d.txt", "question": "q"}])

    indexer = new_indexer(quick_job)
    indexer.index(WHOLE)
    indexer.folder.create()
    indexer.keep()
    return quick_job


@pytest.fixture
def parsed_lines(indexed_job, monkeypatch):
    """Record the number of each line that is parsed after the index has been cached."""
    line_numbers = []
    parse = RecordParser.parse

    def recording_parse(parser, source, line_number, *arguments):
        line_numbers.append(line_number)
        return parse(parser, source, line_number, *arguments)

    monkeypatch.setattr(RecordParser, "parse", recording_parse)
    return line_numbers


def index_seven_shards(job):
    return [new_indexer(job).index(Shard(number, 7)) for number in range(7)]


def test_a_shard_parses_only_the_records_that_it_asks_for(indexed_job, parsed_lines):
    indexes = index_seven_shards(indexed_job)
    assert parsed_lines == [DOCUMENT_LINE]

    parsed_lines.clear()
    requested_lines = [int(request.id) + 1 for _, request in indexes[0].requests([0, 1, 2])]  # Id 0 is on line 1.
    assert parsed_lines == requested_lines


def test_a_kept_index_gives_each_shard_what_a_fresh_one_does(indexed_job):
    from_kept = [index.entries.tobytes() for index in index_seven_shards(indexed_job)]
    shutil.rmtree(indexed_job.output)
    from_fresh = [index.entries.tobytes() for index in index_seven_shards(indexed_job)]
    assert from_kept == from_fresh


@pytest.mark.parametrize("change", ["manifest", "document", "flag", "damage"])
def test_a_kept_index_never_hides_a_change(indexed_job, change):
    job = indexed_job
    defaults = {}
    if change == "manifest":
        job.manifest.write_text(job.manifest.read_text().replace("p7", "q7"))
    elif change == "document":
        job.manifest.with_name("d.txt").write_text("new")
    elif change == "flag":
        defaults = {"seed": 1}
    elif change == "damage":
        (index_file,) = job.output.rglob("*.index")
        index_file.write_bytes(index_file.read_bytes()[:-500] + bytes(500))

    from_kept = new_indexer(job, **defaults).index(WHOLE)
    shutil.rmtree(job.output)
    from_fresh = new_indexer(job, **defaults).index(WHOLE)
    assert from_kept.entries.tobytes() == from_fresh.entries.tobytes()
