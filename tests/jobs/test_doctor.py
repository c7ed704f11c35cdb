"""Tests what `batchrun doctor` reports on a healthy machine and on faulty ones."""

import json
import shutil

import pytest

from batchrun.jobs import doctor
from batchrun.jobs.job import Job
from batchrun.runtime import diagnosis
from batchrun.runtime.kernels import native
from tests.support.command import run_command
from tests.support.engines import load_config_of

# For the tiny model, this is 2 (key and value) * 2 layers * 2 KV heads * 16 dimensions * 4 bytes (fp32).
KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4


def test_a_healthy_machine_and_model_have_no_problem(tiny_model):
    flags = ["--model", tiny_model, "--devices", "cpu", "--precision", "fp32", "--cache-size", "100KB", "--json"]
    report = json.loads(run_command("doctor", *flags).stdout)
    (worker,) = report["workers"]
    assert worker["model"]["cache_tokens"] == 100_000 // KV_BYTES_PER_TOKEN
    assert worker["self_check"]["attention"]
    assert worker["devices"][0]["free_bytes"] > 0

    lines = list(doctor.finding_lines(report))
    assert "more than 195 tokens will not fit" in lines[-2]  # 195 is the `cache_tokens` checked above.
    assert lines[-1] == "No problem found."


@pytest.mark.slow
def test_a_gpu_that_cannot_be_used_is_a_problem():
    absent_gpu = "GPU-00000000-0000-0000-0000-000000000000"  # No machine has it.
    report = json.loads(run_command("doctor", "--json", status=1, env={"CUDA_VISIBLE_DEVICES": absent_gpu}).stdout)
    assert report["problems"] == [f"CUDA_VISIBLE_DEVICES is {absent_gpu}, but PyTorch can use no GPU here"]
    (worker,) = report["workers"]
    assert worker["gpu"] is None
    assert worker["self_check"]["delta_rule"] is True


def test_a_gpu_that_only_the_driver_sees_is_a_problem(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(doctor, "count_driver_gpus", lambda: 2)
    monkeypatch.setattr(doctor, "_try_devices", lambda *_: {"problems": []})
    report = doctor.examine(Job(()), with_model=False)
    assert "2 GPU(s) that PyTorch cannot use" in report["problems"][0]


@pytest.fixture
def wrong_gate_kernel(monkeypatch):
    """Break the C++ kernel that computes activation(gate) * up, so that it returns just the gate half."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(native.NativeKernels, "gate", lambda self, gate_up: gate_up.chunk(2, -1)[0])


def test_a_wrong_kernel_is_a_problem(wrong_gate_kernel):
    findings = diagnosis.diagnose(load_config=None, precision=None, memory_sharers=1)
    assert findings["problems"] == ["the fast gate kernel failed its self-check"]
    assert not findings["self_check"]["gate"]


def test_a_damaged_model_is_the_first_problem(wrong_gate_kernel, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    findings = diagnosis.diagnose(load_config_of(tmp_path), precision=None, memory_sharers=1)
    assert "is damaged" in findings["problems"][0]
