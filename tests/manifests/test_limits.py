"""Tests that input beyond the limits in docs/reference/limits.md is rejected without using more than 2 GB of memory."""

import gzip
import json
import resource
import subprocess
import zipfile

import openpyxl
import pytest

from batchrun.manifests.formats.workbook import _extent_of
from benchmarks.measure import run_batchrun
from tests.support.cases import slow_after
from tests.support.command import COMMAND, STAND_IN, write_jsonl
from tests.support.manifests import requests_of

MIB = 1 << 20
MEMORY_LIMIT = 2 * 10**9


def reference_chain(length, wrap=lambda reference: reference):
    """Return a schema in which each definition refers to the next. `wrap` may put a schema around each reference."""
    definitions = {f"d{index}": wrap({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    definitions[f"d{length}"] = {"type": "boolean"}
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def within_an_object(reference):
    """Wrap a reference in an object schema. The property is named "enum", and must not be taken for that keyword."""
    return {"type": "object", "properties": {"enum": reference}, "required": ["enum"]}


# Each test case below has a "writer": a function that saves the input files in a folder, and returns the command-line
# arguments that follow --manifest.


def record(**fields):
    """Return a writer for a manifest of two records: a valid one, and one with these fields."""

    def write(folder):
        records = [{"id": 0, "prompt": "a"}, {"id": 1} | fields]
        return [write_jsonl(folder / "a.jsonl", records)]

    return write


def gzipped(name, start, repeated, mebibytes):
    """Return a writer for a small gzip file that expands to `start` followed by `mebibytes` MiB of `repeated`."""

    def write(folder):
        one_mebibyte = gzip.compress(repeated * (MIB // len(repeated)))
        path = folder / name
        # Concatenated gzip streams form a valid gzip file, so the whole content never has to be in memory.
        path.write_bytes(gzip.compress(start) + one_mebibyte * mebibytes)
        return [path]

    return write


def large_document(folder):
    with (folder / "a.txt").open("wb") as file:
        file.truncate(5000 * MIB)  # This makes a sparse file, which takes no disk space.
    write_manifest = record(document_path="a.txt", question="a")
    return write_manifest(folder)


def far_cell(folder):
    """Write a nearly empty workbook with one cell in Excel's last column (XFD, or 16,384) and in row 1,000,000."""
    book = openpyxl.Workbook()
    book.active["A1"] = "prompt"
    book.active["A2"] = "a"
    book.active["XFD1000000"] = "x"
    book.save(folder / "a.xlsx")
    return [folder / "a.xlsx"]


def large_workbook(folder):
    with zipfile.ZipFile(folder / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("[Content_Types].xml", "")  # This entry identifies the zip archive as a workbook.
        with book.open("xl/sharedStrings.xml", "w") as file:
            file.writelines([b" " * MIB] * 1025)
    return [folder / "a.xlsx"]


def nested_aliases(folder):
    """Write a task whose YAML aliases expand to 9**12 values: each of twelve lists has nine copies of the previous."""
    task = "question: a\nchat_template_kwargs:\n  l0: &l0 [a]\n"
    for level in range(1, 13):
        aliases = ", ".join([f"*l{level - 1}"] * 9)
        task += f"  l{level}: &l{level} [{aliases}]\n"
    (folder / "task.yaml").write_text(task)
    write_manifest = record()
    return [*write_manifest(folder), "--task", folder / "task.yaml"]


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))


# Each case is a writer and a text that the error message must contain.
CASES = {
    "references": (record(prompt="a", json_schema=reference_chain(3000)), "limit of 500"),
    "references in objects": (record(prompt="a", json_schema=reference_chain(3000, within_an_object)), "limit of 500"),
    "a far cell": (far_cell, "limit of 50,000,000 cells"),
    "aliases": (nested_aliases, "limit of 1,000,000 values"),
    "questions": (record(document="a", questions=["a"] * 100_001), "limit of 100,000"),
    "a rounded number": (record(prompt="a", json_schema={"enum": [1234567890123456789]}), "would be rounded"),
    "options": (record(question="a", choices=["a"] * 10_001, scoring="text"), "at most 10000"),
    "letters": (record(question="a", choices=["a"] * 27, scoring="letter"), "at most 26"),
    "criteria": (
        record(
            primitive="choice",
            state="a",
            instructions="a",
            criteria=[{"id": str(number), "description": "a"} for number in range(17)],
        ),
        "16",
    ),
    "samples": (record(prompt="a", n=1025), "1 to 1024"),
    "log-probabilities": (record(prompt="a", logprobs=21), "0 to 20"),
    "a regex": (record(prompt="a", regex="(" * 5000 + "a" + ")" * 5000), "cannot be enforced"),
    "nesting": (gzipped("a.jsonl.gz", b'{"prompt": "a"}\n{"a": ', b"[", mebibytes=1), "limit of 100 levels"),
    "a line": (gzipped("a.jsonl.gz", b'{"prompt": "a"}\n{"prompt": "', b"a", mebibytes=2500), "limit of 64 MiB"),
    "a line of CSV": (gzipped("a.csv.gz", b"prompt\na\n", b"a", mebibytes=2500), "limit of 64 MiB"),
    "a cell of CSV": (gzipped("a.csv.gz", b'prompt\n"', b"a" * 63 + b"\n", mebibytes=2500), "field limit"),
    "an item": (gzipped("a.json.gz", b'[{"prompt": "', b"a", mebibytes=2500), "over 64 MiB"),
    "an object": (gzipped("a.json.gz", b'{\n"rows": [\n', b'{"prompt": "a"},\n', mebibytes=2500), "over 256 MiB"),
    "a document": (large_document, "larger than 64 MiB"),
    "a workbook": (large_workbook, "over 1 GiB"),
}


@pytest.mark.parametrize("name", slow_after(6, CASES))  # The cases after the first six are marked as slow.
def test_input_past_a_limit_is_refused_within_2_gb(tmp_path, name):
    write, message = CASES[name]
    command = [*COMMAND, "check", "--manifest", *write(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_memory)
    assert done.returncode in (2, 3), done  # 2 means that the file was refused, and 3 that a row has an error.
    assert message in done.stdout + done.stderr, done


ALLOWED_SCHEMAS = {
    "the longest chain": reference_chain(499),
    "the longest chain through objects": reference_chain(499, within_an_object),
    "many short chains": {
        "properties": {f"p{index}": {"$ref": f"#/$defs/d{index}"} for index in range(600)},
        "$defs": {f"d{index}": {"type": "null"} for index in range(600)},
    },
    "a large bound": {"type": "integer", "maximum": 2**63 - 1},
}


@pytest.mark.parametrize("name", ALLOWED_SCHEMAS)
def test_a_schema_within_the_limits_compiles(tmp_path, name):
    manifest = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "json_schema": ALLOWED_SCHEMAS[name]}])
    (request,) = requests_of(manifest)
    assert request.query.prompt == "a"


def test_large_and_small_metadata_merge_with_a_questions_fields_alike(tmp_path):
    # A record's metadata is its extra fields. Above 1,000 bytes, all the record's requests share a single copy of it.
    questions = ["a", {"question": "b", "note": [1.5], "more": "é"}, {"question": "c", "choices": {"A": "x", "B": "y"}}]
    records = []
    for size in (1, 999):
        records.append({"id": size, "document": "d", "note": 1, "text": "é" * size, "questions": questions})
    requests = requests_of(write_jsonl(tmp_path / "a.jsonl", records))
    small = [request.metadata for request in requests[:3]]
    large = [request.metadata for request in requests[3:]]
    assert [metadata.replace("é" * 999, "é") for metadata in large] == small
    assert json.loads(small[1])["note"] == [1.5]


@pytest.mark.slow
def test_large_metadata_is_not_held_in_memory_once_per_question(quick_job):
    # A copy of the 450 kB note for each of the 2,000 questions would take 900 MB, which is twice the limit below.
    questions = [{"question": "a", "gold": number} for number in range(2000)]
    quick_job.write([{"id": 1, "document": "d", "note": "x" * 450_000, "questions": questions}])
    parquet = quick_job.manifest.with_suffix(".parquet")
    commands = [
        quick_job.arguments(),
        ["export", "--wide", "--to", parquet, "--output", quick_job.output],
        ["evaluate", "--output", quick_job.output],
    ]
    for arguments in commands:
        assert run_batchrun(*arguments, command=STAND_IN)["peak_bytes"] < 450e6


def test_a_far_cell_is_found_wherever_the_sheet_is_cut_into_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("batchrun.manifests.formats.workbook._CHUNK_BYTES", 3)
    (path,) = far_cell(tmp_path)
    with zipfile.ZipFile(path) as book:
        assert _extent_of(book, "xl/worksheets/sheet1.xml") == (1_000_000, 16_384)
