"""Tests how an export treats its target file: what it may overwrite, the file's permissions, and write errors.

An export may overwrite only an earlier export that nobody has edited. batchrun recognises one by the digest that it
recorded, or by inspecting the content if there is no digest.

A "wide" export is the input table with answer columns appended. A "review" has only its least confident rows, with
empty columns for a person's labels. The "manifest" is the job's input.
"""

import csv
import errno
import json
import os
import resource
import shutil
import stat
import subprocess
from pathlib import Path

import openpyxl
import pandas
import pyarrow as pa
import pytest

from batchrun.core.errors import JobError, Refusal
from batchrun.io.folder import OutputFolder
from batchrun.io.permissions import Readers
from batchrun.jobs import records
from batchrun.jobs.command_line import job_from
from batchrun.jobs.targets import check_target, writing
from batchrun.results.export import Shape, export_results
from batchrun.results.untouched import sign_of_editing
from benchmarks.stand_in import save_empty_model
from tests.support.command import COMMAND, STAND_IN, run_command
from tests.support.stores import stores

TASK = """document: "{{ text }}"
questions:
  topic: {question: About what, choices: [food, cars]}
  gist: Say it briefly
"""
TABLE = 'id,text,remark\n1,"an apple,\nor ""two""",\n2, a wheel,-5%\n3,=soup,\n'


def run(folder, *flags):
    return run_command(*flags, "--model", folder / "model", command=STAND_IN, cwd=folder)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Run a job, and return its folder, which holds rows.csv, task.yaml, the model and the output rows.results."""
    folder = tmp_path_factory.mktemp("finished")
    save_empty_model(folder / "model")
    (folder / "rows.csv").write_text(TABLE)
    (folder / "task.yaml").write_text(TASK)
    run(folder, "--manifest", "rows.csv", "--task", "task.yaml")
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Give each test a cache folder of its own, and the usual umask."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def export(folder, target, file_format=None, **shape):
    """Export the folder's rows.results. The keywords are fields of `Shape`."""
    output = OutputFolder(folder / "rows.results")
    # A wide export needs the job that was run, to find its input table.
    job = records.last_job(output, given={}) if shape.get("wide") else None
    export_results(output, target, file_format, job, Shape(**shape))


def delete_digests(folder):
    """Delete the recorded digests, so that every export looks as if an earlier release had written it."""
    shutil.rmtree(folder / "rows.results/_batchrun/exports", ignore_errors=True)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)


def replace_once(path, old, new):
    content = path.read_bytes()
    assert old.encode() in content
    path.write_bytes(content.replace(old.encode(), new.encode(), 1))


def assert_is_kept(folder, target, reason="", **shape):
    """Check that an export is refused, and leaves the target as it was and no temporary file."""
    before = target.read_bytes()
    with pytest.raises(Refusal, match=f"{reason}.*name another file, or delete this one"):
        export(folder, target, **shape)
    assert target.read_bytes() == before
    assert not list(target.parent.glob(".batchrun-*"))


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def review_command(folder, target):
    return ["export", "--output", folder / "rows.results", "--review", 2, "--to", target]


def fill_in_first_label(review):
    """Add one label to the review, keeping the encoding and quoting that batchrun writes."""
    with review.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    rows[0]["topic_reviewed"] = "cars"
    with review.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0], quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(rows)


def test_a_review_must_not_replace_its_own_gold_file(finished, tmp_path):
    review = tmp_path / "review.csv"
    export(finished, review, wide=True, review=2)
    refused = run_command(*review_command(finished, review), "--gold-file", review, status=2, command=STAND_IN)
    assert "--gold-file" in refused.stderr


def test_a_filled_in_review_survives_the_same_command(finished, tmp_path):
    review = tmp_path / "review.csv"
    command = review_command(finished, review)
    run_command(*command, command=STAND_IN)
    fill_in_first_label(review)
    filled_in = review.read_bytes()
    refused = run_command(*command, status=2, command=STAND_IN)
    assert "changed since batchrun wrote it" in refused.stderr
    assert review.read_bytes() == filled_in


def test_a_filled_in_review_is_kept_even_without_a_digest(finished, tmp_path):
    review = tmp_path / "review.csv"
    export(finished, review, wide=True, review=2)
    fill_in_first_label(review)
    delete_digests(finished)
    assert_is_kept(finished, review, "'topic_reviewed' has been filled in", wide=True, review=2)


