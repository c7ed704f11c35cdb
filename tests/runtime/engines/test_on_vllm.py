"""Compares --engine vllm, on a real vLLM, with batchrun's own engine. scripts/test-vllm runs these tests.

A job runs the model in "worker" processes. A "rank" is one of the tensor-parallel processes that vLLM starts for one.
"""

import os
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from batchrun.core.settings.table import EngineOptions
from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from benchmarks.workloads import generate
from tests.support.command import JobFolder, wait_until
from tests.support.engines import answer_all, ask
from tests.support.models import prose, save_model
from tests.support.vllm_cases import assert_agree, every_kind

pytestmark = pytest.mark.vllm

EAGER_VLLM = ["--engine", "vllm", "--engine-option", "enforce_eager=true"]
SMALL_FP32_VLLM = [*EAGER_VLLM, "--cache-size", "300MB", "--precision", "fp32"]
TWO_THREADS = {"OMP_NUM_THREADS": "2"}
BLOCK_TOKENS = 32  # The size of a block of vLLM's KV cache, as batchrun sets it on a CPU.


@pytest.fixture(scope="module")
def vllm_session(smol):
    torch.set_num_threads(2)
    options = EngineOptions(cache_bytes=10**9, engine="vllm", engine_option=("enforce_eager=true",))
    return Session(Job((), str(smol), precision="fp32", engine=options), print)


@pytest.fixture(scope="module")
def our_session(smol):
    return Session(Job((), str(smol), precision="fp32", engine=EngineOptions()), print)


def test_every_kind_of_query_gets_the_same_answer_as_on_our_engine(vllm_session, our_session):
    assert_agree(answer_all(vllm_session.engine, every_kind()), answer_all(our_session.engine, every_kind()))


def test_likelihoods_are_those_of_our_engine(vllm_session, our_session):
    text = prose(0, 150)
    records = [
        *({"context": text, "continuation": f" {prose(seed, 3)}", "logprobs": 2} for seed in range(3)),
        {"context": "One, two, three,", "continuation": " four"},
        {"type": "perplexity", "text": text},
        {"prompt": text, "max_tokens": 2, "prompt_logprobs": 1},
    ]
    job = replace(our_session.job, defaults={"chunk_tokens": 64})
    queries = [request.query for request in our_session.requests(records, job)]
    *scored, written = answer_all(vllm_session.engine, queries)
    *expected_scored, expected_written = answer_all(our_session.engine, queries)
    for answer, expected in zip(scored, expected_scored, strict=True):
        assert answer.loglikelihood == pytest.approx(expected.loglikelihood, abs=1e-3)
        assert (answer.is_greedy, answer.tokens) == (expected.is_greedy, expected.tokens)
    assert scored[3].is_greedy
    for token, expected in zip(written.prompt_logprobs[1:], expected_written.prompt_logprobs[1:], strict=True):
        assert token["logprob"] == pytest.approx(expected["logprob"], abs=1e-3)
        assert token["rank"] == pytest.approx(expected["rank"], abs=1)  # Two rare tokens may be all but tied.
        assert token["top_logprobs"][0]["token"] == expected["top_logprobs"][0]["token"]


def computed_tokens(answers):
    return sum(answer.prompt_tokens - answer.reused_tokens for answer in answers)


def largest_probability_difference(answers, other_answers):
    differences = []
    for answer, other in zip(answers, other_answers, strict=True):
        pairs = zip(answer.probabilities or [], other.probabilities or [], strict=True)
        differences += [abs(probability - other_probability) for probability, other_probability in pairs]
    return max(differences, default=None)


@pytest.mark.parametrize(("workload", "count"), [("fanout", 17), ("docqa", 20), ("choices", 40), ("prompts", 12)])
def test_the_start_of_a_workload_gets_the_same_answers(vllm_session, our_session, workload, count):
    requests = list(vllm_session.requests(generate(workload)))[:count]
    theirs = vllm_session.outcomes(requests)
    ours = our_session.outcomes(requests)

    assert_agree(theirs, ours)
    print(workload, "largest difference:", largest_probability_difference(theirs, ours))
    assert computed_tokens(theirs) <= computed_tokens(ours) + BLOCK_TOKENS * count  # vLLM shares only whole blocks.


