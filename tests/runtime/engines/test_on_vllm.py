"""--engine vllm on the real thing, against our own engine."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from batchrun.core.settings.table import EngineOptions
from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from benchmarks.measure import WORKLOADS, records_of
from tests.support.command import JobFolder, wait_until
from tests.support.engines import answer_all, ask
from tests.support.models import prose, save_model
from tests.support.vllm_cases import assert_agree, every_kind

pytestmark = pytest.mark.vllm

EAGER = ("--engine", "vllm", "--engine-option", "enforce_eager=true", "--cache-size", "300MB", "--precision", "fp32")
THREADS = {"OMP_NUM_THREADS": "2"}


@pytest.fixture(scope="module")
def sessions(smol):
    torch.set_num_threads(2)
    options = EngineOptions(cache_bytes=10**9, engine="vllm", engine_option=("enforce_eager=true",))
    return [Session(Job((), str(smol), precision="fp32", engine=x), print) for x in (options, EngineOptions())]


def test_every_kind_gets_our_own_engines_answer(sessions):
    assert_agree(*(answer_all(each.engine, every_kind()) for each in sessions))


@pytest.mark.parametrize(("workload", "count"), [*zip(WORKLOADS, (17, 20, 40, 12), strict=True)])
def test_a_cut_of_a_workload_gets_our_own_engines_answers(sessions, workload, count):
    requests = list(sessions[0].requests(records_of(workload)))[:count]
    theirs, ours = (each.outcomes(requests) for each in sessions)
    assert_agree(theirs, ours)
    pairs = [zip(x.probabilities or [], y.probabilities or [], strict=True) for x, y in zip(theirs, ours, strict=True)]
    print(workload, "largest difference:", max((abs(x - y) for each in pairs for x, y in each), default=None))
    computed = [sum(x.prompt_tokens - x.reused_tokens for x in each) for each in (theirs, ours)]
    assert computed[0] <= computed[1] + 32 * count  # Only whole blocks are shared.


def test_a_sample_is_the_same_for_the_same_key(sessions):
    queries = [ask("Write a poem.", max_tokens=12, temperature=1.0)] * 2
    first, second = ([each.text for each in answer_all(sessions[0].engine, queries)] for _ in range(2))
    assert first == second and first[0] != first[1]


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def have_ended(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


def test_a_killed_job_finishes_on_the_other_engine(tmp_path, smol):
    job = JobFolder(tmp_path, smol)
    job.write([{"id": at, "prompt": prose(at, 9), "max_tokens": 8} for at in range(60)])
    for flags in (EAGER, ("--precision", "fp32")):
        before, process = len(job.plain_rows()), job.start(*flags, "--max-batch", 1, env=THREADS)
        wait_until(lambda before=before: len(job.plain_rows()) > before, 300)
        family = family_of(process)
        process.kill()
        wait_until(lambda family=family: have_ended(family), 5)
        assert len(job.plain_rows()) < 60
    assert job.run(*EAGER, env=THREADS)["skipped"] > 0 and "because of: " in job.log
    job.assert_complete(60)
    assert len({row["fingerprint"] for row in job.plain_rows()}) == 2


def test_two_ranks_agree_with_our_engine_survive_a_loss_and_leave_nothing(tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128}
    job, shared = JobFolder(tmp_path, save_model(tmp_path / "model", **shape)), set(Path("/dev/shm").iterdir())
    job.write([{"id": at, "prompt": prose(at, 9), "max_tokens": 20} for at in range(200)])
    process = job.start(*EAGER, "--devices", "cpu", "--gpus-per-worker", 2, "--max-batch", 2, env=THREADS)
    wait_until(lambda: job.plain_rows() or process.poll(), 300)
    family = family_of(process)
    ranks = [each for each in family if "Worker_TP" in " ".join(each.cmdline())]
    assert len(ranks) == 2
    os.kill(ranks[1].pid, signal.SIGKILL)
    wait_until(lambda: have_ended(family), 60)
    stored = len(job.plain_rows())
    wait_until(lambda: len(job.plain_rows()) > stored + 60 or process.poll() is not None, 300)
    family = family_of(process)
    process.kill()
    wait_until(lambda: have_ended(family), 5)
    assert "starting another" in process.communicate()[1] and len(family) > 2
    assert set(Path("/dev/shm").iterdir()) <= shared

    found = {key: row["token_ids"] for key, row in job.rows().items()}
    job.run("--precision", "fp32", "--output", tmp_path / "own", env=THREADS)
    job.output = tmp_path / "own"
    assert found.items() <= {key: row["token_ids"] for key, row in job.rows().items()}.items()


def test_two_workers_start_side_by_side(tmp_path, smol):
    job = JobFolder(tmp_path, smol)
    job.write([{"id": at, "prompt": prose(at, 9), "max_tokens": 2} for at in range(16)])
    job.run(*EAGER[:4], "--workers", 2, env=THREADS)
    job.assert_complete(16)
    assert "starting another" not in job.log
