"""Tests that the input table's columns survive an export to every format, when read back by other libraries.

These are called the user's "own" columns, and a "wide" export repeats them beside the answers. A job's input table is
its "manifest". A "next pass" is a second job that takes the first job's wide export as its manifest.
"""

import csv
import datetime
import decimal
import io
import json
import random
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from openpyxl.utils.escape import unescape

from batchrun.core.errors import Refusal
from batchrun.io import xlsx
from batchrun.io.export import WRITERS, write_for_next_pass
from batchrun.io.tables import in_batches
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import ParseOptions
from batchrun.manifests.table import OwnColumns
from tests.support.command import run_command, write_jsonl
from tests.support.manifests import read

CASES = Path(__file__).parents[1] / "fixtures" / "field-cases"
# A spreadsheet would take these for formulas, so a CSV export puts an apostrophe before them.
FORMULAS = ["=1+1", "@ann hi", "+44 20 79", "- fast", "-1-2", " =A1", "\tx", "\uff1d1", "'=1", "''-5"]
# These get no apostrophe, although many look like formulas or are easy to corrupt in other ways.
HARMLESS = ["-1.5e-05", "-.5", "-5%", "-1,234.50", "+3", "-", "007", "7", "  indented", "after ", "'tis", "n/a", "null"]
HARMLESS += ['say "hi", go', "a\r\nb\rc\n", "a, b;\tc", "é日本😀", "<r>&</r>", "_x0041_", "bell\a", "#N/A", "C:\\new"]
TEXTS = FORMULAS + HARMLESS
# Each list holds the values from which one column of JSON Lines is drawn.
VALUE_POOLS = [
    TEXTS,
    [1, 2.5, 3.0, 0.1 + 0.2, -1.5e-05],
    [7, "7", "n/a", "=1", True],
    [-4, 2**53 + 1],
    [2**63 + 1, 0.5, 10**30],
    [True, False],
    [{"a": 1}, {"b": [1, 2.5]}, {}, {"a": None}],
    [{"a": 1, "b": "x"}, {"a": 2, "b": None}],
    [[], [1, 2], [None]],
    [[1, 2.5], ["x", 1], [{"a": 1}, {"b": 2}]],
]
SEEDS = range(12)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Read three rows at a time, so that a column's type changes between batches as it may in a large file."""
    monkeypatch.setattr("batchrun.manifests.table._ROWS_AT_ONCE", 3)


def manifest_of(*paths):
    return Manifest(paths, ParseOptions(any_columns=True), lambda warning: None)


def exported(writer, *paths):
    """Export the tables at `paths` with two dummy answer columns appended, and return the result as an in-memory file.

    `writer` is the name of a format, or a function like those in WRITERS.
    """
    own_columns = OwnColumns(manifest_of(*paths))
    answer_fields = [pa.field("q_label", pa.string()), pa.field("q_confidence", pa.float64())]
    schema = pa.schema([*own_columns.schema, *answer_fields], own_columns.schema.metadata)

    def with_answers(table):
        labels = ["yes"] * len(table)
        confidences = [0.5] * len(table)
        return pa.table([*table.columns, labels, confidences], schema)

    write = WRITERS[writer] if isinstance(writer, str) else writer
    file = io.BytesIO()
    batches = in_batches(own_columns.tables(), 5)
    write(map(with_answers, batches), schema, file)
    file.seek(0)
    return file


def without_answers(rows):
    """Return the rows without the columns of the question `q`."""
    own_rows = []
    for row in rows:
        own_rows.append({name: value for name, value in row.items() if not name.startswith("q_")})
    return own_rows


def rows_of_csv(file):
    return without_answers(csv.DictReader(io.TextIOWrapper(file, "utf-8-sig", newline="")))


def rows_of_jsonl(file):
    return without_answers(map(json.loads, file))


