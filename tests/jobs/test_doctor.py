import json
import shutil

import pytest

from batchrun.jobs import doctor
from batchrun.jobs.job import Job
from batchrun.runtime import diagnosis
from batchrun.runtime.kernels import native
from tests.support.command import run_command
from tests.support.engines import load_config_of


def test_a_sound_machine_and_model(tiny_model):
    flags = "--model", tiny_model, "--devices", "cpu", "--precision", "fp32", "--cache-size", "100KB", "--json"
    report = json.loads(run_command("doctor", *flags).stdout)
    (worker,) = report["workers"]
    assert worker["model"]["cache_tokens"] == 100_000 // (2 * 2 * 2 * 16 * 4)
    assert worker["self_check"]["attention"] and worker["devices"][0]["free_bytes"] > 0
    lines = list(doctor.finding_lines(report))
    assert lines[-1] == "No problem found." and "more than 195 tokens will not fit" in lines[-2]


@pytest.mark.slow
def test_a_gpu_that_cannot_be_used_is_a_problem():
    absent = "GPU-00000000-0000-0000-0000-000000000000"  # On any machine.
    report = json.loads(run_command("doctor", "--json", status=1, env={"CUDA_VISIBLE_DEVICES": absent}).stdout)
    assert report["problems"] == [f"CUDA_VISIBLE_DEVICES is {absent}, but PyTorch can use no GPU here"]
    assert [(each["gpu"], each["self_check"]["delta_rule"]) for each in report["workers"]] == [(None, True)]


def test_a_gpu_that_only_the_driver_sees_is_a_problem(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(doctor, "count_driver_gpus", lambda: 2)
    monkeypatch.setattr(doctor, "_try_devices", lambda *_: {"problems": []})
    assert "2 GPU(s) that PyTorch cannot use" in doctor.examine(Job(()), False)["problems"][0]


def test_a_wrong_kernel_and_a_damaged_model_are_problems(monkeypatch, tiny_model, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(native.NativeKernels, "gate", lambda self, gate_up: gate_up.chunk(2, -1)[0])
    found = diagnosis.diagnose(None, None, 1)
    assert found["problems"] == ["the fast gate kernel failed its self-check"] and not found["self_check"]["gate"]
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    assert "is damaged" in diagnosis.diagnose(load_config_of(tmp_path), None, 1)["problems"][0]
