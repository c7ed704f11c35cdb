"""Tests that a job ends with the same rows as a fresh run, despite kills, manifest edits and concurrent runs.

A "doomed" command kills itself just before or after a chosen disk operation (see tests/support/doomed.py). A "rival" is
another command that runs on the same output folder at the same time. A "part" is one of that folder's Arrow files.
`job.rows()` has the latest version of each row, and `job.plain_rows()` has every stored row, including duplicates.
"""

import multiprocessing
import random
import shutil
import signal
from typing import NamedTuple

import pytest

import batchrun
from tests.support import doomed
from tests.support.cases import slow_after
from tests.support.command import JobFolder, warm_client

ROUNDS = 10
KILLED = -signal.SIGKILL
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "tests.support.doomed"])


class Command(NamedTuple):
    arguments: list
    # The kill points before and after each disk operation are numbered from 0. None means that there is no kill.
    killed_at: int | None = None


class ProcessResult(NamedTuple):
    status: int
    log: str


def run_together(job, commands):
    """Run the commands concurrently, and return the exit status and log of each."""
    client = warm_client("stand-ins")  # This command quickly starts a worker that needs no model.
    logs = [job.manifest.with_name(f"log-{number}") for number in range(len(commands))]
    processes = []
    for command, log in zip(commands, logs, strict=True):
        process = PROCESSES.Process(target=doomed.run, args=(client, command.arguments, log, command.killed_at))
        process.start()
        processes.append(process)
    for process in processes:
        process.join()
    return [ProcessResult(process.exitcode, log.read_text()) for process, log in zip(processes, logs, strict=True)]


def run_to_success(job, *argument_lists):
    """Run the commands concurrently with no kill, and assert that all succeed."""
    for result in run_together(job, [Command(arguments) for arguments in argument_lists]):
        assert result.status == 0, result.log


def compact_arguments(job):
    return ["compact", "--output", job.output]


def assert_ended_properly(job, command, result, has_rival):
    """Assert that the command succeeded or was killed, or else stopped with a message about its rival."""
    assert "Traceback" not in result.log, result.log
    if result.status in (0, KILLED):
        return
    assert has_rival, result.log
    last_line = result.log.splitlines()[-1]
    if result.status == batchrun.Refusal.exit_status:
        assert command.arguments == compact_arguments(job), result.log
        assert last_line.endswith(f"seems to be writing to {job.output}; compact when it has ended"), result.log
    else:
        assert result.status == batchrun.JobError.exit_status, result.log
        assert f"another process changed {job.output} meanwhile; nothing is lost" in last_line, result.log


def edit_at_random(records, rng):
    """Delete, relabel, break, replace or add some of the records, in place."""
    for _ in range(rng.choice([0, 3, 12])):
        record_id = rng.randrange(40)
        draw = rng.random()
        text = str(rng.randrange(3))
        if draw < 0.2 and len(records) > 5:  # Delete the record, unless few are left.
            records.pop(record_id, None)
        elif draw < 0.4 and isinstance(records.get(record_id), dict):  # Change only its metadata.
            records[record_id] = records[record_id] | {"team": text}
        elif draw < 0.5:  # Make it invalid JSON, or give it a prompt of the wrong type.
            records[record_id] = rng.choice(['{"torn', {"id": record_id, "prompt": 5}])
        elif draw < 0.7:  # Make it a document with questions.
            questions = [{"id": number, "question": text * number} for number in range(1, rng.randint(2, 5))]
            records[record_id] = {"id": record_id, "document": "d", "questions": questions, "team": "1"}
        else:
            records[record_id] = {"id": record_id, "prompt": text}


def random_shard_by_flags(rng):
    return rng.choice([[], [], ["--shard-by=team"]])


def shard_arguments(job, rng, shard, flags):
    num_workers = rng.choice([1, 1, 2])
    return job.arguments("--allow-errors", f"--shard={shard}", f"--workers={num_workers}", *flags)


def random_doomed_commands(job, rng, may_compact):
    """Return one or two commands, each with a random kill point. A command may finish before reaching it."""
    num_shards = rng.choice([1, 1, 2, 3])
    argument_lists = []
    for _ in range(rng.choice([1, 2])):
        shard = f"{rng.randrange(num_shards)}/{num_shards}"
        argument_lists.append(shard_arguments(job, rng, shard, random_shard_by_flags(rng)))
    if may_compact and rng.random() < 0.3:
        argument_lists[0] = compact_arguments(job)

    commands = []
    for arguments in argument_lists:
        kill_point_limit = rng.choice([20, 70, 150])
        commands.append(Command(arguments, killed_at=rng.randrange(kill_point_limit)))
    return commands


