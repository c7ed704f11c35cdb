"""Tests reading tables with the quirks of survey tools, issue trackers, Spark and spreadsheets.

The quirks include extra header rows, merged cells, repeated column names and backslash escapes.
"""

import csv
import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest

from batchrun.core.errors import Refusal, RowError
from batchrun.manifests.formats import open_reader
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import ParseOptions
from batchrun.manifests.table import OwnColumns
from batchrun.tasks.compiled import FileTask
from batchrun.tasks.file import checked_task
from tests.manifests.samples import gold_file_hints
from tests.support.manifests import read

CASES = Path(__file__).parents[1] / "fixtures" / "field-cases"


def case_requests(name):
    """Return the requests for the table CASES/name, using the YAML task file that has the same stem."""
    table = CASES / name
    requests, _ = read(table, task=table.with_suffix(".yaml"))
    return requests


def manifest_of(path, **reading):
    """Open a table as a job's input, whatever its columns are. The keyword arguments are fields of `ParseOptions`."""
    return Manifest([path], ParseOptions(any_columns=True, **reading), lambda warning: None)


def records_of(path, content=None, **reading):
    """Return the file's rows before they are parsed into requests. If `content` is given, write it there first."""
    if content is not None:
        path.write_bytes(content.encode())
    return [record for *_, record in manifest_of(path, **reading).records()]


def test_the_extra_header_rows_of_qualtrics_are_skipped():
    # Below the column names, Qualtrics writes a row of question texts and a row of import ids.
    assert [request.id for request in case_requests("qualtrics.csv")] == ["R_a1", "R_b2", "R_c3"]


def test_two_qualtrics_files_can_be_joined(tmp_path):
    content = (CASES / "qualtrics.csv").read_text()
    assert len(records_of(tmp_path / "joined.csv", content + "\ufeff" + content)) == 6


def test_the_rules_of_earlier_releases_keep_the_extra_header_rows_as_records():
    # Releases up to 0.3 read the two extra header rows as data, in addition to the three respondents.
    assert len(records_of(CASES / "qualtrics.csv", earlier_rules=True)) == 5


def test_a_qualtrics_workbook_gives_the_records_of_its_csv(tmp_path):
    content = (CASES / "qualtrics.csv").read_text()
    book = openpyxl.Workbook()  # Unlike its CSV files, Qualtrics's workbooks have no row of import ids.
    for row in csv.reader(io.StringIO(content)):
        if "ImportId" not in row[0]:
            book.active.append(row)
    book.save(tmp_path / "survey.xlsx")
    assert records_of(tmp_path / "survey.xlsx") == records_of(CASES / "qualtrics.csv")


def test_the_second_header_row_of_survey_monkey_is_skipped(tmp_path):
    content = "Respondent ID,Collector ID,Why?\n,,Open-Ended Response\n11,5,Price\n"
    assert [record["Why?"] for record in records_of(tmp_path / "t.csv", content)] == ["Price"]


def test_each_row_of_a_merged_range_has_its_value():
    sheet = openpyxl.load_workbook(CASES / "merged-cells.xlsx").active
    header = [cell.value for cell in sheet[1]]
    column = header.index("product") + 1  # openpyxl counts rows and columns from 1.
    products = {row: sheet.cell(row, column).value for row in range(2, 7)}
    for merged in sheet.merged_cells.ranges:
        for row in range(merged.min_row, merged.max_row + 1):
            products[row] = merged.start_cell.value
    first_lines = [request.query.document.splitlines()[0] for request in case_requests("merged-cells.xlsx")]
    assert first_lines == [f"Product: {product}" for product in products.values()]


def test_merged_headers_headings_and_tall_rows_are_read_as_they_look(tmp_path):
    book = openpyxl.Workbook()
    rows = [["id", "review", None], [None, "title", "text"], ["Heading"], [1, "a", "b"], [], [2, "none"], [3, "", "c"]]
    for row in rows:
        book.active.append(row)
    # The merges make a two-row header, a full-width heading, a record that is two rows tall, and a two-column cell.
    for cells in ("A1:A2", "B1:C1", "A3:C3", "A4:A5", "B4:B5", "C4:C5", "B6:C6"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    task = {"document": "{{ id }}{{ text }}", "questions": {"q": {"question": "Why?"}}}
    records = records_of(tmp_path / "t.xlsx", task=FileTask(checked_task(task, "task", tmp_path)))
    assert all(list(record) == ["id", "title", "text"] for record in records)
    assert [list(record.values()) for record in records] == [
        ["Heading", None, None],
        ["1", "a", "b"],
        ["2", "none", "none"],
        ["3", None, "c"],
    ]


def test_merged_cells_of_an_open_document_sheet_are_filled(tmp_path):
    def cell(text, span=""):
        return f'<table:table-cell office:value-type="string" {span}><text:p>{text}</text:p></table:table-cell>'

    rows = [
        cell("product") + cell("text"),
        cell("Kettle", 'table:number-rows-spanned="2"') + cell("a"),
        "<table:covered-table-cell/>" + cell("b"),
        "<table:table-cell/>" + cell("c"),
    ]
    prefixes = ("office", "table", "text")
    namespaces = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in prefixes)
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="s">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert [record["product"] for record in records_of(tmp_path / "t.ods")] == ["Kettle", "Kettle", None]


