"""Tests reading JSON Lines and JSON arrays in various layouts, encodings and compression formats.

A bad record must not affect the others. It becomes an error row: a request whose `query` is an error with a `problem`.
"""

import gzip
import json

import pyarrow as pa
import pytest

from batchrun.core.errors import Refusal
from batchrun.manifests.formats import json_array, jsonl
from tests.support.manifests import index_of, requests_of

# U+2028 is a line break to `str.splitlines`, and U+0A0A is two newline bytes in UTF-16. Neither may end a record.
RECORDS = [{"id": "a", "prompt": 'x\u2028é 🙂 "],'}, {"id": "b", "prompt": "y"}, {"id": "c", "prompt": "\u0a0a"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
LAYOUTS = {
    "no final newline": "\n".join(LINES),
    "crlf": "\r\n".join(LINES) + "\r\n",
    "blank lines": "\n" + "\n \n".join(LINES) + "\n\n",
    "array": json.dumps(RECORDS),
    "indented array": "\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
}


def gzip_in_two_members(content):
    return gzip.compress(content[:9]) + gzip.compress(content[9:])


def zstd_in_two_frames(content):
    return pa.compress(content[:9], "zstd", asbytes=True) + pa.compress(content[9:], "zstd", asbytes=True)


COMPRESSORS = {"plain": bytes, "gzip": gzip_in_two_members, "zstd": zstd_in_two_frames}


@pytest.fixture
def saved(tmp_path):
    """Return a function that saves the given bytes as m.jsonl and returns the path."""

    def save(content):
        path = tmp_path / "m.jsonl"
        path.write_bytes(content)
        return path

    return save


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_are_read_as_people_save_them(saved, layout, compression, encoding, monkeypatch):
    monkeypatch.setattr(json_array, "_CHUNK_CHARACTERS", 3)  # Make every array item span several chunks.
    text = LAYOUTS[layout]
    if encoding == "utf-16-be":  # Python adds no byte-order mark to this one.
        text = "\ufeff" + text
    compress = COMPRESSORS[compression]
    path = saved(compress(text.encode(encoding)))
    assert [{"id": request.id, "prompt": request.query.prompt} for request in requests_of(path)] == RECORDS
    # Records can also be read selectively, by their place in the index.
    assert [request.id for _, request in index_of(path).requests([0, 2])] == ["a", "c"]


@pytest.mark.parametrize(
    ("line", "message"),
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
def test_an_unreadable_line_is_one_error_row(saved, line, message, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", 1 << 20)
    requests = requests_of(saved(line + b"\n" + "\n".join(LINES).encode()))
    # A record with no readable id gets the substitute "!FILE:LINE".
    assert [request.id for request in requests] == ["!m.jsonl:1", "a", "b", "c"]
    assert message in requests[0].query.problem


def test_nesting_up_to_the_limit_passes_through(saved):
    nested_lists = b"[" * 99 + b"]" * 99  # With the record's own braces, this makes 100 levels.
    (request,) = requests_of(saved(b'{"id": 1, "prompt": "[[", "a": ' + nested_lists + b"}"))
    assert request.metadata.count("[") == 99


@pytest.mark.parametrize("layout", ["crlf", "indented array"])
def test_a_lone_surrogate_in_utf16_spoils_only_its_record(saved, layout):
    text = LAYOUTS[layout].replace("y", "\ud800")
    first, bad, last = requests_of(saved(text.encode("utf-16", "surrogatepass")))
    assert first.id == "a"
    assert "surrogate" in bad.query.problem
    assert last.id == "c"


def test_an_array_keeps_long_integers_and_treats_nan_as_missing(saved):
    content = b'[{"prompt": "a", "temperature": NaN, "key": 123456789012345678901234567890}]'
    (request,) = requests_of(saved(content))
    assert request.query.settings.temperature == 0  # This is the default.
    assert json.loads(request.metadata) == {"key": 123456789012345678901234567890}


def test_a_bad_byte_in_an_array_spoils_only_its_item(saved):
    bad, good = requests_of(saved(b'[{"prompt": "\xff"}, {"prompt": "b"}]'))
    assert bad.origin == "m.jsonl, item 1"
    assert "not valid UTF-8" in bad.query.problem
    assert good.query.prompt == "b"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no requests"),
        (b"[]", "no requests"),
        (b"id,text\n1,a\n", "as a table has no column 'prompt' or 'question', only id, text"),
        (b"PAR1..", "Parquet"),
        (LAYOUTS["indented array"].encode()[:-20], "item 3, which starts on line 11"),
        (LAYOUTS["array"].encode()[:-1], "not a whole JSON array"),
        (b"[" * 100_000, "nesting too deep"),
        (gzip_in_two_members(LAYOUTS["crlf"].encode())[:-12], "cut short"),
        (zstd_in_two_frames(LAYOUTS["crlf"].encode())[:-12], "cut short"),
    ],
    ids=range(9),
)
def test_an_empty_truncated_or_unrecognised_file_is_refused(saved, content, message):
    with pytest.raises(Refusal, match=message):
        requests_of(saved(content))