@pytest.mark.parametrize("has_digest", [True, False])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "arrow"])
def test_untouched_exports_of_any_shape_replace_each_other(finished, tmp_path, suffix, has_digest):
    target = tmp_path / f"out.{suffix}"
    target.touch()
    wide = {"wide": True}
    review = {"wide": True, "review": 2}
    plain = {}
    openai = {"file_format": "openai"}
    for shape in (wide, review, wide, plain, wide, openai, plain):
        before = target.read_bytes()
        export(finished, target, **shape)
        assert target.read_bytes() != before
        if not has_digest:
            delete_digests(finished)


def type_over_label(path):
    label = pandas.read_csv(path)["topic_label"][0]
    other_label = "cars" if label == "food" else "food"
    replace_once(path, f'"{label}"', f'"{other_label}"')


def type_over_text(path):
    replace_once(path, pandas.read_csv(path)["gist_text"][1], "a wheel")


def fill_input_cell(path):
    """Fill in the first row's empty "remark", which is a column of the input table."""
    replace_once(path, '""two""",""', '""two""","check this"')


def add_column(path):
    table = pandas.read_csv(path, dtype=str, keep_default_na=False).assign(topic_notes="doubtful")
    table.to_csv(path, index=False, quoting=csv.QUOTE_ALL, encoding="utf-8-sig", lineterminator="\r\n")


def save_with_another_program(path):
    pandas.read_csv(path).round(2).assign(topic_label="cars").to_csv(path, index=False, encoding="utf-8-sig")


@pytest.mark.parametrize("has_digest", [True, False])
@pytest.mark.parametrize(
    "edit", [type_over_label, type_over_text, fill_input_cell, add_column, save_with_another_program]
)
def test_an_edited_table_is_kept(finished, tmp_path, edit, has_digest):
    target = tmp_path / "wide.csv"
    export(finished, target, wide=True)
    edit(target)
    if not has_digest:
        delete_digests(finished)
    assert_is_kept(finished, target, wide=True)


def test_a_file_that_was_never_an_export_is_kept(finished, tmp_path):
    (tmp_path / "notes.csv").write_text("Call Ann back\n")
    (tmp_path / "data.jsonl").write_text('{"id":1,"label":"food"}\n')
    pandas.DataFrame({"id": [1]}).to_parquet(tmp_path / "data.parquet", compression="zstd")
    openpyxl.Workbook().save(tmp_path / "book.xlsx")
    for name in ("notes.csv", "data.jsonl", "data.parquet", "book.xlsx"):
        assert_is_kept(finished, tmp_path / name, "not an export", file_format="csv")


@pytest.mark.slow
def test_an_export_of_older_answers_is_replaced_even_without_a_digest(tmp_path, finished):
    for name in ("rows.csv", "task.yaml"):
        shutil.copy(finished / name, tmp_path)
    shutil.copytree(finished / "model", tmp_path / "model")
    target = tmp_path / "wide.csv"
    export(finished, target, wide=True)
    delete_digests(finished)
    replace_once(tmp_path / "task.yaml", "gist: Say it briefly", "summary: Sum it up")
    (tmp_path / "rows.csv").write_text(TABLE.replace("soup", "stew") + "4,a van,\n")
    run(tmp_path, "--manifest", "rows.csv", "--task", "task.yaml")
    export(tmp_path, target, wide=True)
    assert len(pandas.read_csv(target)["summary_text"]) == 4


def test_a_confidence_that_is_the_same_by_chance_is_no_sign_of_editing(tmp_path):
    def table(name, *answers):
        lines = [f'{{"topic_label":"{label}","topic_confidence":{confidence}}}\n' for label, confidence in answers]
        (tmp_path / name).write_text("".join(lines))
        return tmp_path / name

    # A different label with the same confidence suggests an edit, but only if most rows have the same confidence.
    new = table("new", ("food", 0.5), ("food", 0.6), ("cars", 0.7))
    one_same_confidence = table("rerun", ("cars", 0.5), ("food", 0.8), ("cars", 0.9))
    two_same_confidences = table("edited", ("cars", 0.5), ("food", 0.6), ("cars", 0.9))
    assert sign_of_editing(one_same_confidence, new, is_up_to_date=False) is None
    assert "row 1" in sign_of_editing(two_same_confidences, new, is_up_to_date=False)


