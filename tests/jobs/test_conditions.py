"""Tests questions that are asked only `if` an earlier answer or a cell says so, through the real command.

A `quick_job` has no model: its workers derive each label from a hash of the request.
"""

import json
import signal

import pyarrow.parquet
import pytest

from tests.support.command import run_command, wait_until, write_jsonl
from tests.support.models import prose

TEAM = {"question": "Which team?", "choices": ["billing", "shipping"], "scoring": "letter"}
REFUND = {"question": "Refund?", "choices": ["yes", "no"], "if": 'team_label == "billing"'}
REASON = {"question": "Why?", "max_tokens": 3, "if": 'refund_label == "yes"'}
TAGS = {"question": "Which apply?", "choices": ["late", "lost"], "type": "multi_label"}
KIND = {"question": "Kind?", "json_schema": {"type": "object", "properties": {"kind": {"enum": ["a", "b"]}}}}
CHAIN = {"team": TEAM, "refund": REFUND, "reason": REASON}


def task_flags(job, questions):
    path = job.manifest.with_name("task.json")
    path.write_text(json.dumps({"document": "{{ text }}", "questions": questions}))
    return ["--task", path]


def tickets(count, num_texts=None):
    return [{"id": number, "text": f"ticket {number % (num_texts or count)}"} for number in range(count)]


def assert_follows_the_chain(job, count):
    """Assert that each question of CHAIN was asked exactly where the stored answer before it says so."""
    job.assert_complete(3 * count)
    rows = job.rows()
    statuses = set()
    for ticket in map(str, range(count)):
        team, refund, reason = (rows[ticket, question_id] for question_id in CHAIN)
        assert team["status"] == "ok"
        assert refund["status"] == ("ok" if team["choice"] == "billing" else "not_asked")
        assert reason["status"] == ("ok" if refund["choice"] == "yes" else "not_asked")
        statuses.add((refund["status"], reason["status"]))
    assert len(statuses) == 3


@pytest.mark.parametrize("cache_size", ["200MB", "600kB"])
def test_a_question_gets_the_answer_that_it_would_without_its_condition_and_reads_no_document_again(job, cache_size):
    job.write([{"id": number, "text": prose(number, 150)} for number in range(24)])
    plain = {name: value for name, value in REFUND.items() if name != "if"} | {"scoring": "letter"}
    job.run(*task_flags(job, {"team": TEAM, "refund": plain}))
    expected = job.rows()
    # The median splits the rows evenly, whatever the random model likes to answer.
    confidences = sorted(max(row["probabilities"]) for row in expected.values() if row["question_id"] == "team")
    threshold = confidences[12]

    job.output = job.output.with_name("conditional.results")
    refund = REFUND | {"if": f"team_confidence >= {threshold!r}"}
    flags = ["--output", job.output, "--cache-size", cache_size, "--step-tokens", 128]
    summary = job.run(*task_flags(job, {"team": TEAM, "refund": refund}), *flags)

    assert summary["not_asked"] == 12
    for (ticket, question_id), row in job.rows().items():
        is_asked = question_id == "team" or max(expected[ticket, "team"]["probabilities"]) >= threshold
        assert row["probabilities"] == (expected[ticket, question_id]["probabilities"] if is_asked else None)
        if is_asked and question_id == "refund":
            assert row["reused_tokens"] >= 150


def test_a_chain_of_conditions_is_followed_and_a_rerun_computes_nothing(quick_job):
    quick_job.write(tickets(60))
    flags = task_flags(quick_job, CHAIN)
    summary = quick_job.run(*flags, "--workers", 2)
    assert_follows_the_chain(quick_job, 60)
    assert summary["not_asked"] == sum(row["status"] == "not_asked" for row in quick_job.rows().values())
    assert quick_job.run(*flags)["computed"] == 0


