import pytest

from batchrun.errors import Refusal
from tests.support.manifests import requests_of

FIRST, LAST = '{"id": "a", "prompt": "x\u2028é"}'.encode(), b'{"id": "b", "prompt": "y"}'


@pytest.mark.parametrize(
    "content",
    [
        FIRST + b"\n" + LAST,
        b"\xef\xbb\xbf" + FIRST + b"\r\n" + LAST + b"\r\n",
        b"\n" + FIRST + b"\n \n" + LAST + b"\n\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "m.jsonl").write_bytes(content)
    assert [(each.id, each.query.prompt) for each in requests_of(tmp_path / "m.jsonl")] == [
        ("a", "x\u2028é"),
        ("b", "y"),
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"id": "t", "prompt": "to', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "\xe9"}', "not valid UTF-8"),
        (b'"text"', "not a JSON object"),
        (b'{"a": ' + b"[" * 100_000, "nesting"),
    ],
    ids=range(5),
)
def test_an_unreadable_line_is_one_error_row(tmp_path, line, said):
    (tmp_path / "m.jsonl").write_bytes(b"\n".join([FIRST, line, LAST]))
    requests = requests_of(tmp_path / "m.jsonl")
    assert [each.id for each in requests] == ["a", "!m.jsonl:2", "b"]
    assert said in requests[1].query.problem


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"", "no requests"), (b"id,prompt\n1,a\n", "neither JSON Lines nor Arrow"), (b"PAR1..", "Parquet")],
)
def test_a_file_without_any_request_is_refused(tmp_path, content, said):
    (tmp_path / "m.jsonl").write_bytes(content)
    with pytest.raises(Refusal, match=said):
        requests_of(tmp_path / "m.jsonl")
