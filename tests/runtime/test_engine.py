"""Tests how the engine copes with failing requests and devices."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchrun.core.errors import JobError
from batchrun.core.requests import Answer, Query
from batchrun.core.settings.table import Settings
from tests.support.engines import answer_all, ask, engine_of, mixed_queries
from tests.support.models import prose


def test_a_request_too_large_for_the_cache_fails_alone(tiny_model):
    engine = engine_of(tiny_model, cache_bytes=40_000)
    large, small = answer_all(engine, [ask(prose(0, 200)), ask("a", max_tokens=2)])
    assert large.code == "cache_too_small"
    assert "--cache-size" in large.problem
    assert small.generated_tokens == 2


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_non_finite_logits_give_an_error_and_spare_the_rest_of_the_batch(tiny_model, tmp_path, kernels):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny_model / "model.safetensors")
    bad_token = 600
    weights["model.embed_tokens.weight"][bad_token] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    prompts = [[5, 6, 7], [5, 6, bad_token, 8], [5, 6, 9], [5, 6, 9, bad_token], [5, 6, 11, 12]]
    queries = [Query(Settings(max_tokens=1), prompt_token_ids=ids) for ids in prompts]
    outcomes = answer_all(engine_of(tmp_path, kernels=kernels), queries)
    codes = [None if isinstance(outcome, Answer) else outcome.code for outcome in outcomes]
    assert codes == [None, "non_finite_logits", None, "non_finite_logits", None]


def test_hidden_states_are_packed_again_once_the_engine_has_dropped_its_work(tiny_model):
    engine = engine_of(tiny_model, tap_layers=(0,))
    query = ask("the", max_tokens=1, tap_layers=(0,))
    answer_all(engine, [query])
    (repeated,) = answer_all(engine, [query])
    assert list(repeated.taps.values()) == [None]  # The same file is sent only once.

    engine.drop_all()
    (answer,) = answer_all(engine, [query])
    (content,) = answer.taps.values()
    assert content is not None


def test_equal_requests_with_different_ids_sample_differently(tiny_model):
    answers = answer_all(engine_of(tiny_model), [ask("the", temperature=1.5, max_tokens=8)] * 6)
    assert len({tuple(answer.token_ids) for answer in answers}) == 6


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_out_of_memory_shrinks_the_step_and_changes_no_answer(tiny_model, error, capsys):
    queries = mixed_queries(temperature=1.0)
    engine = engine_of(tiny_model, step_tokens=128)
    expected = answer_all(engine, queries)
    forward = engine.network.forward
    steps = []

    def forward_that_runs_out_of_memory(step, cache):
        logits = forward(step, cache)
        steps.append(step)
        # After two good steps, fail any step of over 40 tokens. The engine must halve its step size from 128 to 32.
        if len(steps) > 2 and len(step.slots) > 40:
            raise error
        return logits

    engine.network.forward = forward_that_runs_out_of_memory
    answers = answer_all(engine, queries)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
    assert [answer.choice for answer in answers] == [answer.choice for answer in expected]
    assert "steps of 32 tokens" in capsys.readouterr().out


def test_a_corrupt_model_fails_the_job_rather_than_the_request(tiny_model):
    engine = engine_of(tiny_model)
    engine.network.final_norm[0] = torch.nan
    with pytest.raises(JobError, match="even for a trivial prompt"):
        answer_all(engine, [ask("a")])
