"""Tables as their writers leave them must give the requests of a clean file, or a message with the cause."""

import gzip
import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from batchrun.core.errors import Refusal, RowError
from batchrun.jobs.job import Job
from batchrun.manifests.formats.delimited import DelimitedRows
from batchrun.manifests.index import scan_unique
from batchrun.manifests.manifest import Manifest
from tests.support.command import write_jsonl
from tests.support.manifests import index_of

CLEAN = 'Ref,Text,Seed\n007,"Café, ""open"";\nnow €5",x\n8,plain,\n'
ROWS = [{"Ref": "007", "Text": 'Café, "open";\nnow €5', "Seed": "x"}, {"Ref": "8", "Text": "plain", "Seed": None}]
EXPECTED = [("007", ROWS[0]["Text"], '{"Seed":"x"}'), ("8", "plain", "{}")]
SEMICOLONS = 'Ref;Text;Seed\r\n007;"Café, ""open"";\r\nnow €5";x\r\n8;plain;\r\n'
FORMS = {
    "clean.csv": CLEAN.encode(),
    "bom.csv": SEMICOLONS.encode("utf-8-sig"),
    "windows.CSV": SEMICOLONS.encode(),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "title.csv": f"Text;;\r\nExported, today;;\r\n;;\r\n{SEMICOLONS};;\r\n\r\n".encode(),
    "sep.csv": f"sep=;\r\n{SEMICOLONS}".encode(),
    "padded.csv": CLEAN.replace("Ref,Text,Seed", " REF , text ,Seed,").replace("8,plain,", "\n8, plain").encode(),
    "unicode.txt": 'Ref\tText\tSeed\r\n007\t"Café, ""open"";\nnow €5"\tx\r\n8\tplain\t\r\n'.encode("utf-16"),
    "joined.csv.gz": gzip.compress(CLEAN.replace("8,", "Ref,Text,Seed\n8,").encode()),
}


def requests_of(path, questions=("Why?",), warnings=None, **flags):
    asked = write_jsonl(path.parent / "questions.jsonl", list(map(json.dumps, questions))) if questions else None
    job = Job((path,), questions=asked, **flags)
    index = scan_unique(Manifest(job.manifest, job.reading, ([] if warnings is None else warnings).append))
    return [request for _, request in index.requests(range(len(index.entries)))]


def seen(path, **flags):
    requests = requests_of(path, **{"document_field": "TEXT", "id_field": "ref"} | flags)
    return [(x.id, x.query.code if isinstance(x.query, RowError) else x.query.document, x.metadata) for x in requests]


