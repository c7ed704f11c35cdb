"""Sets up the environment of every test, and defines the fixtures that several folders share.

Fixtures import inside their bodies, so that the environment variables below are set before any library reads them.
"""

import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Run Triton kernels on the CPU.

# Tests run in parallel processes. Give each one thread, because busy-waiting threads would starve the other tests.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
torch.set_num_threads(1)

gc.set_threshold(50_000)  # Collect garbage rarely, since it is slow to traverse all of torch's objects.

# The tests may themselves be running in a SLURM job, whose variables would make every run a shard.
for variable in list(os.environ):
    if variable.startswith(("SLURM_", "SBATCH_")):
        del os.environ[variable]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Start one warm server for all the test processes, since its imports are slow."""
    from tests.support.command import SHARED_SERVER_VARIABLE, start_warm_server

    os.environ[SHARED_SERVER_VARIABLE] = start_warm_server("models")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return the folder of a tiny Llama with random weights."""
    from tests.support.models import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    """Return the folder of a tiny Qwen3.5 with random weights, which can exit early after two of its four layers."""
    from tests.support.models import add_exit, save_model

    folder = save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    return add_exit(folder)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Return the folder of a tiny vision-language model with random weights."""
    from tests.support.models import save_vision_model

    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def smol():
    """Return the folder of a small pretrained model, downloaded from the Hugging Face hub on first use."""
    from batchrun.checkpoints.checkpoint import find_checkpoint
    from tests.support.models import SMOL

    return find_checkpoint(SMOL, revision=None).folder


@pytest.fixture
def job(tmp_path, tiny_model):
    """Return a job that runs the real command on the tiny model."""
    from tests.support.command import JobFolder

    return JobFolder(tmp_path, tiny_model)


@pytest.fixture
def quick_job(tmp_path):
    """Return a job that uses real processes and files, but whose workers answer without loading a model."""
    from tests.support.command import stand_in_job

    return stand_in_job(tmp_path)


@pytest.fixture
def warm_workers(monkeypatch):
    """Speed up jobs that run in the test's own process.

    Their workers are forked from a "warm server", which has already done the slow imports (see tests/support/warm.py).
    """
    from tests.support.command import warm_client

    command = [*warm_client("models"), "batchrun.jobs.workers.worker"]
    monkeypatch.setattr("batchrun.jobs.workers.process.WORKER_COMMAND", command)
