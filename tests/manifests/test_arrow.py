"""Tests that Arrow files and streams give the same requests as the equivalent JSON Lines."""

import datetime
import json
from operator import attrgetter

import pyarrow as pa
import pytest

from batchrun.core.errors import Refusal
from tests.support.command import write_jsonl
from tests.support.manifests import index_of, requests_of

STRING_TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int16(), pa.string())]
ROWS_PER_BATCH = 270


def write_arrow(path, table, new_writer=pa.ipc.new_file, compression=None):
    with new_writer(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=ROWS_PER_BATCH)
    return path


def without_origins(requests):
    """Return the fields of each request, except the one that names its file and line."""
    fields_of = attrgetter("id", "question_id", "query", "metadata", "request_hash")
    return [fields_of(request) for request in requests]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize("string_type", STRING_TYPES, ids=str)
def test_every_container_and_string_type_is_read(tmp_path, new_writer, compression, string_type):
    prompts = [f"naïve 日本 {number}" for number in range(600)]
    table = pa.table({"id": range(600), "prompt": pa.array(prompts, string_type)})
    path = write_arrow(tmp_path / "m.data", table, new_writer, compression)

    requests = requests_of(path)
    assert [request.id for request in requests] == [str(number) for number in range(600)]
    assert [request.query.prompt for request in requests] == prompts

    # Rows 269 and 270 are on either side of the boundary between two record batches.
    chosen = index_of(path).requests([3, 269, 270, 599])
    assert [request.id for _, request in chosen] == ["3", "269", "270", "599"]


def test_arrow_and_jsonl_give_the_same_requests(tmp_path):
    questions = [{"id": "a", "question": "q", "choices": ["y", "n"]}, {"id": "b", "question": "r", "max_tokens": 4}]
    records = [
        {"id": "1", "prompt": "p", "max_tokens": 5, "stop": ["x"]},
        {"id": "2", "messages": [{"role": "user", "content": "Hi"}], "label": "L"},
        {"id": "3", "document": "d", "questions": questions},
        {"id": "4", "prompt_token_ids": [1, 2], "temperature": 0.5},
    ]
    arrow_path = write_arrow(tmp_path / "m.arrow", pa.Table.from_struct_array(pa.array(records)))
    jsonl_path = write_jsonl(tmp_path / "m.jsonl", records)
    assert without_origins(requests_of(arrow_path)) == without_origins(requests_of(jsonl_path))


def test_types_that_json_lacks_pass_through_as_text(tmp_path):
    columns = {"day": [datetime.date(2020, 1, 2)], "blob": [b"\xff"], "at": pa.array([1], pa.timestamp("ns"))}
    table = pa.table({"id": [1], "prompt": ["p"]} | columns)
    (request,) = requests_of(write_arrow(tmp_path / "m.arrow", table))
    assert json.loads(request.metadata) == {"day": "2020-01-02", "blob": "/w==", "at": "1970-01-01 00:00:00.000000001"}


def test_a_string_that_is_not_utf8_fails_only_its_row(tmp_path):
    prompts = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    table = pa.table({"id": [1, 2, 3], "prompt": prompts})
    first, bad, last = requests_of(write_arrow(tmp_path / "m.arrow", table))
    assert first.query.prompt == "a"
    assert bad.id == "!m.arrow:2"  # An unreadable row gets the id "!FILE:ROW".
    assert bad.query.field == "prompt"
    assert last.query.prompt == "c"


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_file_that_is_cut_short_is_refused(tmp_path, new_writer):
    path = write_arrow(tmp_path / "m.arrow", pa.table({"prompt": ["some text"] * 600}), new_writer)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(Refusal, match="damaged Arrow"):
        requests_of(path)
