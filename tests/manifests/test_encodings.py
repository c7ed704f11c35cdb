"""Tests text encodings, compression, folders and PDFs as inputs.

An encoding must never be guessed, and no file in a folder or page of a PDF may be skipped unless the user asks for it.
"""

import bz2
import gzip
import io
import json
import lzma
import shutil
import zipfile
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pypdfium2
import pytest

from batchrun.core.errors import Refusal
from batchrun.jobs.job import Job
from batchrun.manifests.formats import open_reader
from tests.manifests.samples import gold_file_hints, save_pdf
from tests.support.command import run_command
from tests.support.manifests import read, requests_of

STORED = Path(__file__).parents[1] / "stored"  # This holds outputs that were written by earlier releases.
POLISH = "id,prompt\n1,Plain\n2,Zażółć gęślą jaźń\n"
POLISH_PROMPTS = ["Plain", "Zażółć gęślą jaźń"]


def zipped(*contents):
    """Return a zip archive with one file for each argument, plus the hidden metadata file that macOS adds."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._table.csv", "hidden")
        for number, content in enumerate(contents):
            archive.writestr(f"table{number}.csv", content)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zip": zipped,
}


def prompts_of(path, **flags):
    requests, _ = read(path, **flags)
    return [request.query.prompt for request in requests]


@pytest.mark.parametrize(("encoding", "line"), [("cp1250", 3), ("utf-16-le", 1), ("utf-16-be", 1)])
def test_text_that_is_not_utf8_is_refused_until_its_encoding_is_named(tmp_path, encoding, line):
    path = tmp_path / "t.csv"
    path.write_bytes(POLISH.encode(encoding))
    # The message quotes the bad line. In cp1250 that is "2,Za...". In UTF-16 it is the header, "id" with zero bytes.
    quoted_start = "(2,Za|.*i)"
    with pytest.raises(Refusal, match=rf"line {line} is not UTF-8 \('{quoted_start}.*--encoding"):
        read(path)
    assert prompts_of(path, encoding=encoding) == POLISH_PROMPTS


def test_the_error_for_a_non_utf8_json_line_suggests_the_encoding_flag(tmp_path):
    path = tmp_path / "t.json"
    path.write_bytes('{"prompt": "a"}\n{"prompt": "é"}\n'.encode("cp1252"))
    (_, bad), _ = read(path)
    assert "--encoding" in bad.query.problem


def test_the_error_for_a_non_utf8_json_object_suggests_the_encoding_flag(tmp_path):
    path = tmp_path / "t.json"
    path.write_bytes('{"rows": [{"prompt": "a"},\n{"prompt": "é"}]}'.encode("cp1252"))
    with pytest.raises(Refusal, match=r"line 2 is not UTF-8.*--encoding"):
        read(path)


def test_with_an_explicit_encoding_an_invalid_byte_fails_only_its_row(tmp_path):
    (tmp_path / "t.csv").write_bytes(POLISH.encode() + b"3,\xe9\n")
    requests, _ = read(tmp_path / "t.csv", encoding="utf-8")
    assert [getattr(request.query, "code", None) for request in requests] == [None, None, "unreadable_line"]


def test_the_error_for_a_gold_file_suggests_resaving_since_the_flag_does_not_apply(tmp_path):
    (tmp_path / "review.csv").write_bytes("id,label\n1,café\n".encode("cp1252"))
    with pytest.raises(Refusal, match=r"line 2 .*; save it as CSV UTF-8, or as xlsx$"):
        open_reader(tmp_path / "review.csv", gold_file_hints())


def test_an_output_that_was_begun_with_a_guessed_encoding_still_exports_and_resumes(tmp_path):
    shutil.copytree(STORED / "windows-1252", tmp_path, dirs_exist_ok=True)
    flags = ["--manifest", "jobs.csv", "--output", "output"]

    def prompts_and_whether_answered():
        lines = run_command("export", "--wide", *flags, cwd=tmp_path).stdout.splitlines()
        rows = [json.loads(line) for line in lines]
        return [(row["prompt"], row["predicted_text"] is not None) for row in rows]

    assert prompts_and_whether_answered() == [("Café €5", True), ("naïve", True), ("Grüße", False)]
    printed = run_command(*flags, "--model", STORED / "format-3" / "model", "--json", cwd=tmp_path).stdout
    assert json.loads(printed)["computed"] == 1
    assert prompts_and_whether_answered() == [("Café €5", True), ("naïve", True), ("Grüße", True)]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_table_is_read_by_itself_or_through_its_folder(tmp_path, suffix):
    path = tmp_path / f"table.csv.{suffix}"
    path.write_bytes(COMPRESSORS[suffix](POLISH.encode()))
    assert prompts_of(path) == POLISH_PROMPTS
    assert prompts_of(tmp_path) == POLISH_PROMPTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_the_outputs_name_leaves_out_the_compression(tmp_path, suffix):
    path = tmp_path / f"table.csv.{suffix}"
    path.write_bytes(COMPRESSORS[suffix](POLISH.encode()))
    assert Job((path,)).output_path == tmp_path / "table.results"


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_table_that_is_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"table.csv.{suffix}"
    content = COMPRESSORS[suffix](POLISH.encode())
    path.write_bytes(content[:-6])
    with pytest.raises(Refusal, match="damaged or cut short"):
        read(path)


@pytest.mark.parametrize("content", [zipped(POLISH, POLISH), zipped(b"PAR1")])  # "PAR1" starts a Parquet file.
def test_an_archive_of_anything_but_one_text_file_is_refused(tmp_path, content):
    (tmp_path / "t.zip").write_bytes(content)
    with pytest.raises(Refusal, match="unpack it"):
        read(tmp_path / "t.zip")


@pytest.mark.parametrize(
    "names", ["a.csv b.jsonl", "a.txt b.txt c.csv", "a.txt b.docx", "a.txt b.log", "a.csv b.csv part-0"]
)
def test_a_folder_with_two_kinds_of_data_file_is_refused(tmp_path, names):
    *usual_names, odd_name = names.split()
    for name in (*usual_names, "task.yaml", "Thumbs.db", "README.md"):
        (tmp_path / name).write_text("prompt\nHi\n")
    _, warnings = read(tmp_path)
    assert not any("left out" in warning for warning in warnings)

    (tmp_path / odd_name).write_text("x")
    with pytest.raises(Refusal, match=f"cannot be read with them, like {odd_name}; move those out"):
        read(tmp_path)
    assert requests_of(tmp_path, earlier_rules=True)  # The laxer rules of release 0.3 still accept the folder.


def cover_second_page_with_a_picture(source, target):
    with pypdfium2.PdfDocument(source) as pdf:
        page = pdf[1]
        image = pypdfium2.PdfImage.new(pdf)
        image.set_bitmap(pypdfium2.PdfBitmap.from_pil(PIL.Image.new("RGB", (8, 8))))
        image.set_matrix(pypdfium2.PdfMatrix().scale(*page.get_size()))
        page.insert_obj(image)
        page.gen_content()
        pdf.save(target)


@pytest.mark.parametrize("text_on_scanned_page", ["", "Page 2"])
def test_a_pdf_with_a_scanned_page_is_an_error_row_unless_scans_are_skipped(tmp_path, text_on_scanned_page):
    save_pdf(tmp_path / "text.pdf", "words", text_on_scanned_page)
    cover_second_page_with_a_picture(tmp_path / "text.pdf", tmp_path / "mixed.pdf")
    manifest = tmp_path / "m.jsonl"
    manifest.write_text('{"id": 1, "document_path": "mixed.pdf", "question": "Why?"}')

    (failed,) = requests_of(manifest)
    assert "like page 2; use --pdf images" in failed.query.problem
    (request,) = requests_of(manifest, pdf="skip-scans")
    assert request.query.document.split() == ["words", *text_on_scanned_page.split()]


def test_a_documents_byte_order_mark_names_its_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("Zażółć".encode("utf-16"))
    (tmp_path / "m.jsonl").write_text('{"id": 1, "document_path": "a.txt", "question": "Why?"}')
    (request,) = requests_of(tmp_path / "m.jsonl")
    assert request.query.document == "Zażółć"