def rows_of_parquet(file):
    table = pyarrow.parquet.read_table(file)
    json_columns = [field.name for field in table.schema if field.type == pa.json_()]
    rows = without_answers(table.to_pylist())
    for row in rows:
        for name in json_columns:
            if row[name]:
                row[name] = json.loads(row[name])
    return rows


def rows_of_xlsx(file):
    sheet = openpyxl.load_workbook(file).active
    assert {cell.data_type for row in sheet for cell in row} <= {"s", "n"}  # Only strings and numbers, no formulas.
    names, *rows = [unescaped(values) for values in sheet.values]
    return without_answers(dict(zip(names, row, strict=True)) for row in rows)


def unescaped(values):
    """Decode the escapes with which a workbook stores special characters, such as _x0007_."""
    return [unescape(value) if isinstance(value, str) else value for value in values]


def records_of(path):
    return [record for *_, record in manifest_of(path).records()]


def read_back(file, path):
    """Save the file at `path`, and return its records as batchrun reads them from a manifest."""
    path.write_bytes(file.getvalue())
    return without_answers(records_of(path))


def as_csv_cell(value):
    """Return the text that a CSV export should have for a value."""
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"))
    if value in FORMULAS or value == "=1":  # "=1" is the one other formula in VALUE_POOLS.
        return f"'{value}"
    return "" if value is None else str(value)


def as_xlsx_cell(value):
    """Return the cell that a workbook should have for a value. Excel keeps 15 digits, so longer integers are text."""
    has_too_many_digits = type(value) is int and value >= 10**15
    if isinstance(value, list | dict) or has_too_many_digits:
        return as_csv_cell(value)
    if type(value) is bool:
        return str(value).upper()
    return value


def with_cells_as(convert, rows):
    converted_rows = []
    for row in rows:
        converted_rows.append({name: convert(value) for name, value in row.items()})
    return converted_rows


@pytest.mark.parametrize("seed", SEEDS)
def test_cells_of_csv_survive(tmp_path, seed):
    rng = random.Random(seed)
    original = []
    for number in range(20):
        cells = {name: rng.choice([*TEXTS, None]) for name in "abc"}
        original.append({"n": str(number)} | cells)
    path = tmp_path / "t.csv"
    with path.open("w", newline="") as file:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(file, list(original[0]), delimiter=rng.choice(",;\t"), quoting=quoting)
        writer.writeheader()
        writer.writerows(original)

    assert rows_of_csv(exported("csv", path)) == with_cells_as(as_csv_cell, original)
    assert rows_of_jsonl(exported("jsonl", path)) == original
    assert rows_of_parquet(exported("parquet", path)) == original
    assert rows_of_xlsx(exported("xlsx", path)) == original

    first_pass = records_of(path)
    for writer in ("csv", "parquet", "xlsx", write_for_next_pass):
        copy = tmp_path / ("copy.csv" if writer == "csv" else "copy")
        assert read_back(exported(writer, path), copy) == first_pass
        assert rows_of_jsonl(exported("jsonl", copy)) == original


@pytest.mark.parametrize("seed", SEEDS)
def test_values_of_json_lines_survive(tmp_path, seed):
    rng = random.Random(seed)
    original = [{"n": number} for number in range(12)]
    for name, pool in zip("abcdefghij", VALUE_POOLS, strict=True):
        candidates = [*pool, None]
        num_values = rng.randint(1, min(len(candidates), 6))
        values = rng.sample(candidates, num_values)
        for row in rng.sample(original, rng.choice([8, 12])):
            row[name] = rng.choice(values)
    path = write_jsonl(tmp_path / "t.jsonl", original)
    # Tabular formats have a null where a JSON record lacks a key.
    empty_row = dict.fromkeys("nabcdefghij")
    filled = [empty_row | row for row in original]

    def as_json(rows):
        """Serialise the rows for a strict comparison, because Python's == treats 1, 1.0 and True as equal."""
        return json.dumps(rows, sort_keys=True)

    assert as_json(rows_of_jsonl(exported("jsonl", path))) == as_json(original)
    assert rows_of_csv(exported("csv", path)) == with_cells_as(as_csv_cell, filled)
    assert rows_of_parquet(exported("parquet", path)) == filled
    assert rows_of_xlsx(exported("xlsx", path)) == with_cells_as(as_xlsx_cell, filled)
    next_pass = read_back(exported(write_for_next_pass, path), tmp_path / "next")
    assert as_json(next_pass) == as_json(filled)
    assert as_json(rows_of_jsonl(exported("jsonl", tmp_path / "next"))) == as_json(original)