def test_a_sample_is_the_same_for_the_same_row_id(vllm_session):
    queries = [ask("Write a poem.", max_tokens=12, temperature=1.0)] * 2  # These get different row ids.
    first_run = [answer.text for answer in answer_all(vllm_session.engine, queries)]
    second_run = [answer.text for answer in answer_all(vllm_session.engine, queries)]
    assert first_run == second_run
    assert first_run[0] != first_run[1]


def write_prompts(job, count, max_tokens):
    job.write([{"id": number, "prompt": prose(number, 9), "max_tokens": max_tokens} for number in range(count)])


def descendants_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_end_of(processes, seconds):
    wait_until(lambda: not any(map(is_alive, processes)), seconds)


def kill_job(process):
    """Kill the job's own process, wait for its descendants to exit by themselves, and return the descendants."""
    descendants = descendants_of(process)
    process.kill()
    wait_for_end_of(descendants, seconds=5)
    return descendants


def kill_after_new_rows(job, flags):
    num_rows_before = len(job.plain_rows())
    process = job.start(*flags, "--max-batch", 1, env=TWO_THREADS)
    wait_until(lambda: len(job.plain_rows()) > num_rows_before, seconds=300)
    kill_job(process)


def test_a_killed_job_finishes_on_the_other_engine(tmp_path, smol):
    job = JobFolder(tmp_path, smol)
    write_prompts(job, count=60, max_tokens=8)
    kill_after_new_rows(job, SMALL_FP32_VLLM)
    assert len(job.plain_rows()) < 60
    kill_after_new_rows(job, ["--precision", "fp32"])
    assert len(job.plain_rows()) < 60

    summary = job.run(*SMALL_FP32_VLLM, env=TWO_THREADS)

    assert summary["skipped"] > 0
    assert "because of: " in job.log  # This is from the notice that new rows may differ from old ones in rounding.
    job.assert_complete(60)
    assert len({row["fingerprint"] for row in job.plain_rows()}) == 2  # Each engine has its own fingerprint.


def stored_token_ids(job):
    return {key: row["token_ids"] for key, row in job.rows().items()}


def test_two_ranks_match_our_engine_recover_from_a_killed_rank_and_clean_up(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=128, num_attention_heads=2, intermediate_size=128)
    job = JobFolder(tmp_path, model)
    write_prompts(job, count=200, max_tokens=20)
    shared_memory_before = set(Path("/dev/shm").iterdir())
    process = job.start(*SMALL_FP32_VLLM, "--devices", "cpu", "--gpus-per-worker", 2, "--max-batch", 2, env=TWO_THREADS)
    wait_until(lambda: job.plain_rows() or process.poll(), seconds=300)

    # Killing one rank ends the whole worker. vLLM puts "Worker_TP" in the title of a rank's process.
    first_worker_processes = descendants_of(process)
    ranks = [member for member in first_worker_processes if "Worker_TP" in " ".join(member.cmdline())]
    assert len(ranks) == 2
    os.kill(ranks[1].pid, signal.SIGKILL)
    wait_for_end_of(first_worker_processes, seconds=60)

    # Another worker takes its place, and leaves no process or shared memory behind when the job is killed.
    num_rows_before = len(job.plain_rows())
    wait_until(lambda: len(job.plain_rows()) > num_rows_before + 60 or process.poll() is not None, seconds=300)
    second_worker_processes = kill_job(process)
    _, log = process.communicate()
    assert "starting another" in log
    assert len(second_worker_processes) > 2
    assert set(Path("/dev/shm").iterdir()) <= shared_memory_before

    # The rows that vLLM finished must match those of a complete run on our own engine.
    vllm_answers = stored_token_ids(job)
    job.output = tmp_path / "own"
    job.run("--precision", "fp32", "--output", job.output, env=TWO_THREADS)
    assert vllm_answers.items() <= stored_token_ids(job).items()


def test_two_workers_start_side_by_side(tmp_path, smol):
    job = JobFolder(tmp_path, smol)
    write_prompts(job, count=16, max_tokens=2)
    job.run(*EAGER_VLLM, "--workers", 2, env=TWO_THREADS)
    job.assert_complete(16)
    assert "starting another" not in job.log
