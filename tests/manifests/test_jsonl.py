import gzip
import json

import pyarrow as pa
import pytest

from batchrun.core.errors import Refusal
from batchrun.manifests.formats import json_array, jsonl
from tests.support.manifests import index_of, requests_of

RECORDS = [{"id": "a", "prompt": 'x\u2028é 🙂 "],'}, {"id": "b", "prompt": "y"}, {"id": "c", "prompt": "\u0a0a"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
LAYOUTS = {
    "no final newline": "\n".join(LINES),
    "crlf": "\r\n".join(LINES) + "\r\n",
    "blank lines": "\n" + "\n \n".join(LINES) + "\n\n",
    "array": json.dumps(RECORDS),
    "indented array": "\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
}
PACKINGS = {
    "plain": bytes,
    "gzip": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    "zstd": lambda data: b"".join(pa.compress(part, "zstd", asbytes=True) for part in (data[:9], data[9:])),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "m.jsonl").write_bytes(content)
        return tmp_path / "m.jsonl"

    return save


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_files_as_people_save_them(saved, layout, packing, monkeypatch):
    monkeypatch.setattr(json_array, "_CHUNK", 3)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        mark = "\ufeff" if encoding == "utf-16-be" else ""  # Python adds none to this one.
        path = saved(PACKINGS[packing]((mark + LAYOUTS[layout]).encode(encoding)))
        assert [{"id": each.id, "prompt": each.query.prompt} for each in requests_of(path)] == RECORDS
        assert [each.id for _, each in index_of(path).requests([0, 2])] == ["a", "c"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"id": "t", "prompt": "to', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "\xe9"}', "not valid UTF-8"),
        (b"[1]", "not a JSON object"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "limit of 100 levels"),
        (b'{"a": ' + b"[" * 100_000, "limit of 100 levels"),
        (b'{"prompt": "' + b"x" * 3_000_000 + b'"}', "limit of 1 MiB"),
    ],
    ids=range(7),
)
def test_an_unreadable_line_is_one_error_row(saved, line, said, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", 1 << 20)
    first, *others = requests_of(saved(b"\n".join([line, *map(str.encode, LINES)])))
    assert [each.id for each in (first, *others)] == ["!m.jsonl:1", "a", "b", "c"] and said in first.query.problem


def test_nesting_up_to_the_limit_passes_through(saved):
    (request,) = requests_of(saved(b'{"id": 1, "prompt": "[[", "a": ' + b"[" * 99 + b"]" * 99 + b"}"))
    assert request.metadata.count("[") == 99


@pytest.mark.parametrize("layout", ["crlf", "indented array"])
def test_a_lone_surrogate_in_utf16_spoils_only_its_record(saved, layout):
    requests = requests_of(saved(LAYOUTS[layout].replace("y", "\ud800").encode("utf-16", "surrogatepass")))
    assert (requests[0].id, requests[2].id) == ("a", "c") and "surrogate" in requests[1].query.problem


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "no requests"),
        (b"[]", "no requests"),
        (b"id,text\n1,a\n", "as a table has no column 'prompt' or 'question', only id, text"),
        (b"PAR1..", "Parquet"),
        (LAYOUTS["indented array"].encode()[:-20], "item 3, which starts on line 11"),
        (LAYOUTS["array"].encode()[:-1], "not a whole JSON array"),
        (b"[" * 100_000, "nesting too deep"),
        (PACKINGS["gzip"](LAYOUTS["crlf"].encode())[:-12], "cut short"),
        (PACKINGS["zstd"](LAYOUTS["crlf"].encode())[:-12], "cut short"),
    ],
    ids=range(9),
)
def test_a_file_that_may_hide_requests_or_has_none_is_refused(saved, content, said):
    with pytest.raises(Refusal, match=said):
        requests_of(saved(content))