def frame_with_types():
    columns = {
        "size": pd.Categorical(["s", "l", None, "s"] * 3, ["s", "m", "l"], ordered=True),
        "count": pd.array([2**53 + 1, None, 3, 4] * 3, "Int64"),
        "when": pd.date_range("2024-03-01", periods=12, tz="Europe/Dublin", unit="ns"),
        "price": [decimal.Decimal("-1.50")] * 12,
        "blob": [b"\xff"] * 12,
    }
    return pd.DataFrame(columns, pd.Index([f"r{number}" for number in range(12)], name="key"))


@pytest.mark.parametrize("shape", ["named index", "range index", "numbered columns"])
def test_a_frame_from_pandas_keeps_its_types(tmp_path, shape):
    frame = frame_with_types()
    if shape == "range index":
        frame.index = pd.RangeIndex(5, 17)
    if shape == "numbered columns":
        frame.columns = range(5)
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=4)
    for writer, read_frame in (("parquet", pd.read_parquet), ("arrow", pd.read_feather)):
        own_columns = read_frame(exported(writer, tmp_path / "t.parquet")).iloc[:, :5]
        pd.testing.assert_frame_equal(own_columns, frame.rename(columns=str), check_freq=False)

    first_row = rows_of_xlsx(exported("xlsx", tmp_path / "t.parquet"))[0]
    size, count, _, price, blob, *_ = first_row.values()
    assert size == "s"
    assert count == str(2**53 + 1)
    assert price == -1.5
    assert blob == "/w=="  # In Base64.


def test_typed_files_with_other_columns_and_categories_keep_their_types(tmp_path):
    day = datetime.date(2024, 2, 1)
    pd.DataFrame({"kind": pd.Categorical(["a"] * 5), "day": day}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"kind": pd.Categorical(["c", "b"])}).to_parquet(tmp_path / "b.parquet")
    table = pa.ipc.open_file(exported("arrow", tmp_path / "a.parquet", tmp_path / "b.parquet")).read_all()
    assert pa.types.is_dictionary(table["kind"].type)
    assert table["kind"].to_pylist() == list("aaaaacb")
    assert table["day"].to_pylist() == [day] * 5 + [None] * 2


def test_a_workbooks_numbers_stay_numbers_and_its_text_stays_text(tmp_path):
    original = [{"code": "007", "amount": 0.25, "mixed": 7}, {"code": "8", "amount": 3, "mixed": " n/a"}]
    book = openpyxl.Workbook()
    book.active.append(list(original[0]))
    for row in original:
        book.active.append(list(row.values()))
    path = tmp_path / "t.xlsx"
    book.save(path)
    assert rows_of_xlsx(exported("xlsx", path)) == original
    assert rows_of_jsonl(exported("jsonl", path)) == original
    assert [row["mixed"] for row in rows_of_parquet(exported("parquet", path))] == ["7", " n/a"]
    second_pass = read_back(exported(write_for_next_pass, path), tmp_path / "next")
    assert second_pass == records_of(path)


def test_ragged_and_padded_rows_keep_their_cells(tmp_path):
    (tmp_path / "t.csv").write_text('id,text\n1,a, b,c\n2\n3, "d, e"\n')
    assert [list(row.values()) for row in rows_of_jsonl(exported("jsonl", tmp_path / "t.csv"))] == [
        ["1", "a", " b", "c"],
        ["2", None, None, None],
        ["3", "d, e", None, None],
    ]


