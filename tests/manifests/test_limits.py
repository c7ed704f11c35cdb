"""Input past each limit in the manual's table is refused, by a process that may take 2 GB."""

import gzip
import json
import resource
import subprocess
import zipfile

import openpyxl
import pytest

from benchmarks.measure import run_batchrun
from tests.support.cases import quick
from tests.support.command import COMMAND, STAND_IN, write_jsonl
from tests.support.manifests import requests_of

MIB = 1 << 20


def chain(count, through=lambda reference: reference):
    links = {f"d{at}": through({"$ref": f"#/$defs/d{at + 1}"}) for at in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "boolean"}}}


def within_an_object(reference):
    return {"type": "object", "properties": {"enum": reference}, "required": ["enum"]}


def record(**fields):
    return lambda folder: [write_jsonl(folder / "a.jsonl", [{"id": 0, "prompt": "a"}, {"id": 1} | fields])]


def packed(name, start, repeated, megabytes):
    def write(folder):
        block = gzip.compress(repeated * (MIB // len(repeated)))
        (folder / name).write_bytes(gzip.compress(start) + block * megabytes)
        return [folder / name]

    return write


def large_document(folder):
    with (folder / "a.txt").open("wb") as file:
        file.truncate(5000 * MIB)
    return record(document_path="a.txt", question="a")(folder)


def far_cell(folder):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"], book.active["XFD1000000"] = "prompt", "a", "x"
    book.save(folder / "a.xlsx")
    return [folder / "a.xlsx"]


def large_workbook(folder):
    with (
        zipfile.ZipFile(folder / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        book.open("xl/sharedStrings.xml", "w") as file,
    ):
        file.writelines([b" " * MIB] * 1025)
    return [folder / "a.xlsx"]


def aliases(folder):
    levels = "".join(f"  l{at + 1}: &l{at + 1} [{', '.join([f'*l{at}'] * 9)}]\n" for at in range(12))
    (folder / "task.yaml").write_text(f"question: a\nchat_template_kwargs:\n  l0: &l0 [a]\n{levels}")
    return [*record()(folder), "--task", folder / "task.yaml"]


CASES = {
    "references": (record(prompt="a", json_schema=chain(3000)), "limit of 500"),
    "references in objects": (record(prompt="a", json_schema=chain(3000, within_an_object)), "limit of 500"),
    "a far cell": (far_cell, "limit of 50,000,000 cells"),
    "aliases": (aliases, "limit of 1,000,000 values"),
    "questions": (record(document="a", questions=["a"] * 100_001), "limit of 100,000"),
    "a rounded number": (record(prompt="a", json_schema={"enum": [1234567890123456789]}), "would be rounded"),
    "options": (record(question="a", choices=["a"] * 10_001, scoring="text"), "at most 10000"),
    "letters": (record(question="a", choices=["a"] * 27), "at most 26"),
    "criteria": (
        record(
            primitive="choice",
            state="a",
            instructions="a",
            criteria=[{"id": str(x), "description": "a"} for x in range(17)],
        ),
        "16",
    ),
    "samples": (record(prompt="a", n=1025), "1 to 1024"),
    "log-probabilities": (record(prompt="a", logprobs=21), "0 to 20"),
    "a regex": (record(prompt="a", regex="(" * 5000 + "a" + ")" * 5000), "cannot be enforced"),
    "nesting": (packed("a.jsonl.gz", b'{"prompt": "a"}\n{"a": ', b"[", 1), "limit of 100 levels"),
    "a line": (packed("a.jsonl.gz", b'{"prompt": "a"}\n{"prompt": "', b"a", 2500), "limit of 64 MiB"),
    "a line of CSV": (packed("a.csv.gz", b"prompt\na\n", b"a", 2500), "limit of 64 MiB"),
    "a cell of CSV": (packed("a.csv.gz", b'prompt\n"', b"a" * 63 + b"\n", 2500), "field limit"),
    "an item": (packed("a.json.gz", b'[{"prompt": "', b"a", 2500), "over 64 MiB"),
    "an object": (packed("a.json.gz", b'{\n"rows": [\n', b'{"prompt": "a"},\n', 2500), "over 256 MiB"),
    "a document": (large_document, "larger than 64 MiB"),
    "a workbook": (large_workbook, "over 1 GiB"),
}


@pytest.mark.parametrize("name", quick(6, CASES))
def test_input_past_a_limit_is_refused_within_2_gb(tmp_path, name):
    write, said = CASES[name]
    done = subprocess.run(
        [*COMMAND, "check", "--manifest", *write(tmp_path)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2),
    )
    assert done.returncode in (2, 3) and said in done.stdout + done.stderr, done


def test_the_longest_chain_that_is_allowed_compiles_and_many_short_ones_are_no_chain(tmp_path):
    many = {"properties": {f"p{x}": {"$ref": f"#/$defs/d{x}"} for x in range(600)}}
    many["$defs"] = {f"d{x}": {"type": "null"} for x in range(600)}
    schemas = [chain(499), chain(499, within_an_object), many, {"type": "integer", "maximum": 2**63 - 1}]
    manifest = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "json_schema": each} for each in schemas])
    assert [each.query.prompt for each in requests_of(manifest)] == ["a"] * 4


def test_large_metadata_is_what_small_metadata_would_be(tmp_path):
    questions = ["a", {"question": "b", "note": [1.5], "more": "é"}, {"question": "c", "choices": {"A": "x", "B": "y"}}]
    records = [
        {"id": size, "document": "d", "note": 1, "text": "é" * size, "questions": questions} for size in (1, 999)
    ]
    found = [each.metadata for each in requests_of(write_jsonl(tmp_path / "a.jsonl", records))]
    assert [each.replace("é" * 999, "é") for each in found[3:]] == found[:3] and json.loads(found[1])["note"] == [1.5]


@pytest.mark.slow
def test_memory_does_not_follow_metadata_times_questions(quick_job):
    questions = [{"question": "a", "gold": at} for at in range(2000)]
    quick_job.write([{"id": 1, "document": "d", "note": "x" * 450_000, "questions": questions}])
    for command in ([], ["export", "--wide", "--to", quick_job.manifest.with_suffix(".parquet")], ["evaluate"]):
        arguments = [*command, "--output", quick_job.output] if command else quick_job.arguments()
        assert run_batchrun(*arguments, command=STAND_IN)["peak_bytes"] < 450e6
