"""Tests --agreement through the real command, with workers whose labels are known (see classroom_worker.py)."""

import json
import os
import shutil
import signal
from collections import Counter

import pytest

from tests.support.classroom import NUM_ROWS, QUESTION, Classroom, texts
from tests.support.classroom_worker import CHOICES, point_and_label
from tests.support.command import run_command, wait_until


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = Classroom(tmp_path_factory.mktemp("students"))
    job.summary = job.run("--agreement", 0.95)
    job.first_log = job.log
    job.asked = job.take_answered(job.model)
    return job


@pytest.fixture
def resumed(finished, tmp_path):
    """Return a job that starts with a copy of the finished one's output."""
    job = Classroom(tmp_path)
    job.encoder = finished.encoder
    job.ask({"q": QUESTION})
    shutil.copytree(finished.output, job.output)
    return job


def test_a_student_answers_most_rows_and_keeps_the_promise(finished):
    finished.assert_complete(NUM_ROWS)
    assert 0.95 <= finished.agreement() < 1
    rows = finished.rows().values()
    by_student = [row for row in rows if row["student"]]
    assert len(by_student) > NUM_ROWS / 2
    assert len(finished.asked) == len(set(finished.asked)) == NUM_ROWS - len(by_student)
    assert all(row["choice"] == CHOICES[row["probabilities"].index(max(row["probabilities"]))] for row in by_student)
    assert len({(row["student"], row["fingerprint"]) for row in rows}) == len({row["fingerprint"] for row in rows}) == 2


def test_the_summary_the_report_and_the_wide_table_say_who_answered(finished, tmp_path):
    num_by_student = sum(is_by_student for _, is_by_student in finished.labels().values())
    account = finished.summary["students"]["q"]
    assert (account["student_rows"], account["model_rows"]) == (num_by_student, NUM_ROWS - num_by_student)
    assert 0.95 <= account["bounds"][0]["bound"] <= finished.agreement()
    assert (finished.summary["computed"], finished.summary["skipped"]) == (NUM_ROWS, 0)
    assert finished.summary["questions"]["q"]["labels"] == Counter(label for label, _ in finished.pairs())

    run_command("report", "--output", finished.output, "--to", tmp_path / "report.html")
    for text in (finished.first_log, (tmp_path / "report.html").read_text()):
        assert f"answered {num_by_student:,} rows, and the model {NUM_ROWS - num_by_student:,}" in text
        assert "with 95% confidence, at least 95.1% of the labels" in text
    wide = run_command("export", "--output", finished.output, "--wide").stdout.splitlines()
    assert sum(json.loads(line)["q_student"] is not None for line in wide) == num_by_student


@pytest.mark.parametrize("agreement", [0.95, 0.9])
def test_the_same_or_a_weaker_promise_computes_nothing(resumed, finished, agreement):
    summary = resumed.run("--agreement", agreement)
    assert summary["computed"] == 0
    assert summary["students"]["q"]["student_rows"] == finished.summary["students"]["q"]["student_rows"]
    assert resumed.status()["complete"]


@pytest.mark.parametrize("flags", [("--agreement", 0.985), ("--agreement", 0.95, "--confidence", 0.999)])
def test_a_stricter_promise_asks_the_model_only_for_further_rows(resumed, finished, flags):
    resumed.run(*flags)
    asked = resumed.take_answered(resumed.model)
    assert 0 < len(asked) < NUM_ROWS - len(finished.asked)
    assert not set(asked) & set(finished.asked)
    assert resumed.agreement() >= flags[1]
    resumed.assert_complete(NUM_ROWS)


def test_without_the_promise_the_model_redoes_just_the_students_rows(resumed, finished):
    resumed.run("--limit", 1)
    num_by_student = finished.summary["students"]["q"]["student_rows"]
    assert resumed.status()["stale"] in (num_by_student, num_by_student - 1)
    resumed.run()
    assert sorted(resumed.take_answered(resumed.model) + finished.asked) == sorted(texts(NUM_ROWS))
    assert resumed.agreement() == 1
    resumed.assert_complete(NUM_ROWS)


