import datetime
import json

import pyarrow as pa
import pytest

from batchrun.core.errors import Refusal
from tests.support.command import write_jsonl
from tests.support.manifests import index_of, requests_of

STRINGS = [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int16(), pa.string())]


def write_arrow(path, table, new=pa.ipc.new_file, compression=None):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=270)
    return path


def essence(requests):
    return [(each.id, each.question_id, each.query, each.metadata, each.request_hash) for each in requests]


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize("string", STRINGS, ids=str)
def test_every_container_and_string_type(tmp_path, new, compression, string):
    prompts = [f"naïve 日本 {number}" for number in range(600)]
    table = pa.table({"id": range(600), "prompt": pa.array(prompts, string)})
    path = write_arrow(tmp_path / "m.data", table, new, compression)
    assert [(each.id, each.query.prompt) for each in requests_of(path)] == [(str(i), p) for i, p in enumerate(prompts)]
    assert [each.id for _, each in index_of(path).requests([3, 269, 270, 599])] == ["3", "269", "270", "599"]


def test_arrow_and_jsonl_give_the_same_requests(tmp_path):
    questions = [{"id": "a", "question": "q", "choices": ["y", "n"]}, {"id": "b", "question": "r", "max_tokens": 4}]
    records = [
        {"id": "1", "prompt": "p", "max_tokens": 5, "stop": ["x"]},
        {"id": "2", "messages": [{"role": "user", "content": "Hi"}], "label": "L"},
        {"id": "3", "document": "d", "questions": questions},
        {"id": "4", "prompt_token_ids": [1, 2], "temperature": 0.5},
    ]
    path = write_arrow(tmp_path / "m.arrow", pa.Table.from_struct_array(pa.array(records)))
    assert essence(requests_of(path)) == essence(requests_of(write_jsonl(tmp_path / "m.jsonl", records)))


def test_columns_that_json_lacks_pass_through_as_text(tmp_path):
    columns = {"day": [datetime.date(2020, 1, 2)], "blob": [b"\xff"], "at": pa.array([1], pa.timestamp("ns"))}
    (request,) = requests_of(write_arrow(tmp_path / "m.arrow", pa.table({"id": [1], "prompt": ["p"]} | columns)))
    assert json.loads(request.metadata) == {"day": "2020-01-02", "blob": "/w==", "at": "1970-01-01 00:00:00.000000001"}


def test_a_string_that_is_not_utf8_fails_only_its_row(tmp_path):
    prompts = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    first, bad, last = requests_of(write_arrow(tmp_path / "m.arrow", pa.table({"id": [1, 2, 3], "prompt": prompts})))
    assert (first.query.prompt, bad.id, bad.query.field, last.query.prompt) == ("a", "!m.arrow:2", "prompt", "c")


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_file_that_is_cut_short_is_refused(tmp_path, new):
    path = write_arrow(tmp_path / "m.arrow", pa.table({"prompt": ["some text"] * 600}), new)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(Refusal, match="damaged Arrow"):
        requests_of(path)