@pytest.mark.parametrize("name", FORMS)
def test_a_spreadsheets_file_reads_as_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert seen(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Привет"), ("shift_jis", "表示"), ("utf-16", "€")])
@pytest.mark.parametrize("form", ["ref,text\n1,%s\n", '{"ref": 1, "text": "%s"}\n', '[{"ref": 1,\n"text": "%s"}]'])
def test_a_named_encoding_is_used_and_nothing_is_guessed(tmp_path, form, encoding, text):
    (path := tmp_path / "table").write_bytes((form % text).encode(encoding))
    warnings = []
    assert (
        seen(path, encoding=encoding, questions=[{"id": 1, "question": "q"}], warnings=warnings) == [("1", text, "{}")]
        and not warnings
    )


def save_dataset(folder, tables):
    folder.mkdir(parents=True)
    for number, table in enumerate(tables):
        with pa.ipc.new_stream(folder / f"data-{number}.arrow", table.schema) as writer:
            writer.write_table(table)
    files = [{"filename": f"data-{number}.arrow"} for number in range(len(tables))]
    (folder / "state.json").write_text(json.dumps({"_data_files": files}))
    return folder


def test_parquet_json_lines_and_a_saved_dataset(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet", row_group_size=1)
    folder = save_dataset(tmp_path / "set" / "train", [table[:1], table[1:]])
    assert seen(tmp_path / "t.parquet") == seen(write_jsonl(tmp_path / "t.jsonl", ROWS)) == seen(folder) == EXPECTED
    assert [each[0] for each in seen(folder, id_field=None)] == ["1", "2"]
    (tmp_path / "set" / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(Refusal, match="has the splits train, test"):
        seen(tmp_path / "set")


def test_a_class_label_passes_through_by_name(tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}}}
    table = pa.table({"document": ["a", "b"], "label": [1, -1]}, metadata={"huggingface": json.dumps(features)})
    assert [each.metadata for each in requests_of(save_dataset(tmp_path / "set", [table]))] == [
        '{"label":"good"}',
        "{}",
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'ref\ttext\n1\t"open\n2\tshut"\n', ['"open', 'shut"']),
        (b'ref\ttext\n1\t"a" b\n', ['"a" b']),
        (b"ref,text\n1,a, b\n2,\n3,c\n", ["unreadable_line", "missing_field", "c"]),
    ],
)
def test_a_bad_row_spoils_only_itself(content, expected, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    assert [each[1] for each in seen(tmp_path / "t.csv")] == expected


def test_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "t.csv").write_text('text\na, b; c\n"d\ne"\n')
    assert [each[1] for each in seen(tmp_path / "t.csv", id_field=None)] == ["a, b; c", "d\ne"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('ref,text\n1,"open\n2,b\n', {}, "line 2: a quoted cell is not closed"),
        ("ref,text,TEXT\n1,a,b\n", {}, "two columns named 'text'"),
        ("ref,body\n1,a\n", {}, "no column 'text', only ref, body"),
        ('{"body": "a", "ref": 1}\n', {}, "no column 'text', only body, ref; name one with --document-field"),
        ("id,text\n1,a\n", {}, "no column 'ref'.*--id-field"),
        ("ref,text\n1,a\n", {"questions": [{"question": "a", "choices": ["x"]}]}, "question 1, field 'choices'"),
        ("ref,text\n1,a\n", {"questions": [{"id": 2, "question": "a"}, "b"]}, "repeats the id '2'"),
        ("ref,text\n1,a\n", {"questions": [5]}, "questions.jsonl, line 1"),
    ],
)
def test_refusals_name_their_cause(content, flags, message, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(Refusal, match=message):
        seen(tmp_path / "t.csv", **flags)


def test_a_table_of_requests_hashes_as_its_json_does(tmp_path):
    (tmp_path / "t.csv").write_text(
        'id,prompt,question,choices,max_tokens,raw,stop\n1,12,,,8,TRUE,5\n2,,Q,"[""a"", ""b""]",,,\n'
    )
    records = [
        {"id": 1, "prompt": "12", "max_tokens": 8, "raw": True, "stop": "5"},
        {"id": 2, "question": "Q", "choices": ["a", "b"], "n": 1, "rotations": 1, "scoring": "letter", "min_p": 0},
    ]
    ours, theirs = (
        requests_of(each, None) for each in (tmp_path / "t.csv", write_jsonl(tmp_path / "t.jsonl", records))
    )
    assert [each.request_hash for each in ours] == [each.request_hash for each in theirs]


def test_a_shard_decodes_only_its_own_rows(tmp_path, monkeypatch):
    rows = [{"id": str(at), "prompt": f"é\n{at}"} for at in range(3000)]
    pyarrow.csv.write_csv(pyarrow.Table.from_pylist(rows), tmp_path / "a.csv")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=100)
    indices, decoded, chosen = [index_of(tmp_path / name) for name in ("a.csv", "a.parquet")], [], [5, 6, 2950]
    lines, batches = DelimitedRows._lines, pyarrow.parquet.ParquetFile.iter_batches
    monkeypatch.setattr(DelimitedRows, "_lines", lambda *given: (decoded.append(1) or x for x in lines(*given)))
    monkeypatch.setattr(
        pyarrow.parquet.ParquetFile,
        "iter_batches",
        lambda *given, **more: (decoded.append(len(x)) or x for x in batches(*given, **more)),
    )
    for index in indices:
        decoded.clear()
        assert [each.query.prompt for _, each in index.requests(chosen)] == [rows[at]["prompt"] for at in chosen]
        assert 0 < sum(decoded) < 900  # With the opening, where the header is sought.