def test_appended_rows_get_a_test_of_their_own(resumed, finished):
    resumed.write_texts(texts(NUM_ROWS + 2000))
    summary = resumed.run("--agreement", 0.95)
    assert summary["computed"] == 2000
    assert resumed.rows().items() >= finished.rows().items()
    before, after = finished.summary["students"]["q"], summary["students"]["q"]
    assert after["test_rows"] > before["test_rows"]
    assert after["student_rows"] > before["student_rows"] + 500
    assert resumed.agreement() >= 0.95


def test_appended_rows_that_the_student_cannot_do_go_to_the_model(resumed):
    resumed.write_texts(texts(NUM_ROWS) + texts(1500, kind="random"))
    resumed.run("--agreement", 0.95)
    assert resumed.agreement() >= 0.95


def test_a_few_edits_keep_the_test_and_many_need_another(resumed):
    resumed.write_texts(texts(10, start=NUM_ROWS) + texts(NUM_ROWS - 10, start=10))
    assert resumed.run("--agreement", 0.95)["computed"] == 10

    # Only the student's rows are left, among which its errors are too large a share.
    kept = [row for row in resumed.rows().values() if row["student"]]
    resumed.text_of = {row["id"]: resumed.text_of[row["id"]] for row in kept}
    resumed.write([{"id": number, "text": text} for number, text in resumed.text_of.items()])
    assert resumed.status()["stale"] == len(kept)
    resumed.run("--agreement", 0.95)
    assert resumed.agreement() >= 0.95


def test_a_lost_state_folder_costs_no_answer(resumed, finished):
    shutil.rmtree(resumed.output / "_batchrun")
    assert resumed.run("--agreement", 0.95)["computed"] == 0
    assert resumed.rows() == finished.rows()


def test_shards_that_start_together_give_the_same_labels_and_ask_each_row_once(finished, tmp_path):
    job = Classroom(tmp_path)
    processes = [job.start("--agreement", 0.95, "--shard", f"{index}/4", is_warm=True) for index in range(4)]
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0] * 4, outputs
    assert job.labels() == finished.labels()
    assert sorted(job.take_answered(job.model)) == sorted(finished.asked)
    assert sum(json.loads(summary)["computed"] for summary, _ in outputs) == NUM_ROWS
    job.assert_complete(NUM_ROWS)


def kill_at(job, folder, text):
    """Run the job until the workers of the model in `folder` reach this text, and then kill it."""
    (folder / "hang_on").write_text(text)
    process = job.start("--agreement", 0.95, is_warm=True)
    wait_until((folder / "hung").exists)
    latest_record = max((job.output / "_batchrun" / "runs").glob("*.json"))
    os.kill(json.loads(latest_record.read_text())["pid"], signal.SIGKILL)
    process.communicate()
    for name in ("hang_on", "hung"):
        (folder / name).unlink()


def test_a_kill_at_every_stage_changes_no_label(finished, tmp_path):
    job = Classroom(tmp_path)
    rounds = [int(line.split()[4]) for line in finished.first_log.splitlines() if "to teach and test" in line]
    assert len(rounds) >= 3  # These are the first sample, at least one refit, and the test.
    a_students_text = next(
        job.text_of[key[0]] for key, (_, is_by_student) in finished.labels().items() if is_by_student
    )

    kill_at(job, job.model, finished.asked[rounds[0] - 1])
    kill_at(job, job.encoder, a_students_text)  # The student is reading the pool.
    kill_at(job, job.model, finished.asked[sum(rounds[:2]) - 1])
    kill_at(job, job.model, finished.asked[sum(rounds) - 1])
    kill_at(job, job.model, finished.asked[-1])  # The student has answered, and the model is doing the rest.
    assert not job.succeeded
    job.run("--agreement", 0.95, "--shard", "0/2")
    job.run("--agreement", 0.95)
    assert job.labels() == finished.labels()
    job.assert_complete(NUM_ROWS)


def test_a_student_that_cannot_pay_answers_nothing(tmp_path):
    job = Classroom(tmp_path, texts(NUM_ROWS, kind="random"))
    summary = job.run("--agreement", 0.95)
    assert summary["students"]["q"]["student_rows"] == 0
    assert "no student would have saved enough" in job.log
    assert sorted(job.take_answered(job.model)) == sorted(job.text_of.values())