@pytest.mark.parametrize(
    ("names", "rows", "message"),
    [
        # Excel counts UTF-16 code units, so each emoji is two characters.
        (["a"], [["x"], ["😀" * 16_384]], "row 2 has 32,768 characters in the column 'a'"),
        (["a"], [[1]] * 3, "more than the 2 rows"),
        (["a"] * 16_385, [], "16,385 columns"),
    ],
)
def test_what_a_sheet_cannot_hold_is_refused(monkeypatch, names, rows, message):
    monkeypatch.setattr(xlsx, "MAX_ROWS", 3)  # The header takes one of these rows.
    with pytest.raises(Refusal, match=f"{message}.*export to CSV"):
        xlsx.write_workbook(names, rows, io.BytesIO())


def test_an_export_read_as_a_manifest_gives_the_original_ids_and_prompts(quick_job, tmp_path):
    quick_job.manifest = Path(shutil.copy(CASES / "round-trip.csv", tmp_path))
    task = CASES / "round-trip.yaml"
    quick_job.run("--task", task, "--output", quick_job.output)

    def ids_and_queries(path):
        requests, _ = read(path, task=task)
        return [(request.id, request.query) for request in requests]

    for name in ("wide.csv", "wide.xlsx"):
        run_command("export", "--output", quick_job.output, "--wide", "--to", tmp_path / name)
        assert ids_and_queries(tmp_path / name) == ids_and_queries(quick_job.manifest)
    with (tmp_path / "wide.csv").open("rb") as file:
        assert rows_of_csv(file)[0] == {
            "id": "'-Xk3a",
            "text": "'@airline my bag is lost again",
            "phone": "'+44 20 7946 0000",
            "delta": "-12.50",
        }


def test_the_space_after_each_delimiter_of_a_padded_file_is_dropped(tmp_path):
    (tmp_path / "t.csv").write_text("id, text\n1, a\n")
    assert rows_of_jsonl(exported("jsonl", tmp_path / "t.csv")) == [{"id": "1", "text": "a"}]


def save_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(list(row))
    book.save(path)
    return path


def test_errors_and_uncalculated_formulas_of_a_workbook_are_not_lost(tmp_path):
    original = {"prompt": "a", "looked_up": "#N/A", "double": "=A2*2"}
    path = save_workbook(tmp_path / "t.xlsx", [original.keys(), original.values()])
    assert rows_of_xlsx(exported("xlsx", path)) == [original]
    requests, _ = read(path)
    assert requests[0].metadata == "{}"  # The export keeps both cells, but a request treats them as empty.


def test_an_uncalculated_formula_in_a_column_that_the_job_reads_is_refused(tmp_path):
    path = save_workbook(tmp_path / "t.xlsx", [["prompt", "looked_up", "double"], ["a", "#N/A", "=A2*2"], ["=C2"]])
    with pytest.raises(Refusal, match=r"row 3, column 'prompt' has a formula with no stored result \(=C2\)"):
        read(path)


def test_the_columns_by_which_a_table_is_partitioned_come_back(tmp_path):
    frame = pd.DataFrame({"text": ["a", "b"], "place": ["x/y z", "é"], "year": pd.array([2024, 2025], "Int64")})
    folder = tmp_path / "run=1"  # The top folder's name looks like a partition too, but must not become a column.
    frame.to_parquet(folder, partition_cols=["year", "place"])
    expected = frame.astype(str).to_dict("records")
    assert records_of(folder) == expected
    assert without_answers(pd.read_parquet(exported("parquet", folder)).to_dict("records")) == expected


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_the_index_of_a_table_in_one_json_object_comes_back(tmp_path, orient):
    pd.DataFrame({"prompt": ["a", "b"]}, [7, 3]).to_json(tmp_path / "t.json", orient=orient)
    requests, _ = read(tmp_path / "t.json")
    assert [str(json.loads(request.metadata)["index"]) for request in requests] == ["7", "3"]