def test_a_condition_reads_an_answer_that_an_earlier_run_stored(quick_job):
    quick_job.write(tickets(60))
    quick_job.run(*task_flags(quick_job, {"team": TEAM}))
    assert quick_job.run(*task_flags(quick_job, CHAIN))["computed"] == 120
    assert_follows_the_chain(quick_job, 60)


def test_editing_a_question_redoes_those_that_depend_on_it(quick_job):
    quick_job.write(tickets(60))
    quick_job.run(*task_flags(quick_job, CHAIN))
    summary = quick_job.run(*task_flags(quick_job, CHAIN | {"team": TEAM | {"question": "Whose is it?"}}))
    assert summary["computed"] == 180
    assert_follows_the_chain(quick_job, 60)


def test_a_killed_job_resumes(quick_job):
    quick_job.write(tickets(400))
    flags = task_flags(quick_job, CHAIN)
    process = quick_job.start(*flags, env={"STEP_SECONDS": "0.2"})
    wait_until(quick_job.plain_rows)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert 0 < quick_job.run(*flags)["computed"] < 1200
    assert_follows_the_chain(quick_job, 400)


def test_shards_of_a_table_with_repeated_texts_each_follow_the_chain(quick_job):
    quick_job.write(tickets(90, num_texts=30))
    flags = task_flags(quick_job, CHAIN)
    for shard in ("0/3", "1/3", "2/3"):
        quick_job.run(*flags, "--shard", shard)
    assert_follows_the_chain(quick_job, 90)


def test_a_condition_reads_its_own_rows_cells_and_an_answer_that_is_copied(quick_job):
    records = [record | {"paid": str(record["id"])} for record in tickets(60, num_texts=20)]
    quick_job.write(records)
    refund = REFUND | {"if": 'team_label == "billing" and paid > 9'}
    assert quick_job.run(*task_flags(quick_job, {"team": TEAM, "refund": refund}))["copied"] == 40
    rows = quick_job.rows()
    for number in range(60):
        is_asked = rows[str(number), "team"]["choice"] == "billing" and number > 9
        assert rows[str(number), "refund"]["status"] == ("ok" if is_asked else "not_asked")


def test_a_condition_reads_a_property_of_json(job):
    job.write([{"id": number, "text": prose(number, 5)} for number in range(16)])
    schema = {"type": "object", "properties": {"late": {"type": "boolean"}}, "required": ["late"]}
    facts = {"question": "Facts?", "temperature": 5, "json_schema": schema | {"additionalProperties": False}}
    job.run(*task_flags(job, {"facts": facts, "refund": REFUND | {"if": "facts_late"}}))
    rows = job.rows()
    outcomes = {(rows[ticket, "facts"]["text"], rows[ticket, "refund"]["status"]) for ticket, _ in rows}
    assert outcomes == {('{"late":true}', "ok"), ('{"late":false}', "not_asked")}


@pytest.mark.parametrize(("fault", "code"), [("nan", "non_finite_logits"), ("die", "worker_crashed")])
def test_a_condition_on_a_failed_answer_gives_an_error_row(quick_job, fault, code):
    quick_job.write([*tickets(5), {"id": "bad", "text": fault}])
    questions = {"echo": {"prompt": "{{ text }}"}, "refund": REFUND | {"if": "echo_text != 'a'"}}
    assert quick_job.run(*task_flags(quick_job, questions), status=3)["errors"] == 2
    row = quick_job.rows()["bad", "refund"]
    assert row["error_code"] == code
    assert "its 'if' reads the question 'echo', which has an error" in row["error"]
    quick_job.assert_complete(12)


