"""Tests reading tables from CSV, Parquet and Hugging Face datasets.

However a program has saved a table, it must give the same requests as a clean file, or an error that names the cause.
"""

import gzip
import json
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from batchrun.core.errors import Refusal, RowError
from batchrun.jobs.job import Job
from batchrun.manifests.formats.delimited import DelimitedRows
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.scanning import scan_unique
from tests.support.command import write_jsonl
from tests.support.manifests import index_of

CLEAN = 'Ref,Text,Seed\n007,"Café, ""open"";\nnow €5",x\n8,plain,\n'
ROWS = [{"Ref": "007", "Text": 'Café, "open";\nnow €5', "Seed": "x"}, {"Ref": "8", "Text": "plain", "Seed": None}]
SEMICOLONS = 'Ref;Text;Seed\r\n007;"Café, ""open"";\r\nnow €5";x\r\n8;plain;\r\n'
# The same two rows, as different programs save them.
SAVED_FILES = {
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


class Summary(NamedTuple):
    """The parts of a request that these tests compare."""

    id: str
    document: str  # For an invalid row, this is the error code instead.
    metadata: str  # The row's other columns, as JSON.


EXPECTED = [Summary("007", ROWS[0]["Text"], '{"Seed":"x"}'), Summary("8", "plain", "{}")]


def requests_of(path, questions=("Why?",), warn=lambda warning: None, **flags):
    """Return the requests that ask each question about each row. Without questions, each row must be a request."""
    questions_path = None
    if questions:
        lines = [json.dumps(question) for question in questions]
        questions_path = write_jsonl(path.parent / "questions.jsonl", lines)
    job = Job((path,), questions=questions_path, **flags)
    index = scan_unique(Manifest(job.manifest, job.reading, warn))
    return [request for _, request in index.requests(range(len(index.entries)))]


def summaries_of(path, id_field="ref", **flags):
    """Return a Summary of each request, with the table's "text" column (in any letter case) as the document."""
    summaries = []
    for request in requests_of(path, document_field="TEXT", id_field=id_field, **flags):
        document = request.query.code if isinstance(request.query, RowError) else request.query.document
        summaries.append(Summary(request.id, document, request.metadata))
    return summaries


@pytest.mark.parametrize("name", SAVED_FILES)
def test_a_spreadsheets_file_reads_as_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED_FILES[name])
    assert summaries_of(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Привет"), ("shift_jis", "表示"), ("utf-16", "€")])
@pytest.mark.parametrize("layout", ["ref,text\n1,%s\n", '{"ref": 1, "text": "%s"}\n', '[{"ref": 1,\n"text": "%s"}]'])
def test_a_named_encoding_is_used_and_nothing_is_guessed(tmp_path, layout, encoding, text):
    path = tmp_path / "table"
    path.write_bytes((layout % text).encode(encoding))
    warnings = []
    summaries = summaries_of(path, encoding=encoding, questions=[{"id": 1, "question": "q"}], warn=warnings.append)
    assert summaries == [Summary("1", text, "{}")]
    assert not warnings


def save_dataset(folder, tables):
    """Save the tables as Hugging Face's `save_to_disk` would, with a file for each."""
    folder.mkdir(parents=True)
    for number, table in enumerate(tables):
        with pa.ipc.new_stream(folder / f"data-{number}.arrow", table.schema) as writer:
            writer.write_table(table)
    files = [{"filename": f"data-{number}.arrow"} for number in range(len(tables))]
    (folder / "state.json").write_text(json.dumps({"_data_files": files}))
    return folder


def test_parquet_reads_as_a_clean_table(tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "t.parquet", row_group_size=1)
    assert summaries_of(tmp_path / "t.parquet") == EXPECTED


def test_json_lines_read_as_a_clean_table(tmp_path):
    assert summaries_of(write_jsonl(tmp_path / "t.jsonl", ROWS)) == EXPECTED


@pytest.fixture
def train_split(tmp_path):
    """Save ROWS as a dataset's train split, with one file per row, and return the split's folder."""
    table = pa.Table.from_pylist(ROWS)
    return save_dataset(tmp_path / "set" / "train", [table[:1], table[1:]])


def test_a_saved_dataset_reads_as_a_clean_table(train_split):
    assert summaries_of(train_split) == EXPECTED


def test_default_ids_continue_across_the_files_of_a_saved_dataset(train_split):
    assert [summary.id for summary in summaries_of(train_split, id_field=None)] == ["1", "2"]


def test_a_saved_dataset_with_several_splits_is_refused(train_split):
    dataset = train_split.parent
    (dataset / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(Refusal, match="has the splits train, test"):
        summaries_of(dataset)


def test_a_class_label_passes_through_by_name(tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}}}
    # Hugging Face uses -1 for a row that has no label.
    table = pa.table({"document": ["a", "b"], "label": [1, -1]}, metadata={"huggingface": json.dumps(features)})
    requests = requests_of(save_dataset(tmp_path / "set", [table]))
    assert [request.metadata for request in requests] == ['{"label":"good"}', "{}"]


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
    assert [summary.document for summary in summaries_of(tmp_path / "t.csv")] == expected