def test_questions_share_an_embedding_and_each_keeps_its_own_promises(tmp_path):
    by_option = QUESTION | {"question": "And?", "recall": {"blue": 0.9}, "precision": {"blue": 0.9}}
    questions = {"q": QUESTION | {"agreement": 0.95}, "rare": by_option, "text": {"question": "Why?"}}
    job = Classroom(tmp_path, questions=questions)
    summary = job.run()
    assert list(summary["students"]) == ["q", "rare"]
    assert all(account["student_rows"] > NUM_ROWS / 4 for account in summary["students"].values())
    assert sorted(job.take_answered(job.encoder)) == sorted([*texts(NUM_ROWS), *CHOICES, *CHOICES])
    pairs = Counter(job.pairs("rare"))
    num_hits = pairs["blue", "blue"]
    assert num_hits >= 0.9 * sum(count for (_, of_model), count in pairs.items() if of_model == "blue")
    assert num_hits >= 0.9 * sum(count for (label, _), count in pairs.items() if label == "blue")


def test_equal_requests_get_equal_labels_and_bad_rows_stay_errors(tmp_path):
    job = Classroom(tmp_path, [*texts(1500), *texts(1500), *texts(5, kind="long"), None])
    job.run("--agreement", 0.9, status=3)
    labels = job.labels()
    assert all(labels[str(number), "q"] == labels[str(number + 1500), "q"] for number in range(1500))
    assert max(Counter(job.take_answered(job.model)).values()) == 1
    assert job.rows()["3005", "q"]["status"] == "error"


def test_only_doubtful_rows_get_their_rotations(tmp_path):
    job = Classroom(tmp_path, questions={"q": QUESTION | {"question": "rotated", "rotations": "all"}})
    account = job.run("--agreement", 0.9, "--student", "plain")["students"]["q"]
    assert account["student"] == "plain"
    assert account["student_rows"] > NUM_ROWS / 2
    assert job.agreement() >= 0.9


def test_a_calibration_holds_only_for_the_mix_of_rows_that_it_was_fitted_on(tmp_path):
    job = Classroom(tmp_path)

    def give_gold(count):
        gold = [CHOICES[point_and_label(text)[1]] for text in texts(count)] + [None] * (NUM_ROWS - count)
        job.write([{"id": number, "text": text, "label": gold[number]} for number, text in enumerate(texts(NUM_ROWS))])

    give_gold(200)
    job.run("--limit", 200)
    run_command("calibrate", "--output", job.output)
    job.run("--agreement", 0.95)
    assert "calibrate` again" in run_command("export", "--output", job.output, "--wide", status=2).stderr
    assert "none of its gold rows" in run_command("calibrate", "--output", job.output, status=2).stderr
    give_gold(NUM_ROWS)
    run_command("calibrate", "--output", job.output)
    assert "q_needs_review" in run_command("export", "--output", job.output, "--wide").stdout


def test_a_small_table_and_a_trial_are_answered_by_the_model(tmp_path):
    job = Classroom(tmp_path)
    job.run("--agreement", 0.9, "--limit", 500)
    job.write_texts(texts(100, start=NUM_ROWS))
    job.run("--agreement", 0.9)
    assert not any(is_by_student for _, is_by_student in job.labels().values())
    assert not job.take_answered(job.encoder)


@pytest.mark.parametrize(
    ("question", "flags", "message"),
    [
        (QUESTION, ("--agreement", 95), "like 0.95"),
        (QUESTION | {"agreement": "most"}, (), "like 0.95"),
        (QUESTION | {"recall": {"pink": 0.9}}, (), "give one of red, green, blue"),
        (QUESTION | {"recall": 0.9}, (), "like {spam: 0.95}"),
        (QUESTION | {"precision": "bf16"}, (), "move that to the top"),
        ({"question": "Why?", "agreement": 0.9}, (), "picks one of fixed 'choices'"),
        ({"question": "Why?"}, ("--agreement", 0.9), "this job has none"),
        (QUESTION | {"prior": "batch"}, ("--agreement", 0.9), "remove 'prior'"),
        (QUESTION, ("--agreement", 0.9, "--student", "plain"), "has neither"),
        (QUESTION, ("--agreement", 0.9, "--student", "./missing"), "name one with --student"),
    ],
)
def test_a_promise_that_cannot_be_kept_is_refused(tmp_path, question, flags, message):
    job = Classroom(tmp_path, texts(400), {"q": question})
    job.run(*flags, status=2)
    assert message in job.log
    assert not job.plain_rows()