def test_a_row_that_was_not_asked_is_empty_in_exports_and_counts_as_no_error(quick_job, tmp_path):
    quick_job.write([record | {"wanted": "yes"} for record in tickets(40)])
    quick_job.run(*task_flags(quick_job, {"team": TEAM, "refund": REFUND | {"gold": "wanted"}}))
    output = ["--output", quick_job.output]

    run_command("export", *output, "--wide", "--to", tmp_path / "wide.parquet")
    wide = pyarrow.parquet.read_table(tmp_path / "wide.parquet").to_pydict()
    assert [label is not None for label in wide["refund_label"]] == [team == "billing" for team in wide["team_label"]]
    assert "refund_error" not in wide

    num_asked = wide["team_label"].count("billing")
    log = run_command("export", *output, "--format", "openai", "--to", tmp_path / "lines.jsonl").stderr
    assert f"exported {40 + num_asked} rows" in log
    assert len((tmp_path / "lines.jsonl").read_text().splitlines()) == 40 + num_asked

    assert f"Not counted: {40 - num_asked} rows with a gold value" in run_command("evaluate", *output).stdout
    run_command("report", *output, "--to", tmp_path / "report.html")
    assert f"{40 - num_asked} rows with a gold value that were not asked" in (tmp_path / "report.html").read_text()


def test_an_estimate_says_that_its_shares_are_of_the_rows_that_were_asked(quick_job):
    quick_job.write([record | {"wanted": "yes"} for record in tickets(100)])
    summary = quick_job.run(*task_flags(quick_job, {"team": TEAM, "refund": REFUND | {"gold": "wanted"}}))
    assert f"question 'refund' was not asked of {summary['not_asked']} of this run's rows" in quick_job.log
    printed = run_command("estimate", "--output", quick_job.output).stdout
    assert f"shares of the asked rows. Its 'if' was false in {summary['not_asked']}." in printed
    assert "errors or stale" not in printed


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ({"refund": REFUND, "team": TEAM}, "can read only the questions above its own"),
        ({"team": TEAM, "refund": REFUND | {"if": 'team == "billing"'}}, "'team' is a question, and no value"),
        ({"team": TEAM, "refund": REFUND | {"if": 'team_label == "biling"'}}, "its choices are billing, shipping"),
        ({"team": TEAM, "refund": REFUND | {"if": 'team_label not in ["Billing"]'}}, "with 'Billing', but"),
        ({"team": TEAM, "refund": REFUND | {"if": "team_lable"}}, "earlier answers team_label, team_confidence"),
        ({"team": TEAM, "refund": REFUND | {"if": "team_label ="}}, "to compare, write =="),
        ({"team": TEAM, "refund": REFUND | {"if": None}}, "'if' is empty"),
        ({"team": TEAM, "refund": REFUND | {"if": "not team_label"}}, "a label is no truth value"),
        ({"team": TEAM, "refund": REFUND | {"if": "team_label == 'billing' or 'shipping'"}}, "alone is always true"),
        ({"team": TEAM, "refund": REFUND | {"if": "team_confidence > 80"}}, "lies between 0 and 1"),
        ({"tags": TAGS, "refund": REFUND | {"if": "tags_labels == 'late'"}}, "write 'late' in tags_labels"),
        ({"tags": TAGS, "refund": REFUND | {"if": "'lat' in tags_labels"}}, "its choices are late, lost"),
        ({"facts": KIND, "refund": REFUND | {"if": "facts_kind == 'c'"}}, "its choices are a, b"),
        ({"team": TEAM | {"prior": "batch"}, "refund": REFUND}, "which 'prior: batch' changes"),
        ({"team": TEAM | {"agreement": 0.9}, "refund": REFUND}, "a promise cannot go with a question's 'if'"),
    ],
)
def test_a_condition_that_could_not_mean_what_it_says_is_refused(quick_job, questions, message):
    quick_job.write(tickets(2))
    quick_job.run(*task_flags(quick_job, questions), status=2)
    assert message in quick_job.log


def test_a_condition_outside_a_task_file_is_refused(quick_job):
    write_jsonl(quick_job.manifest, [{"document": "a", "questions": [REFUND]}])
    quick_job.run(status=2)
    assert "'if' would have no effect here" in quick_job.log
