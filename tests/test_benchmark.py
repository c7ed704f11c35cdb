import json

import pytest

from benchmarks import compare, gpu, measure
from tests.support.command import warm_client
from tests.support.models import prose


@pytest.fixture(autouse=True)
def warm_jobs(monkeypatch):
    monkeypatch.setattr(measure, "BATCHRUN", [*warm_client("models"), "batchrun"])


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


def test_the_gpu_benchmark_rehearses_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # So that it is put back.
    with pytest.raises(SystemExit, match=r"^0$"):
        gpu.main(["--tiny", "--save", str(tmp_path / "figures.json")])
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["tests"]["passed"] and len(figures["models"]) == 2
    for model in figures["models"].values():
        assert model["fanout"]["batchrun"]["computed"] == 34 and 0 < model["fanout"]["share_of_matrix_rate"] < 1
        assert (
            model["generation"]["mean_output_tokens"] == 4 and model["generation"]["transformers_output_tokens_per_s"]
        )


def test_a_run_that_is_held_to_avx2_says_so_and_takes_fp32(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert "held to avx2" in measure.processor() and measure.native_precision() == "fp32"