@pytest.mark.parametrize(
    ("manifest", "refused", "allowed"),
    [
        ("in/*.csv", ["in/new.csv", "link/new.csv"], ["in/new.jsonl", "in/deep/new.csv", "in/.new.csv", "new.csv"]),
        ("link/**/*.csv", ["in/new.csv", "in/deep/new.csv"], ["in/new.parquet"]),
        ("i*", ["in/deep/new.csv", "items.jsonl"], ["new.csv"]),
        ("in", ["in/new.csv", "link/deep/report.html"], ["in/task.yaml", "inner.csv"]),
        ("s3://bucket/in/*.csv", ["s3://bucket/in/b.csv"], ["s3://bucket/in/b.jsonl", "s3://bucket/b.csv", "in/b.csv"]),
        ("s3://bucket/in", ["s3://bucket/in/deep/b.csv"], ["s3://bucket/inner.csv", "gs://bucket/in/b.csv"]),
    ],
)
def test_a_target_must_not_match_the_manifests_folder_or_pattern(tmp_path, monkeypatch, manifest, refused, allowed):
    home = tmp_path / "run [1]"  # The brackets must not be taken for a glob pattern.
    (home / "in/deep").mkdir(parents=True)
    (home / "in/a.csv").write_text("id,prompt\n1,p\n")
    (home / "link").symlink_to("in")
    monkeypatch.chdir(home)
    job = job_from({"manifest": manifest, "output": "out"})
    for jobs in ([job], [job.with_absolute_paths()]):
        for target in refused:
            with pytest.raises(Refusal, match="a part of the manifest"):
                check_target(Path(target), jobs)
        for target in allowed:
            check_target(Path(target), jobs)


def test_a_target_must_not_be_read_by_the_job_or_by_its_first_pass(finished, tmp_path):
    # This job's manifest is the output of the `finished` job, which is therefore its "first pass".
    question = {"question": "Q", "choices": ["a", "b"], "examples": "gold.csv", "head": "head.safetensors"}
    questions = {"a": question, "b": {"question": "Q", "json_schema": "schema.json"}}
    (tmp_path / "second.json").write_text(json.dumps({"document": "{{ text }}", "questions": questions}))
    for name in ("gold.csv", "head.safetensors", "schema.json", "chat.jinja"):
        (tmp_path / name).write_text("{}")
    (tmp_path / "link.csv").symlink_to(finished / "rows.csv")
    flags = {"task": tmp_path / "second.json", "chat_template": tmp_path / "chat.jinja"}
    job = job_from({"manifest": finished / "rows.results"} | flags)
    refused = [path for path in tmp_path.iterdir() if path.is_file()]
    refused += [finished / "rows.csv", finished / "task.yaml", finished / "rows.results/new.arrow"]
    assert len(refused) == 9  # Six files are in tmp_path, and three belong to the first pass.
    for target in refused:
        with pytest.raises(Refusal, match="name another"):
            check_target(target, [job])
    check_target(finished / "new.csv", [job])


@pytest.mark.parametrize(("has_task", "document", "other"), [(True, "a.csv", "b.csv"), (False, "b.csv", "a.csv")])
def test_a_target_must_not_be_a_document_that_a_row_names(tmp_path, has_task, document, other):
    # The row's own document_path is b.csv. The task overrides it with a.csv, since `~` joins strings in Jinja.
    (tmp_path / "rows.csv").write_text("name,document_path,question\na,b.csv,Q\n")
    (tmp_path / "task.yaml").write_text("document_path: name ~ '.csv'\nquestion: Q\n")
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("text")
    task = tmp_path / "task.yaml" if has_task else None
    job = job_from({"manifest": tmp_path / "rows.csv", "task": task})
    with pytest.raises(Refusal, match="a document that a row"):
        check_target(tmp_path / document, [job])
    check_target(tmp_path / other, [job])


def test_a_new_target_is_public_if_its_sources_are(finished, tmp_path):
    export(finished, tmp_path / "public.csv")
    assert mode_of(tmp_path / "public.csv") == 0o644


