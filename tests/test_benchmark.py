"""Tests the benchmarks' workloads and supporting code. No test here checks how fast anything runs.

The "trial" is scripts/gpu-trial, which runs a series of commands, its "stages", on a GPU machine.
"""

import contextlib
import io
import json
import math
import shutil
import tomllib
from collections import Counter
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pytest
from packaging.requirements import Requirement

from benchmarks import compare, gpu, measure, paired
from benchmarks.trial import __main__ as trial
from benchmarks.workloads import GENERATORS, generate
from tests.support.command import warm_client
from tests.support.models import prose


@pytest.fixture(scope="module", autouse=True)
def warm_jobs():
    """Make the benchmarks fork batchrun from a server that has already done the slow imports."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(measure, "BATCHRUN", [*warm_client("models"), "batchrun"])
        yield


@pytest.mark.parametrize(
    ("workload", "num_records", "num_requests"),
    [
        ("fanout", 8, 136),
        ("contracts", 12, 204),
        ("docqa", 8, 198),
        ("evidence", 40, 1000),
        ("choices", 400, 400),
        ("prompts", 96, 96),
        ("texts", 500, 500),
        ("labels", 2000, 2000),
        ("extract", 96, 96),
    ],
)
def test_a_generated_workload_has_its_size(workload, num_records, num_requests):
    records = generate(workload)
    assert len({record["id"] for record in records}) == num_records
    # A record makes one request for each of its questions, or one request if it has no list of questions.
    assert sum(len(record.get("questions", [record])) for record in records) == num_requests


@pytest.mark.parametrize("workload", GENERATORS)
def test_a_generated_workload_is_the_same_every_time(workload):
    assert generate(workload) == generate(workload)


@pytest.mark.parametrize("workload", GENERATORS)
def test_no_generated_record_repeats_another(workload):
    contents = Counter(json.dumps(record | {"id": None}) for record in generate(workload))
    assert max(contents.values()) == 1


def test_a_generated_article_holds_its_answers():
    for article in generate("evidence"):
        for question in article["questions"]:
            assert question["answer"] in article["document"]


def test_a_data_folder_takes_the_generators_place(tmp_path):
    records = [{"id": "mine", "prompt": "Say hello."}]
    manifest = measure.write_jsonl(tmp_path / "prompts.jsonl", records)
    assert measure.records_of("prompts", tmp_path) == records
    assert measure.manifest_of("prompts", data=tmp_path, scratch=tmp_path / "unused") == manifest


def test_a_file_that_the_data_folder_lacks_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"has no fanout\.jsonl"):
        measure.records_of("fanout", tmp_path)


DECISION = {"choice": "a", "text": None, "token_ids": None, "request_hash": "0f", "probabilities": [0.75, 0.25]}


@pytest.mark.parametrize(
    ("change", "differing_field"),
    [
        ({"choice": "b"}, "answers"),
        ({"request_hash": "1f"}, "request_hashes"),
        ({"probabilities": [math.nextafter(0.75, 1), 0.25]}, "probabilities"),
    ],
)
def test_the_paired_comparison_sees_the_smallest_change(change, differing_field):
    before = {("same", None): DECISION, ("changed", None): DECISION}
    after = {("same", None): DECISION, ("changed", None): DECISION | change}
    agreement = paired.compare_rows(before, after)
    # Each field after "rows" is the number of rows that agree in that respect.
    expected = {"rows": 2, "answers": 2, "request_hashes": 2, "probabilities": 2} | {differing_field: 1}
    assert agreement._asdict() == expected
    assert not agreement.is_identical


def test_the_paired_comparison_counts_a_missing_row_as_a_difference():
    rows = {("first", None): DECISION}
    assert paired.compare_rows(rows, rows).is_identical
    assert not paired.compare_rows(rows | {("second", None): DECISION}, rows).is_identical


@pytest.mark.slow
def test_the_comparison_gives_each_engine_the_same_work(job, tmp_path):
    questions = [{"question": "a", "choices": ["yes", "no"]}, {"question": "the rent", "max_tokens": 3}]
    document = {"id": "d", "document": prose(0, 50), "questions": questions}
    generations = [{"id": f"p{seed}", "prompt": prose(seed, 2 + seed), "max_tokens": 3} for seed in range(3)]
    decisions = [{"id": f"c{seed}", "question": prose(seed, 2 + seed), "choices": ["a", "b", "c"]} for seed in range(3)]
    job.write([document, *generations, *decisions])
    saved = tmp_path / "figures.json"

    flags = ["--workloads", job.manifest, "--model", job.model, "--peers", "transformers", "--precision", "fp32"]
    compare.main([*map(str, flags), "--save", str(saved)])

    metrics = json.loads(saved.read_text())["workloads"]["jobs"]
    assert metrics["transformers"]["same_first_token"] == 1
    assert metrics["batchrun"]["computed_tokens"] == metrics["distinct_tokens"]


@pytest.fixture(scope="module")
def gpu_rehearsal(tmp_path_factory):
    """Run the GPU benchmark on the CPU with a tiny model. The workload "sampled" fails, as its manifest is missing."""
    folder = tmp_path_factory.mktemp("rehearsal")
    real_manifest = gpu.Bench.manifest

    def manifest(bench, workload):
        if workload == "sampled":
            return folder / "none"
        return real_manifest(bench, workload)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(gpu.Bench, "manifest", manifest)
        status = gpu.main(["qwen3.5-hybrid", "--tiny", "--save", str(folder / "figures.json")])
    return SimpleNamespace(status=status, metrics=json.loads((folder / "figures.json").read_text()))


@pytest.mark.slow
def test_the_gpu_benchmark_goes_on_after_a_failure(gpu_rehearsal):
    assert gpu_rehearsal.status == 1
    assert [name for name in gpu.WORKLOADS if "problem" in gpu_rehearsal.metrics[name]] == ["sampled"]


@pytest.mark.parametrize(("first", "is_problem"), [(0.79, False), (0.6, True), (float("nan"), True)])
def test_answers_that_differ_by_more_than_rounding_are_a_problem(first, is_problem, monkeypatch):
    def results(probability):
        return pa.table({"id": ["1"], "question_id": ["a"], "probabilities": [[probability, 1 - probability]]})

    monkeypatch.setattr(gpu.batchrun, "read_results", results)
    assert ("problem" in gpu.compared(first, 0.8)) == is_problem


@pytest.mark.slow
def test_the_gpu_benchmark_measures_each_workload(gpu_rehearsal):
    metrics = gpu_rehearsal.metrics
    # With --tiny, there are 2 contracts of 17 questions each, and 6 prompts that generate 16 tokens on average.
    assert metrics["fanout"]["computed"] == 2 * 17
    assert 0 < metrics["fanout"]["share_of_matrix_rate"] < 1
    assert metrics["greedy"]["generated_tokens"] == 6 * 16
    # "mixed" gives each prompt a random token limit. "generous" has a high limit, but random stop tokens end it early.
    assert metrics["mixed"]["generated_tokens"] != 6 * 16
    assert 6 < metrics["generous"]["generated_tokens"] < 600
    assert metrics["transformers"]["greedy_output_tokens_per_s"] > 0


# A stage that starts a child, saves the child's pid as its metrics, and then passes, fails or hangs.
STAGE_SCRIPT = """
import json, subprocess, sys, time

