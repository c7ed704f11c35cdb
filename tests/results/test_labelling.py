"""The tutorial's commands as they are printed, and what they leave behind."""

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
HOSTILE = '=1+1 </td><script>document.title="broken"</script><img src=x>'


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("tutorial")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.results"))
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "labelling.md").read_text(), re.DOTALL)[1]
    commands = [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]
    assert len(commands) <= 5 and {command[0] for command in commands} == {"batchrun"}
    env = {"BATCHRUN_MODEL": str(tiny_model)}
    (folder / "printed").write_text("".join(run_command(*each[1:], cwd=folder, env=env).stdout for each in commands))
    return folder


def test_the_tutorial_gives_a_labelled_table_and_a_report(tutorial, tiny_model):
    with (tutorial / "examples" / "requests.csv").open() as file:
        given = list(csv.DictReader(file))
    labelled = pyarrow.parquet.read_table(tutorial / "labelled.parquet").to_pylist()
    stored = {(x["id"], x["question_id"]): x for x in batchrun.read_results(tutorial / "requests.results").to_pylist()}
    fit = json.loads((tutorial / "requests.results/_batchrun/calibration.json").read_text())["fits"][0]
    for own, row in zip(given, labelled, strict=True):
        answer = stored[own["id"], "topic"]
        shares = [share ** (1 / fit["temperature"]) for share in answer["probabilities"]]
        assert all(row[name] == (value or None) for name, value in own.items())
        assert (row["topic_label"], row["topic_confidence"]) == (
            answer["choice"],
            pytest.approx(max(shares) / sum(shares)),
        )
        assert row["topic_needs_review"] == (fit["threshold"] is None or row["topic_confidence"] < fit["threshold"])
    rights = [row["topic_label"] == row["topic"] for row in labelled if row["topic"]]
    assert f"{len(rights)} decisions: accuracy {sum(rights) / len(rights):.1%}" in (tutorial / "printed").read_text()
    assert (tutorial / "report.html").read_text().count("<svg") == 2

    compared = run_command(
        "evaluate", "--output", "requests.results", "--compare", "requests.results", "--json", cwd=tutorial
    )
    assert json.loads(compared.stdout)["comparison"]["difference"] == 0

    # Another question makes the calibration wrong, and it must not be applied in silence.
    output = shutil.copytree(tutorial / "requests.results", tutorial / "again.results")
    questions = write_jsonl(tutorial / "other.jsonl", [{"id": "topic", "question": "the", "choices": ["home", "work"]}])
    batchrun.run(
        tutorial / "examples/requests.csv", model=tiny_model, output=output, questions=questions, document_field="text"
    )
    assert "calibrate` again" in run_command("export", "--output", output, status=2).stderr
    assert "confidence" not in run_command("export", "--output", output, "--uncalibrated").stdout


@pytest.fixture(scope="module")
def hostile(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("hostile")
    table = {"id": [HOSTILE, "2", "3"], "document": [HOSTILE, None, "the"], "label": [HOSTILE, "b", "b"]}
    pyarrow.parquet.write_table(
        pa.table(table | {"n": pa.array([-5, 6, 7], pa.int8()), "w_text": ["x"] * 3}), folder / "t.parquet"
    )
    questions = [
        {"id": HOSTILE, "question": "a", "choices": [HOSTILE, "b"]},
        {"id": "m", "question": "a", "choices": [HOSTILE, "b"], "type": "multi_label"},
        {"id": "o", "question": "a", "choices": [1, 2], "type": "ordered"},
        {"id": "w", "question": "a", "max_tokens": 2},
    ]
    summary = batchrun.run(
        folder / "t.parquet", model=tiny_model, questions=write_jsonl(folder / "q.jsonl", questions), limit=11
    )
    assert (summary.output, summary.computed, summary.errors) == (folder / "t.results", 11, 4)
    return summary.output


def test_a_wide_table_keeps_its_types_and_marks_what_has_no_answer(hostile):
    for name in ("wide.parquet", "wide.csv"):
        run_command("export", "--output", hostile, "--wide", "--to", hostile.parent / name)
    table = pyarrow.parquet.read_table(hostile.parent / "wide.parquet")
    first, empty, cut = table.to_pylist()
    assert table.schema.field("n").type == pa.int8() and first["w_text"] == "x" and first["w_truncated"]
    assert 1 < first["o_expected"] < 2 and set(first["m_labels"]) <= {HOSTILE, "b"} and first["batchrun_w_text"]
    assert empty["o_label"] is None and "it is empty" in empty["o_error"]
    assert cut["o_label"] and cut["batchrun_w_text"] is None and "no current answer" in cut["w_error"]
    with (hostile.parent / "wide.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert f"'{HOSTILE}_label" in cells and not any(cell.startswith("=") for cell in cells)
    assert "manifest" in run_command("export", "--output", hostile, "--to", hostile.parent / "q.jsonl", status=2).stderr


def test_the_report_in_a_real_browser_shows_users_text_as_text(hostile, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("BATCHRUN_REQUIRE_BROWSER"):
        pytest.skip("needs Chromium")
    run_command("report", "--output", hostile, "--to", tmp_path / "report.html")
    (tmp_path / "frame.html").write_text(
        """<iframe src="report.html" width="380" onload="const page = this.contentDocument;
        document.body.textContent = JSON.stringify({
            title: page.title, foreign: page.querySelectorAll('script, img, link').length,
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
            dots: [...page.querySelectorAll('circle')].map(dot => dot.getBoundingClientRect().width > 0),
            doubts: page.querySelector('#least-certain').innerText.includes('<script>document.title'),
            headings: [...page.querySelectorAll('h2, h3')].map(each => each.innerText.split(':')[0]),
        })"></iframe>"""
    )
    quiet = "--no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic"
    flags = ["--headless", "--disable-gpu", "--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += [*quiet.split(), *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom", (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run([browser, *flags], capture_output=True, text=True, timeout=120).stdout
    found = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert (found["title"], found["foreign"], found["overflow"]) == ("t.results · batchrun report", 0, 0)
    assert found["dots"] and all(found["dots"]) and found["doubts"]
    wanted = {"Label distribution", "Reliability", "Accuracy against coverage", "Least certain rows", "missing_field"}
    assert wanted | {"Identity"} <= set(found["headings"])
