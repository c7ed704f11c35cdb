import os

# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol():
    """The folder of a real model, fetched from the hub on first use."""
    from batchrun.runtime.models.checkpoint import find_checkpoint

    return find_checkpoint(SMOL, None).folder


@pytest.fixture
def job(tmp_path, tiny_model):
    from tests.support.command import JobFolder

    return JobFolder(tmp_path, tiny_model)