def test_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "t.csv").write_text('text\na, b; c\n"d\ne"\n')
    assert [summary.document for summary in summaries_of(tmp_path / "t.csv", id_field=None)] == ["a, b; c", "d\ne"]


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
        summaries_of(tmp_path / "t.csv", **flags)


def test_a_table_of_requests_hashes_as_its_json_does(tmp_path):
    (tmp_path / "t.csv").write_text(
        'id,prompt,question,choices,max_tokens,raw,stop\n1,12,,,8,TRUE,5\n2,,Q,"[""a"", ""b""]",,,\n'
    )
    records = [
        {"id": 1, "prompt": "12", "max_tokens": 8, "raw": True, "stop": "5"},
        {"id": 2, "question": "Q", "choices": ["a", "b"], "n": 1, "rotations": 1, "scoring": "letter", "min_p": 0},
    ]
    from_csv = requests_of(tmp_path / "t.csv", questions=None)
    from_json = requests_of(write_jsonl(tmp_path / "t.jsonl", records), questions=None)
    assert [request.request_hash for request in from_csv] == [request.request_hash for request in from_json]


LONG_TABLE = pa.Table.from_pylist([{"id": str(number), "prompt": f"é\n{number}"} for number in range(3000)])
SHARD = [5, 6, 2950]  # The indices of the rows that belong to one shard (one part of a split job).
SHARD_PROMPTS = [f"é\n{number}" for number in SHARD]


def spy_on_generator(monkeypatch, owner, method_name):
    """Return a list that collects whatever this generator method yields from here on."""
    method = getattr(owner, method_name)
    yielded = []

    def recording_method(*arguments, **keywords):
        for item in method(*arguments, **keywords):
            yielded.append(item)
            yield item

    monkeypatch.setattr(owner, method_name, recording_method)
    return yielded


def test_a_shard_decodes_only_its_own_lines_of_csv(tmp_path, monkeypatch):
    pyarrow.csv.write_csv(LONG_TABLE, tmp_path / "a.csv")
    index = index_of(tmp_path / "a.csv")
    lines = spy_on_generator(monkeypatch, DelimitedRows, "_rows_from")
    assert [request.query.prompt for _, request in index.requests(SHARD)] == SHARD_PROMPTS
    assert len(lines) == len(SHARD)


def test_a_shard_decodes_only_its_own_row_groups_of_parquet(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(LONG_TABLE, tmp_path / "a.parquet", row_group_size=100)
    index = index_of(tmp_path / "a.parquet")
    batches = spy_on_generator(monkeypatch, pyarrow.parquet.ParquetFile, "iter_batches")
    assert [request.query.prompt for _, request in index.requests(SHARD)] == SHARD_PROMPTS
    num_decoded_rows = sum(len(batch) for batch in batches)
    assert 0 < num_decoded_rows < 900  # This is a loose bound, well below the table's 3,000 rows.
