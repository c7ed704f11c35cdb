import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
gc.set_threshold(50_000)  # Each collection walks all that torch has loaded.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
    del os.environ[name]  # The tests may themselves be running in a job.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol():
    """The folder of a real model, fetched from the hub on first use."""
    from batchrun.checkpoints.checkpoint import find_checkpoint
    from tests.support.models import SMOL

    return find_checkpoint(SMOL, None).folder


@pytest.fixture
def job(tmp_path, tiny_model):
    from tests.support.command import JobFolder

    return JobFolder(tmp_path, tiny_model)


@pytest.fixture
def warm_workers(monkeypatch):
    """For jobs that the test's own process runs."""
    from tests.support.command import warm_client

    monkeypatch.setattr(
        "batchrun.jobs.workers.process.WORKER_COMMAND", [*warm_client("models"), "batchrun.jobs.workers.worker"]
    )


@pytest.fixture
def quick_job(tmp_path):
    """Real processes and files, but a stand-in for the model."""
    from benchmarks.stand_in import save_empty_model
    from tests.support.command import STAND_IN, JobFolder

    return JobFolder(tmp_path, save_empty_model(tmp_path / "model"), STAND_IN)


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    """With an early exit after two of its four layers."""
    from tests.support.models import add_exit, save_model

    return add_exit(save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    from tests.support.models import save_vision_model

    return save_vision_model(tmp_path_factory.mktemp("vision"))
