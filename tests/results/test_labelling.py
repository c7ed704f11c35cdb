"""Runs the commands of the labelling tutorial, and tests exports and HTML reports of a table that has hostile text.

A "wide" table is an export with one row for each row of the input, and columns for every question's answer. "Gold" rows
are those whose right answer is known.
"""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import batchrun
from tests.support.command import run_command, write_jsonl

ROOT = Path(__file__).parents[2]


def tutorial_commands():
    """Return each command in the tutorial's first shell block, as a list of arguments."""
    page = (ROOT / "docs" / "start" / "labelling.md").read_text()
    script = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    lines = script.replace("\\\n", "").splitlines()  # A backslash continues a command on the next line.
    return [shlex.split(line, comments=True) for line in lines]


def test_the_tutorial_takes_at_most_five_batchrun_commands():
    commands = tutorial_commands()
    assert len(commands) <= 5
    assert {command[0] for command in commands} == {"batchrun"}


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, tiny_model):
    """Run the tutorial in a new folder, and return the folder. The file `printed` there holds the standard output."""
    folder = tmp_path_factory.mktemp("tutorial")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.results"))
    printed = ""
    for _, *arguments in tutorial_commands():
        printed += run_command(*arguments, cwd=folder, env={"BATCHRUN_MODEL": str(tiny_model)}).stdout
    (folder / "printed").write_text(printed)
    return folder


@pytest.fixture
def labelled_rows(tutorial):
    return pyarrow.parquet.read_table(tutorial / "labelled.parquet").to_pylist()


def test_the_labelled_table_keeps_the_input_columns(tutorial, labelled_rows):
    with (tutorial / "examples" / "requests.csv").open() as file:
        input_rows = list(csv.DictReader(file))
    for input_row, row in zip(input_rows, labelled_rows, strict=True):
        for column, cell in input_row.items():
            assert row[column] == (cell or None)


def test_the_labelled_table_has_the_calibrated_answers(tutorial, labelled_rows):
    results = batchrun.read_results(tutorial / "requests.results").to_pylist()
    answers = {(answer["id"], answer["question_id"]): answer for answer in results}
    calibration = json.loads((tutorial / "requests.results/_batchrun/calibration.json").read_text())
    fit = calibration["fits"][0]
    for row in labelled_rows:
        answer = answers[row["id"], "topic"]
        weights = [probability ** (1 / fit["temperature"]) for probability in answer["probabilities"]]
        is_doubtful = fit["threshold"] is None or row["topic_confidence"] < fit["threshold"]
        assert row["topic_label"] == answer["choice"]
        assert row["topic_confidence"] == pytest.approx(max(weights) / sum(weights))
        assert row["topic_needs_review"] == is_doubtful


def test_the_tutorial_prints_the_accuracy_on_the_gold_rows(tutorial, labelled_rows):
    is_correct = [row["topic_label"] == row["topic"] for row in labelled_rows if row["topic"]]
    accuracy = sum(is_correct) / len(is_correct)
    assert f"{len(is_correct)} decisions: accuracy {accuracy:.1%}" in (tutorial / "printed").read_text()


def test_the_tutorials_report_has_two_plots(tutorial):
    assert (tutorial / "report.html").read_text().count("<svg") == 2


def test_an_output_is_as_accurate_as_itself(tutorial):
    output = "requests.results"
    compared = run_command("evaluate", "--output", output, "--compare", output, "--json", cwd=tutorial)
    assert json.loads(compared.stdout)["comparison"]["difference"] == 0


ANOTHER_QUESTION = """\
document: "{{ text }}"
questions:
  topic: {question: the, choices: [home, work]}
"""


def test_an_export_refuses_a_calibration_that_was_fitted_on_another_question(tutorial, tiny_model):
    output = shutil.copytree(tutorial / "requests.results", tutorial / "again.results")
    task = tutorial / "other.yaml"
    task.write_text(ANOTHER_QUESTION)
    batchrun.run(tutorial / "examples/requests.csv", model=tiny_model, output=output, task=task)

    assert "calibrate` again" in run_command("export", "--output", output, status=2).stderr
    assert "confidence" not in run_command("export", "--output", output, "--uncalibrated").stdout


# A spreadsheet would take this for a formula, and a browser for markup.
HOSTILE = '=1+1 </td><script>document.title="broken"</script><img src=x>'