def disturb(job, rng, may_compact):
    """Run doomed commands, assert that no stored row is lost, and return the number that were killed."""
    keys_before = set(job.rows()) if job.plain_rows() else set()
    commands = random_doomed_commands(job, rng, may_compact)
    results = run_together(job, commands)
    for command, result in zip(commands, results, strict=True):
        assert_ended_properly(job, command, result, has_rival=len(commands) > 1)

    if keys_before:
        # An unreadable line gets an error row whose id starts with "!". That row is deleted once the line is gone.
        required_keys = {(row_id, question_id) for row_id, question_id in keys_before if not row_id.startswith("!")}
        assert required_keys <= job.rows().keys()
    if job.succeeded:  # An output that is marked complete must store each row only once.
        assert len(job.plain_rows()) == len(batchrun.read_results(job.output))
    return sum(result.status == KILLED for result in results)


def finish_and_compare(job, undisturbed, rng):
    """Run all shards of the job to completion, and assert that its rows equal those of a fresh run."""
    num_shards = rng.choice([1, 2, 3])
    flags = ["--prune", *random_shard_by_flags(rng)]
    shards = [shard_arguments(job, rng, f"{index}/{num_shards}", flags) for index in range(num_shards)]
    run_to_success(job, *shards, undisturbed.arguments("--allow-errors"))
    assert job.succeeded
    assert comparable_rows(job) == comparable_rows(undisturbed)


def comparable_rows(job):
    """Return the rows in sorted order, leaving out the timestamps and versions that differ between runs."""
    columns = ("id", "question_id", "text", "error", "metadata", "request_hash", "fingerprint")
    return sorted(repr([row[name] for name in columns]) for row in job.plain_rows())


@pytest.mark.parametrize("seed", slow_after(1, range(20)))
def test_kills_edits_and_double_runs_change_nothing_in_the_end(quick_job, tmp_path, seed):
    rng = random.Random(seed)
    records = {number: {"id": number, "prompt": "p", "team": str(number % 5)} for number in range(25)}
    records["anchor"] = {"id": "anchor", "prompt": "p", "team": "0"}  # Edits use only integer keys, so this stays.
    num_kills = 0
    for round_number in range(ROUNDS):
        edit_at_random(records, rng)
        quick_job.write(records.values())
        num_kills += disturb(quick_job, rng, may_compact=round_number > 0)

        edit_at_random(records, rng)
        quick_job.write(records.values())
        fresh_folder = tmp_path / str(round_number)
        fresh_folder.mkdir()
        undisturbed = JobFolder(fresh_folder, quick_job.model)
        undisturbed.write(records.values())
        finish_and_compare(quick_job, undisturbed, rng)
    assert num_kills > 0


def count_parts(job):
    return len(list(job.output.glob("*.arrow")))


@pytest.mark.parametrize(("num_rows", "stride"), slow_after(1, [(40, 7), (100, 1)]))
@pytest.mark.slow
def test_compact_survives_a_kill_at_every_step(quick_job, num_rows, stride):
    job = quick_job
    job.write([{"id": number, "prompt": "p"} for number in range(num_rows)])
    # Build the output in about seven runs. Each adds at least one part, so there are many parts to merge.
    for limit in range(6, num_rows, num_rows // 7 + 1):
        run_to_success(job, job.arguments("--limit", limit))
    run_to_success(job, job.arguments())
    original = job.output
    expected_rows = job.rows()
    num_parts = count_parts(job)

    for killed_at in range(0, 999, stride):  # 999 is only an upper bound: the loop ends at the `break`.
        job.output = shutil.copytree(original, original.with_name(f"copy-{killed_at}"))
        (result,) = run_together(job, [Command(compact_arguments(job), killed_at)])
        assert result.status in (0, KILLED), result.log
        assert job.rows() == expected_rows
        if job.succeeded:
            assert len(job.plain_rows()) == num_rows

        run_to_success(job, compact_arguments(job))
        job.assert_complete(num_rows)
        assert job.rows() == expected_rows
        assert count_parts(job) < num_parts / 2
        if result.status == 0:  # Compaction finished before this kill point, so there are no later ones to try.
            break
    assert killed_at > 20  # Make sure that the loop covered a reasonable range of kill points.
