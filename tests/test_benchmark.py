import json
import tomllib

import psutil
import pytest
from packaging.requirements import Requirement

from benchmarks import compare, gpu, measure
from benchmarks.trial import __main__ as trial
from tests.support.command import warm_client
from tests.support.models import prose


@pytest.fixture(autouse=True)
def warm_jobs(monkeypatch):
    monkeypatch.setattr(measure, "BATCHRUN", [*warm_client("models"), "batchrun"])


@pytest.mark.slow
def test_the_comparison_gives_each_engine_the_same_work(job, tmp_path):
    questions = [{"question": "a", "choices": ["yes", "no"]}, {"question": "the rent", "max_tokens": 3}]
    job.write(
        [
            {"id": "d", "document": prose(0, 50), "questions": questions},
            *({"id": f"p{n}", "prompt": prose(n, 2 + n), "max_tokens": 3} for n in range(3)),
            *({"id": f"c{n}", "question": prose(n, 2 + n), "choices": ["a", "b", "c"]} for n in range(3)),
        ]
    )
    flags = ["--workloads", job.manifest, "--model", job.model, "--peers", "transformers", "--precision", "fp32"]
    compare.main([*map(str, flags), "--save", str(tmp_path / "figures.json")])
    figures = json.loads((tmp_path / "figures.json").read_text())["workloads"]["jobs"]
    assert figures["transformers"]["same_first_token"] == 1
    assert figures["batchrun"]["computed_tokens"] == figures["distinct_tokens"]


@pytest.mark.slow
def test_the_gpu_benchmark_rehearses_on_a_cpu_and_goes_on_after_a_failure(tmp_path, monkeypatch):
    manifest = gpu.Bench.manifest
    monkeypatch.setattr(
        gpu.Bench, "manifest", lambda self, x: tmp_path / "none" if x == "sampled" else manifest(self, x)
    )
    assert gpu.main(["qwen3.5-hybrid", "--tiny", "--save", str(tmp_path / "figures.json")]) == 1
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert [name for name in gpu.WORKLOADS if "problem" in figures[name]] == ["sampled"]
    assert figures["fanout"]["computed"] == 34 and 0 < figures["fanout"]["share_of_matrix_rate"] < 1
    assert figures["greedy"]["generated_tokens"] == 6 * 16 != figures["mixed"]["generated_tokens"]
    assert 6 < figures["generous"]["generated_tokens"] < 600 and figures["transformers"]["greedy_output_tokens_per_s"]


STAGE = """
import json, subprocess, sys, time
kind, _, path = sys.argv[1:]
print("said by", kind, file=sys.stderr)
with open(path, "w") as file:
    json.dump(subprocess.Popen(["sleep", "99"]).pid, file)
time.sleep(99 * (kind == "hangs"))
sys.exit(kind == "fails")
"""


def test_the_trial_keeps_each_stages_figures_and_log_and_goes_on(tmp_path, monkeypatch, capsys):
    (tmp_path / "stage.py").write_text(STAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    limits = {"fails": 60, "hangs": 3, "passes": 60}
    monkeypatch.setattr(trial, "STAGES", {name: trial.Stage(["stage", name], limit) for name, limit in limits.items()})
    assert trial.main(["--out", str(tmp_path)]) == 1 and "scripts/gpu-trial fails hangs\n" in capsys.readouterr().out
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert [each["outcome"] for each in figures.values()] == ["failed with status 1", "out of time", "passed"]
    assert all(f"said by {name}" in (tmp_path / "trial.log").read_text() for name in limits)
    alive = {each.pid for each in psutil.process_iter(["status"]) if each.info["status"] == psutil.STATUS_SLEEPING}
    assert alive.isdisjoint(each["figures"] for each in figures.values())

    assert trial.main(["fails", "--out", str(tmp_path), "--minutes", "0.1"]) == 1
    again = json.loads((tmp_path / "figures.json").read_text())
    assert again["fails"]["outcome"] == "not started" and again["passes"] == figures["passes"]


def test_every_dependency_is_on_the_trials_machine_or_is_carried_there():
    lines = [
        line for path in (measure.ROOT / "benchmarks/trial").glob("*.txt") for line in path.read_text().splitlines()
    ]
    needed = tomllib.loads((measure.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(each).name for each in needed} <= {Requirement(x).name for x in lines if x[0] != "#"}


def test_a_run_that_is_held_to_avx2_says_so_and_takes_fp32(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert "held to avx2" in measure.processor() and measure.native_precision() == "fp32"
