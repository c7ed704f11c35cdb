"""Whatever happens on the way, a job ends as an undisturbed one does."""

import multiprocessing
import random
import shutil

import pytest

import batchrun
from tests.support import doomed
from tests.support.cases import quick
from tests.support.command import JobFolder, warm_client

ROUNDS = 10
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "tests.support.doomed"])


def together(job, *commands):
    """Runs (arguments, instant of the kill) side by side, and returns their exit statuses."""
    log, client = job.manifest.with_name("log"), warm_client("stand-ins")
    processes = [PROCESSES.Process(target=doomed.run, args=(client, arguments, log, at)) for arguments, at in commands]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    job.log = log.read_text()
    return [process.exitcode for process in processes]


def edit(records, chance):
    for _ in range(chance.choice([0, 3, 12])):
        key, kind, text = chance.randrange(40), chance.random(), str(chance.randrange(3))
        if kind < 0.2 and len(records) > 5:
            records.pop(key, None)
        elif kind < 0.4 and isinstance(records.get(key), dict):
            records[key] = records[key] | {"team": text}
        elif kind < 0.5:
            records[key] = chance.choice(['{"torn', {"id": key, "prompt": 5}])
        elif kind < 0.7:
            questions = [{"id": n, "question": text * n} for n in range(1, chance.randint(2, 5))]
            records[key] = {"id": key, "document": "d", "questions": questions, "team": "1"}
        else:
            records[key] = {"id": key, "prompt": text}


def essence(rows):
    columns = ("id", "question_id", "text", "error", "metadata", "request_hash", "fingerprint")
    return sorted(repr([row[name] for name in columns]) for row in rows)


@pytest.mark.parametrize("seed", quick(1, range(20)))
def test_kills_edits_and_double_runs_change_nothing_in_the_end(quick_job, tmp_path, seed):
    chance, job = random.Random(seed), quick_job
    records = {key: {"id": key, "prompt": "p", "team": str(key % 5)} for key in range(25)}
    records["anchor"] = {"id": "anchor", "prompt": "p", "team": "0"}
    kills = 0

    def shard(index, count, *flags):
        workers = chance.choice([1, 1, 2])
        return job.arguments("--allow-errors", f"--shard={index}/{count}", f"--workers={workers}", *flags)

    def grouping():
        return chance.choice([[], [], ["--shard-by=team"]])

    for number in range(ROUNDS):
        edit(records, chance)
        job.write(records.values())
        stored_before = set(job.rows()) if job.plain_rows() else set()
        count = chance.choice([1, 1, 2, 3])
        commands = [shard(chance.randrange(count), count, *grouping()) for _ in range(chance.choice([1, 2]))]
        if number and chance.random() < 0.3:
            commands[0] = ["compact", "--output", job.output]
        statuses = together(job, *((each, chance.randrange(chance.choice([20, 70, 150]))) for each in commands))
        kills += statuses.count(-9)
        assert set(statuses) <= {0, -9} or "meanwhile" in job.log or "compact when" in job.log, job.log
        assert {key for key in stored_before if not key[0].startswith("!")} <= set(job.rows() if stored_before else ())
        if job.succeeded:
            assert len(job.plain_rows()) == len(batchrun.read_results(job.output))
        job.manifest.with_name("log").unlink()

        edit(records, chance)
        job.write(records.values())
        count, flags = chance.choice([1, 2, 3]), grouping()
        finishers = [(shard(index, count, "--prune", *flags), None) for index in range(count)]
        (tmp_path / str(number)).mkdir()
        undisturbed = JobFolder(tmp_path / str(number), job.model)
        undisturbed.write(records.values())
        assert set(together(job, *finishers, (undisturbed.arguments("--allow-errors"), None))) == {0}, job.log
        assert job.succeeded, job.log
        assert essence(job.plain_rows()) == essence(undisturbed.plain_rows())
    assert kills


@pytest.mark.parametrize(("count", "stride"), quick(1, [(40, 7), (100, 1)]))
@pytest.mark.slow
def test_compact_survives_a_kill_at_every_step(quick_job, count, stride):
    job = quick_job
    job.write([{"id": key, "prompt": "p"} for key in range(count)])
    for limit in range(6, count, count // 7 + 1):  # Each run adds a part at least.
        together(job, (job.arguments("--limit", limit), None))
    together(job, (job.arguments(), None))
    original, expected, files = job.output, job.rows(), len(list(job.output.glob("*.arrow")))
    for killed_at in range(0, 999, stride):
        job.output = job.output.with_name(f"copy-{killed_at}")
        shutil.copytree(original, job.output)
        (status,) = together(job, (["compact", "--output", job.output], killed_at))
        assert job.rows() == expected and (not job.succeeded or len(job.plain_rows()) == count)
        assert together(job, (["compact", "--output", job.output], None)) == [0]
        job.assert_complete(count)
        assert job.rows() == expected and len(list(job.output.glob("*.arrow"))) < files / 2
        if status == 0:
            break
    assert killed_at > 20
