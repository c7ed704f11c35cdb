"""The defaults of `EngineSpec`, which keep a new engine from giving wrong results by omission."""

import pytest

from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions, Settings
from batchrun.jobs.job import Job
from batchrun.jobs.resume.model_identity import initial_model_identity, load_config_for
from batchrun.jobs.session import Session
from batchrun.runtime.engines import ENGINES
from batchrun.runtime.engines.spec import EngineSpec


class ToySpec(EngineSpec):
    title = "toy"
    loader = "nowhere:load"


class PickySpec(ToySpec):
    def refusal_of(self, query):
        return RowError(ErrorCode.UNSUPPORTED, "prompt", "it takes none")


@pytest.fixture
def job_on(tiny_model, monkeypatch):
    """A function that returns a job for the engine of this name, which may be "toy"."""
    monkeypatch.setitem(ENGINES, "toy", ToySpec())
    return lambda engine: Job((), model=str(tiny_model), engine=EngineOptions(engine=engine))


def test_a_new_engine_has_its_own_model_identity(job_on):
    ours = initial_model_identity(load_config_for(job_on("batchrun"), None), "fp32")
    toys = initial_model_identity(load_config_for(job_on("toy"), None), "fp32")
    assert "engine" not in ours
    assert toys == ours | {"engine": "toy"}


def test_a_session_refuses_an_engine_that_does_not_serve_one(job_on):
    with pytest.raises(Refusal, match="--engine toy can only run a manifest"):
        Session(job_on("toy"), print)


def test_requests_are_checked_in_advance_if_the_spec_can_refuse_them():
    assert PickySpec().refuses_requests
    assert not ToySpec().refuses_requests


def test_vllm_refuses_a_kind_that_a_record_names():
    query = Query(Settings(), prompt="p", named_kind="toy")
    assert ENGINES["vllm"].refusal_of(query).field == "kind"