@pytest.mark.parametrize(
    ("source", "source_mode", "target_mode"),
    [("rows.csv", 0o600, 0o600), ("rows.csv", 0o640, 0o640), ("rows.results", 0o700, 0o600)],
)
def test_a_new_target_is_as_private_as_its_sources(finished, tmp_path, source, source_mode, target_mode):
    target = tmp_path / "private.csv"
    mode_before = mode_of(finished / source)
    (finished / source).chmod(source_mode)
    try:
        export(finished, target)
    finally:
        (finished / source).chmod(mode_before)
    assert mode_of(target) == target_mode


def test_a_temporary_file_is_private_from_its_creation(tmp_path):
    with writing(tmp_path / "new.csv", Readers(is_public=False)) as file:
        assert mode_of(Path(file.name)) == 0o600
    with writing(tmp_path / "new.csv") as file:
        assert mode_of(Path(file.name)) == 0o600


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_old_target_keeps_its_mode_and_a_link_is_followed(finished, tmp_path, mode):
    (tmp_path / "elsewhere").mkdir()
    real = tmp_path / "elsewhere/real.csv"
    link = tmp_path / "link.csv"
    link.symlink_to("elsewhere/real.csv")
    export(finished, link)
    real.chmod(mode)
    os.utime(real, (0, 0))
    export(finished, link, wide=True)
    assert link.is_symlink()
    assert "topic_label" in real.read_text()
    assert mode_of(real) == mode
    assert real.stat().st_mtime > 0


def test_a_read_only_folder_is_refused(finished, tmp_path, monkeypatch):
    tmp_path.chmod(0o555)
    if os.geteuid() == 0:  # Root ignores file permissions, so simulate them.
        real_access = os.access

        def access(path, mode):
            return Path(path) != tmp_path and real_access(path, mode)

        monkeypatch.setattr(os, "access", access)
    with pytest.raises(Refusal, match="is read-only; name a file in another"):
        export(finished, tmp_path / "wide.csv", wide=True)


def test_a_disk_that_fills_while_rows_are_sorted_gives_a_message(finished, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pa.ipc, "new_file", fail)
    with pytest.raises(JobError, match=r"cannot write .*wide.csv: No space left"):
        export(finished, tmp_path / "wide.csv", wide=True)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--wide"], ["--manifest-order"], []])
@pytest.mark.parametrize("suffix", ["csv", "parquet", "arrow"])
class TestAFullDiskGivesAOneLineError:
    @pytest.fixture
    def command(self, finished, flags, suffix):
        return ["export", "--output", finished / "rows.results", *flags, "--format", suffix]

    def test_for_a_file(self, command, tmp_path):
        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        failed = run_command(*command, "--to", tmp_path / "out", status=1, preexec_fn=limit_file_size)
        assert failed.stderr.startswith("batchrun: error: cannot write")
        assert failed.stderr.count("\n") == 1
        assert not list(tmp_path.iterdir())

    def test_for_standard_output(self, command):
        with open("/dev/full", "wb") as full_device:
            failed = subprocess.run([*COMMAND, *command], stdout=full_device, stderr=subprocess.PIPE, text=True)
        assert failed.returncode == 1
        assert failed.stderr.count("\n") == 1
        assert "No space left" in failed.stderr


@pytest.mark.slow
def test_a_remote_file_that_was_edited_is_kept(finished):
    files = {}  # `stores` serves this dict as a fake S3 bucket.
    with stores(files) as env:
        command = ["export", "--output", finished / "rows.results", "--to", "s3://bucket/out.csv"]
        run_command(*command, env=env)
        run_command(*command, "--wide", env=env)
        files["out.csv"] = files["out.csv"].replace(b"-5%", b"checked")
        assert "changed since" in run_command(*command, "--wide", env=env, status=2).stderr
        assert b"checked" in files["out.csv"]


def test_a_column_that_the_first_row_lacks_is_no_sign_of_editing(tmp_path):
    answer = '"topic_label":"food","topic_confidence":0.5'
    old = tmp_path / "old.jsonl"
    old.write_text(f'{{"note":null,{answer}}}\n{{"note":"a",{answer}}}\n')
    new = tmp_path / "new.jsonl"
    new.write_text(f'{{{answer}}}\n{{"note":"a",{answer}}}\n')
    assert sign_of_editing(old, new, is_up_to_date=True) is None