behaviour, _, metrics_file = sys.argv[1:]
print("said by", behaviour, file=sys.stderr)
child = subprocess.Popen(["sleep", "99"])
with open(metrics_file, "w") as file:
    json.dump(child.pid, file)
if behaviour == "hangs":
    time.sleep(99)
if behaviour == "fails":
    sys.exit(1)
"""
STAGES = {
    "fails": trial.Stage(["stage", "fails"], seconds=60),
    "hangs": trial.Stage(["stage", "hangs"], seconds=3),
    "passes": trial.Stage(["stage", "passes"], seconds=60),
}


@pytest.fixture(scope="module")
def finished_trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    (folder / "stage.py").write_text(STAGE_SCRIPT)
    with pytest.MonkeyPatch.context() as monkeypatch, contextlib.redirect_stdout(io.StringIO()) as printed:
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.setattr(trial, "STAGES", STAGES)
        status = trial.main(["--out", str(folder)])
    results = json.loads((folder / "figures.json").read_text())
    return SimpleNamespace(folder=folder, status=status, printed=printed.getvalue(), results=results)


def test_the_trial_goes_on_after_a_stage_fails_or_hangs(finished_trial):
    outcomes = [result["outcome"] for result in finished_trial.results.values()]
    assert outcomes == ["failed with status 1", "out of time", "passed"]


def test_the_trial_names_the_stages_to_try_again(finished_trial):
    assert finished_trial.status == 1
    assert "scripts/gpu-trial fails hangs\n" in finished_trial.printed


def test_the_trial_logs_every_stage(finished_trial):
    log = (finished_trial.folder / "trial.log").read_text()
    for name in STAGES:
        assert f"said by {name}" in log


def test_the_trial_leaves_no_child_of_a_stage_running(finished_trial):
    child_pids = {result["figures"] for result in finished_trial.results.values()}  # STAGE_SCRIPT saves the pid here.
    processes = psutil.process_iter(["status"])
    sleeping_pids = {process.pid for process in processes if process.info["status"] == psutil.STATUS_SLEEPING}
    assert child_pids.isdisjoint(sleeping_pids)


def test_a_later_trial_starts_no_stage_without_time_and_keeps_the_other_results(finished_trial, tmp_path, monkeypatch):
    shutil.copy(finished_trial.folder / "figures.json", tmp_path)
    monkeypatch.setattr(trial, "STAGES", STAGES)
    # Six seconds is less than the minimum time that the trial needs to start a stage.
    assert trial.main(["fails", "--out", str(tmp_path), "--minutes", "0.1"]) == 1
    results = json.loads((tmp_path / "figures.json").read_text())
    assert results["fails"]["outcome"] == "not started"
    assert results["passes"] == finished_trial.results["passes"]


def test_every_dependency_is_on_the_trials_machine_or_is_carried_there():
    available = set()
    # present.txt lists what the GPU machine has, carried.txt what is copied there, and left-out.txt what it never uses.
    for path in (measure.ROOT / "benchmarks/trial").glob("*.txt"):
        available |= {Requirement(line).name for line in path.read_text().splitlines() if not line.startswith("#")}
    dependencies = tomllib.loads((measure.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(line).name for line in dependencies} <= available


def test_a_run_that_is_held_to_avx2_says_so_and_takes_fp32(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert "held to avx2" in measure.processor()
    assert measure.native_precision() == "fp32"