def test_repeated_columns_are_numbered_in_the_metadata():
    first, _ = case_requests("repeated-columns.csv")
    assert json.loads(first.metadata)["Labels 2"] == "perf"


def test_repeated_columns_keep_every_cell():
    with (CASES / "repeated-columns.csv").open(newline="") as file:
        _, *rows_in_file = csv.reader(file)
    (table,) = OwnColumns(manifest_of(CASES / "repeated-columns.csv")).tables()
    rows_read = []
    for row in table.to_pylist():
        rows_read.append([cell or "" for cell in row.values()])
    assert rows_read == rows_in_file


@pytest.mark.parametrize("header", ["prompt,id,ID", "prompt,system,system"])
def test_a_repeated_column_that_the_job_uses_is_refused(tmp_path, header):
    (tmp_path / "t.csv").write_text(f"{header}\na,b,c\n")
    with pytest.raises(Refusal, match="two columns named"):
        read(tmp_path / "t.csv")


def test_quotes_that_spark_escapes_with_a_backslash_are_read():
    assert [request.query.document for request in case_requests("backslash-quotes.csv")] == [
        'The clerk said "come back tomorrow", and shut the door.',
        'A 27" screen, and it works.',
        "Plain and fine.",
        'They call it "fresh"',
        "Quick.",
    ]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        # This file parses only if a backslash escapes the quote after it.
        (['"a \\"b\\"\n\\"c\\" \\\\"', "\\\\host\\new", '""'], ['a "b"\n"c" \\', "\\\\host\\new", None]),
        # This file is standard CSV, with doubled quotes, so its backslashes are ordinary characters.
        (['"C:\\new\\"', '"{""a"": ""\\""""}"'], ["C:\\new\\", '{"a": "\\""}']),
    ],
)
def test_a_backslash_is_an_escape_only_where_the_file_needs_it(tmp_path, delimiter, cells, texts):
    header = f"text{delimiter}more\n"
    content = header + "".join(f"{cell}{delimiter}x\n" for cell in cells)
    assert [record["text"] for record in records_of(tmp_path / "t.csv", content)] == texts


def test_a_text_file_with_one_named_column_is_read_line_by_line(tmp_path):
    texts = ['["odd"] start', '"Quoted," she said; a\tb|c', '"never closed', "text", '"whole"', '{"a": 1}']
    (tmp_path / "t.txt").write_bytes("\r\n\r\n".join(texts).encode("utf-8-sig"))
    requests, warnings = read(tmp_path / "t.txt", columns="prompt")
    assert [request.query.prompt for request in requests] == texts
    assert not any("left out" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,a\n2,b\n3,c\n4,prompt\n5,e\n", "full rows above its header, which seems to be row 4"),
        ("id,prompt\n1,a\nprompt,id\nb,2\n", "line 3 repeats the header in another order"),
    ],
)
def test_rows_that_would_be_lost_or_misread_refuse_the_file(tmp_path, content, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(Refusal, match=message):
        read(tmp_path / "t.csv")


def test_apostrophes_stay_in_a_table_that_batchrun_did_not_export(tmp_path):
    # batchrun's CSV exports put an apostrophe before cells that look like formulas. Only those are removed on reading.
    (record,) = records_of(tmp_path / "t.csv", '\ufefftext,more\r\n"\'@ann said so\'","\'=1"\r\n')
    assert not isinstance(record, RowError)
    assert list(record.values()) == ["'@ann said so'", "'=1"]


def test_a_gold_file_cannot_repeat_a_column(tmp_path):
    # A gold file holds the known right answers for an evaluation.
    (tmp_path / "gold.csv").write_text("id,label,label\n1,a,b\n")
    with pytest.raises(Refusal, match="two columns named 'label'"):
        open_reader(tmp_path / "gold.csv", gold_file_hints())
