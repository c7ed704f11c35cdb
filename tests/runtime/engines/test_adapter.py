"""Tests batchrun's side of --engine vllm, including the flags and requests that it refuses.

vLLM itself is replaced by a stand-in, `engine.backend`, whose `added` lists the settings of every request sent to it.
The "model identity" is what an output folder records about its model, so that a rerun can detect a change.
"""

import importlib.util
import os

import pytest

from batchrun.core.errors import ErrorCode, Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.command_line import arguments_for, job_from
from batchrun.jobs.resume.model_identity import initial_model_identity, load_config_for
from batchrun.jobs.workers.devices import assign_for
from batchrun.runtime.engines.vllm.spec import arguments_in
from batchrun.runtime.models.config import read_config
from tests.support.command import prompts
from tests.support.engines import answer_all, ask, engine_of, load_config_of
from tests.support.models import edit_json, prose, save_model
from tests.support.vllm_cases import assert_agree, every_kind
from tests.support.vllm_stand_in import engine_on_stand_in


@pytest.fixture
def engine(tiny_model):
    return engine_on_stand_in(tiny_model)


def test_every_kind_of_query_gets_the_same_answer_as_on_our_engine(engine, tiny_model):
    queries = every_kind()
    assert_agree(answer_all(engine, queries), answer_all(engine_of(tiny_model), queries))
    assert not engine.backend.running
    # vLLM gives no log-probabilities for cached prompt tokens, so an option that hit the cache had to be retried.
    assert any(settings.get("skip_reading_prefix_cache") for settings in engine.backend.added)


@pytest.mark.slow
def test_scoring_more_option_names_than_fit_in_one_vllm_request(smol):
    engine = engine_on_stand_in(smol)
    spellings = [engine.renderer.spelling(token) for token in range(1000, 2000)]
    names = [spelling for spelling in spellings if spelling.isalpha()][:150]
    queries = [Query(Settings(scoring="name"), prompt="Say a word.", choices=names)]
    assert_agree(answer_all(engine, queries), answer_all(engine_of(smol), queries))
    assert len(engine.backend.added[0]["logprob_token_ids"]) == 128  # This is vLLM's limit for one request.


def test_each_sample_of_each_row_has_its_own_repeatable_seed(engine):
    query = ask("the", max_tokens=1, temperature=1.0, n=2)
    answer_all(engine, [query, query])
    answer_all(engine, [query, query])
    seeds = [settings["seed"] for settings in engine.backend.added]
    # Each of the two runs draws four samples: two rows, with n=2.
    assert seeds[:4] == seeds[4:]
    assert len(set(seeds)) == 4


def test_what_cannot_be_answered_is_an_error_and_the_rest_go_on(engine):
    engine.backend.max_length = 60
    bad = [ask(prose(0, 90)), ask("a", guidance=2.0), ask("a", temperature=3.0), ask("a", temperature=0.001)]
    *errors, answer = answer_all(engine, [*bad, ask("a", max_tokens=2)])
    assert [error.field for error in errors] == ["prompt", "guidance", "temperature", "temperature"]
    assert errors[0].code == ErrorCode.CACHE_TOO_SMALL
    assert answer.generated_tokens == 2


def test_only_a_call_that_may_end_early_gets_each_steps_output(engine):
    engine.submit(0, ("a", None), ask("the", max_tokens=9))
    engine.submit(1, ("b", None), ask("the", max_tokens=9, stop=("never",)))
    engine.step()
    assert [len(engine.written_so_far(request_id).token_ids) for request_id in (0, 1)] == [0, 1]
    engine.drop_all()


def test_an_interrupt_aborts_every_request_and_leaves_the_engine_usable(engine):
    for request_id, query in enumerate(every_kind()):
        engine.submit(request_id, ("a", None), query)
    engine.step()
    assert engine.backend.running

    engine.drop_all()
    assert engine.is_idle
    assert not engine.backend.running
    (answer,) = answer_all(engine, [ask("a", max_tokens=2, logprobs=1)])
    assert answer.generated_tokens == 2


def job_of(model, **settings):
    return job_from({"manifest": "a", "model": str(model), "engine": "vllm"} | settings)