@pytest.fixture(scope="module")
def hostile_output(tmp_path_factory, tiny_model):
    """Ask four questions about three rows, and return the output folder.

    The second row has no text, so its four requests are errors. The limit of 11 leaves the last request unanswered.
    """
    folder = tmp_path_factory.mktemp("hostile")
    columns = {
        "id": [HOSTILE, "2", "3"],
        "document": [HOSTILE, None, "the"],
        "label": [HOSTILE, "b", "b"],
        "n": pa.array([-5, 6, 7], pa.int8()),
        "w_text": ["x", "x", "x"],  # This name clashes with the export's column for the answers to question "w".
    }
    pyarrow.parquet.write_table(pa.table(columns), folder / "t.parquet")
    questions = [
        {"id": HOSTILE, "question": "a", "choices": [HOSTILE, "b"]},
        {"id": "m", "question": "a", "choices": [HOSTILE, "b"], "type": "multi_label"},
        {"id": "o", "question": "a", "choices": [1, 2], "type": "ordered"},
        {"id": "w", "question": "a", "max_tokens": 2},
    ]
    questions_file = write_jsonl(folder / "q.jsonl", questions)

    summary = batchrun.run(folder / "t.parquet", model=tiny_model, questions=questions_file, limit=11)

    assert summary.output == folder / "t.results"
    assert summary.computed == 11
    assert summary.errors == 4
    return summary.output


@pytest.fixture(scope="module")
def wide_table(hostile_output):
    path = hostile_output.parent / "wide.parquet"
    run_command("export", "--output", hostile_output, "--wide", "--to", path)
    return pyarrow.parquet.read_table(path)


def test_a_wide_table_keeps_the_input_types(wide_table):
    assert wide_table.schema.field("n").type == pa.int8()


def test_a_wide_table_renames_an_answer_whose_column_is_taken(wide_table):
    row = wide_table.to_pylist()[0]
    assert row["w_text"] == "x"
    assert row["batchrun_w_text"]


def test_a_wide_table_has_columns_for_each_type_of_question(wide_table):
    row = wide_table.to_pylist()[0]
    assert row["w_truncated"]
    assert 1 < row["o_expected"] < 2
    assert set(row["m_labels"]) <= {HOSTILE, "b"}


def test_a_wide_table_marks_what_has_no_answer(wide_table):
    _, empty_row, unfinished_row = wide_table.to_pylist()
    assert empty_row["o_label"] is None
    assert "it is empty" in empty_row["o_error"]
    assert unfinished_row["o_label"]
    assert unfinished_row["batchrun_w_text"] is None
    assert "no current answer" in unfinished_row["w_error"]


def test_no_cell_of_a_wide_csv_file_is_a_formula(hostile_output):
    path = hostile_output.parent / "wide.csv"
    run_command("export", "--output", hostile_output, "--wide", "--to", path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert f"'{HOSTILE}_label" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_an_export_does_not_overwrite_the_questions(hostile_output):
    refused = run_command("export", "--output", hostile_output, "--to", hostile_output.parent / "q.jsonl", status=2)
    assert "manifest" in refused.stderr


# This page loads the report in a frame as narrow as a phone, and replaces its own body with JSON facts about it.
INSPECTING_PAGE = """<iframe src="report.html" width="380" onload="const page = this.contentDocument;
document.body.textContent = JSON.stringify({
    title: page.title,
    foreign_elements: page.querySelectorAll('script, img, link').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    dots_visible: [...page.querySelectorAll('circle')].map(dot => dot.getBoundingClientRect().width > 0),
    shows_markup: page.querySelector('#least-certain').innerText.includes('<script>document.title'),
    headings: [...page.querySelectorAll('h2, h3')].map(heading => heading.innerText.split(':')[0]),
})"></iframe>"""
BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--allow-file-access-from-files",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def report_in_browser(hostile_output, tmp_path_factory):
    """Open the report in a real browser, and return the facts that INSPECTING_PAGE collects."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("BATCHRUN_REQUIRE_BROWSER"):
        pytest.skip("needs Chromium")
    folder = tmp_path_factory.mktemp("browser")
    run_command("report", "--output", hostile_output, "--to", folder / "report.html")
    page = folder / "frame.html"
    page.write_text(INSPECTING_PAGE)

    command = [browser, *BROWSER_FLAGS, f"--user-data-dir={folder / 'profile'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root without it.
    dom = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    body = re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]
    return json.loads(body)


def test_the_report_shows_users_text_as_text(report_in_browser):
    assert report_in_browser["title"] == "t.results · batchrun report"
    assert report_in_browser["foreign_elements"] == 0
    assert report_in_browser["shows_markup"]


def test_the_report_fits_a_narrow_screen(report_in_browser):
    assert report_in_browser["overflow"] == 0


def test_the_reports_plots_are_visible(report_in_browser):
    assert report_in_browser["dots_visible"]
    assert all(report_in_browser["dots_visible"])


def test_the_report_has_every_section(report_in_browser):
    sections = {
        "Label distribution",
        "Reliability",
        "Accuracy against coverage",
        "Least certain rows",
        "missing_field",  # Each error code gets a heading.
        "Identity",
    }
    assert sections <= set(report_in_browser["headings"])