def checked_load_config(model, **settings):
    """Return the load config of a job with --engine vllm. This is the step at which flags are refused."""
    return load_config_for(job_of(model, **settings), None, with_weights=False)


def accepted_job(model, **settings):
    """Return a job with --engine vllm, after checking that none of its flags is refused."""
    checked_load_config(model, **settings)
    return job_of(model, **settings)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("speculate", "ngram"), ("precision", "int8"), ("evidence", 2), ("window", 9), ("kernels", "plain")],
)
def test_an_unsupported_flag_is_named(tiny_model, flag, value):
    with pytest.raises(Refusal, match=f"--engine vllm cannot honour --{flag}"):
        checked_load_config(tiny_model, **{flag: value})


def test_only_options_that_change_answers_enter_the_model_identity(tiny_model):
    def identity(**settings):
        return initial_model_identity(checked_load_config(tiny_model, **settings), "fp32")

    on_own_engine = identity(engine="batchrun")
    assert identity(engine_option=["enforce-eager=True", "block_size=64"]) == on_own_engine
    assert identity(engine_option={"quantization": "fp8"}) == on_own_engine | {"vllm.quantization": '"fp8"'}
    # An unknown option might change the answers, so it counts.
    assert identity(engine_option="from_the_future=1") != on_own_engine


def test_engine_options_survive_a_round_trip_through_command_line_flags(tiny_model):
    options = {"hf_overrides": {"a": "b=c"}, "quantization": "1", "enforce_eager": False}
    arguments = arguments_for(accepted_job(tiny_model, engine_option=options))
    flag_values = [argument.partition("=")[2] for argument in arguments if argument.startswith("--engine-option")]
    assert arguments_in(accepted_job(tiny_model, engine_option=flag_values).engine) == options


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine_option": "dtype=half"}, "use --precision"),
        ({"engine_option": "enforce_eager"}, "KEY=VALUE"),
        ({"engine_option": "a=1", "engine": "batchrun"}, "needs --engine vllm"),
    ],
)
def test_bad_options_are_refused(tiny_model, settings, message):
    with pytest.raises(Refusal, match=message):
        checked_load_config(tiny_model, **settings)


def test_each_worker_on_a_cpu_gets_ranks_and_its_share_of_the_threads(tiny_model):
    job = accepted_job(tiny_model, devices="cpu", gpus_per_worker=2)
    # A rank is one of vLLM's tensor-parallel processes. On a CPU, `gpus_per_worker` sets their number.
    assignments = assign_for(job, gpus=[], workers=2, cores=8)
    assert [(worker.cpu_ranks, worker.threads) for worker in assignments] == [(2, 4), (2, 4)]


def test_ranks_on_a_cpu_need_vllm(tiny_model):
    job = accepted_job(tiny_model, devices="cpu", gpus_per_worker=2, engine="batchrun")
    with pytest.raises(Refusal, match="needs a multiple of 2 GPUs"):
        assign_for(job, gpus=[], workers=2, cores=8)


@pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="vLLM is installed")
def test_without_vllm_the_flag_gives_the_install_command(quick_job):
    quick_job.write(prompts(1))
    quick_job.run("--engine", "vllm", status=2)
    assert "pip install 'vllm" in quick_job.log
    assert not quick_job.output.exists()


def test_an_unsupported_request_stops_the_job_before_any_work(quick_job, tmp_path):
    (tmp_path / "vllm.py").touch()  # So that vLLM seems to be installed.
    quick_job.write([*prompts(3), {"id": "x", "prompt": "a", "no_repeat_ngram": 3}])
    quick_job.run("--engine", "vllm", status=2, env={"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"})
    assert "line 4, field 'no_repeat_ngram'" in quick_job.log
    assert not quick_job.output.exists()


def test_our_engine_names_the_flag_when_it_refuses_a_model(tmp_path):
    edit_json(save_model(tmp_path) / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(Refusal, match="--engine vllm may run it"):
        engine_of(tmp_path)
    assert read_config(load_config_of(tmp_path).checkpoint, for_own_networks=False).num_layers == 2
