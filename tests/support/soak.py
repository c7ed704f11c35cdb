"""Runs small jobs through seeded faults, and checks after each round that no row is lost, repeated or stale.

Each command is a forked process that a real SIGKILL can end. Its worker is a stand-in within that process.

scripts/soak runs this for a long time, and one slow test runs it briefly. A "part" is one of an output's Arrow files.
"""

import argparse
import errno
import hashlib
import json
import mmap
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import batchrun
from batchrun.cli.main import main
from batchrun.core.requests import Answer
from batchrun.io import compact, writer
from batchrun.jobs import console, run  # noqa: F401  `run` is imported here so that each fork need not import it.
from batchrun.jobs.workers import batching, pool
from batchrun.jobs.workers.protocol import Hello, Load, Ready, Report
from benchmarks.stand_in import save_empty_model

# The probability with which each fault is planned for a command.
FAULT_PROBABILITIES = {
    "kill": 0.7,
    "full disk": 0.25,
    "failed rename": 0.25,
    "stale listing": 0.5,
    "deleted state": 0.05,
}
FAULTS = list(FAULT_PROBABILITIES)
FILE_OPERATIONS = ("fsync", "replace", "link", "rename", "unlink", "mkdir")
ROUNDS_PER_JOB = 12
ROUNDS_BETWEEN_FINISHES = 6  # After every sixth round, the job is run to completion without faults.
EXPECTED_STATUSES = {0, 1, 2, -signal.SIGKILL}  # Success, a failure with a message, a refusal, or our own kill.
CRASH_STATUS = 99  # A forked command exits with this status if it ends in any other way than SystemExit.
INVALID_PROMPT = 5  # A prompt must be a string, so a request with this one becomes an error row.


class Command(NamedTuple):
    arguments: list
    faults: dict  # This maps each planned fault to the earliest instant at which it can happen. See `FaultInjector`.


def answer_to(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class InlineWorker:
    """Takes the place of a worker process, and answers each request at once with a hash of its text."""

    def __init__(self, assignment, events):
        self.events = events
        events.put((self, Hello("fp32")))

    def send(self, message):
        if isinstance(message, Load):
            self.events.put((self, Ready({"device": "soak"}, notices=[])))
            return
        answers = []
        for request_id, _, query in message.submissions():
            text = answer_to(query.prompt or query.question)
            answer = Answer(
                prompt_tokens=1, reused_tokens=0, executed_layers=1, execution="cached", generated_tokens=1, text=text
            )
            answers.append((request_id, answer))
        self.events.put((self, Report.of_step(answers, wants_batch=True, notices=[])))

    def kill(self):
        pass

    def wait(self, seconds):
        return "ended"

    def has_worked(self):
        return True


class FaultInjector:
    """Makes this process's file operations fail as planned.

    Time is a counter of "instants", which goes up by one before and after every file operation. Each planned fault
    "strikes" (is injected) at most once, at the first suitable operation after the counter reaches its instant.
    """

    def __init__(self, faults, strike_counts, output, seed):
        self.pending_faults = faults
        self.strike_counts = strike_counts  # This shared array has one counter for each entry of FAULTS.
        self.output = output
        self.rng = random.Random(seed)
        self.instant = 0
        self.first_listing = None
        self.real_listdir = os.listdir

    def install(self):
        for name in FILE_OPERATIONS:
            setattr(os, name, self.with_faults(name, getattr(os, name)))
        os.listdir = self.listdir

    def with_faults(self, name, real_operation):
        def operation(*arguments, **keywords):
            self.pass_instant(name)
            real_operation(*arguments, **keywords)
            self.pass_instant(name)

        return operation

    def pass_instant(self, operation_name):
        self.instant += 1
        if self.strikes("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if operation_name in ("fsync", "mkdir") and self.strikes("full disk"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Over a network, a rename may report a failure even though it has happened.
        if operation_name in ("replace", "rename") and self.strikes("failed rename"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if operation_name == "replace" and self.strikes("deleted state"):
            shutil.rmtree(self.output / "_batchrun", ignore_errors=True)

    def listdir(self, path):
        """List a folder like `os.listdir`, but return a stale listing of the output folder when that fault strikes.

        The stale listing is the first one that this process saw. If nothing has changed since then, it is the current
        one without its last one or two names.
        """
        names = self.real_listdir(path)
        is_output_with_parts = Path(path) == self.output and any(name.endswith(".arrow") for name in names)
        if not is_output_with_parts:
            return names
        if self.first_listing is None:
            self.first_listing = names
        if not self.strikes("stale listing"):
            return names
        if self.first_listing != names:
            return self.first_listing
        num_hidden = self.rng.randint(1, 2)
        return sorted(names)[:-num_hidden]

    def strikes(self, fault):
        """Return whether the fault is due, and if so count it as having struck."""
        if fault not in self.pending_faults or self.instant < self.pending_faults[fault]:
            return False
        del self.pending_faults[fault]
        self.strike_counts[FAULTS.index(fault)] += 1
        return True


def use_tiny_batches_and_inline_workers():
    """Make even a job of twenty rows write and merge many parts, and run its workers inside this process."""
    writer.FLUSH_SECONDS = 0
    writer.PART_BYTES = 4000
    compact.MERGED_BYTES = 200_000
    batching.BATCH_REQUESTS = 5
    pool.WorkerProcess = InlineWorker


def shared_counters(num_processes):
    """Return zeros of shape (processes, faults), in shared memory, so that a killed child's counts survive."""
    memory = mmap.mmap(-1, num_processes * len(FAULTS) * np.dtype(np.int64).itemsize)
    return np.frombuffer(memory, np.int64).reshape(num_processes, len(FAULTS))


class Soak:
    """One job that goes through many rounds. A round may edit the manifest, then runs with faults and checks the rows.

    For those checks, each row is reduced to a key, (id, question id), and a content, (text, metadata).
    """

    def __init__(self, folder, seed):
        self.rng = random.Random(seed)
        self.fault_counts = Counter()  # Manifest edits, concurrent runs and compactions also count as faults here.
        self.manifest = folder / "jobs.jsonl"
        self.output = folder / "jobs.results"
        self.log = folder / "log"
        model = save_empty_model(folder / "model")
        self.job_arguments = ["--manifest", self.manifest, "--model", model, "--allow-errors"]
        self.records = {key: {"id": key, "prompt": "p", "team": str(key % 5)} for key in range(20)}

    def run(self):
        for round_number in range(1, ROUNDS_PER_JOB + 1):
            if round_number == 1 or self.rng.random() < 0.6:
                self.edit_manifest()
            self.run_with_faults()
            if round_number % ROUNDS_BETWEEN_FINISHES == 0:
                self.finish_without_faults()

    def edit_manifest(self):
        num_edits = self.rng.choice([1, 3, 12])
        for _ in range(num_edits):
            self.edit_record(self.rng.randrange(1, 30))
        self.manifest.write_text("".join(json.dumps(record) + "\n" for record in self.records.values()))
        self.fault_counts["edit"] += 1

    def edit_record(self, key):
        """Delete the record, change its metadata, make it invalid, or give it new questions or a new prompt."""
        draw = self.rng.random()
        text = str(self.rng.randrange(3))
        if draw < 0.2:
            self.records.pop(key, None)
        elif draw < 0.4 and key in self.records:
            self.records[key] = self.records[key] | {"team": text}
        elif draw < 0.5:
            self.records[key] = {"id": key, "prompt": INVALID_PROMPT}
        elif draw < 0.7:
            num_questions = self.rng.randint(1, 4)
            questions = [{"id": number, "question": text * number} for number in range(1, num_questions + 1)]
            self.records[key] = {"id": key, "document": "d", "questions": questions, "team": "1"}
        else:
            self.records[key] = {"id": key, "prompt": text}

    def run_with_faults(self):
        rows_before = dict(self.current_rows())
        num_commands = self.rng.choice([1, 2])
        commands = [Command(self.random_arguments(), self.random_faults()) for _ in range(num_commands)]
        self.fault_counts["rival run"] += num_commands - 1  # A rival runs on the same output at the same time.
        assert set(self.run_together(commands)) <= EXPECTED_STATUSES
        self.check(rows_before)

    def finish_without_faults(self):
        rows_before = dict(self.current_rows())
        num_shards = self.rng.choice([1, 2])
        commands = [
            Command([*self.job_arguments, "--prune", f"--shard={index}/{num_shards}"], faults={})
            for index in range(num_shards)
        ]
        assert set(self.run_together(commands)) == {0}
        assert (self.output / "_SUCCESS").exists()
        self.check(rows_before)
        assert sorted(self.rows_in_parts(), key=str) == sorted(self.expected_rows().items(), key=str)

    def random_arguments(self):
        """Return the command-line arguments to run a random shard, or sometimes to compact the output."""
        num_shards = self.rng.choice([1, 1, 2, 3])
        arguments = [*self.job_arguments, f"--shard={self.rng.randrange(num_shards)}/{num_shards}"]
        for flag in ("--shard-by=team", "--prune"):
            if self.rng.random() < 0.3:
                arguments.append(flag)
        if self.output.exists() and self.rng.random() < 0.2:
            self.fault_counts["compaction"] += 1
            return ["compact", "--output", self.output]
        return arguments

    def random_faults(self):
        """Return a random set of faults, each mapped to the earliest instant at which it can strike."""
        num_instants = self.rng.choice([40, 120, 300])
        faults = {}
        for fault, probability in FAULT_PROBABILITIES.items():
            if self.rng.random() < probability:
                faults[fault] = self.rng.randrange(num_instants)
        if "stale listing" in faults:
            # A command lists its output only a few times, so a fault planned for a late instant would seldom strike.
            faults["stale listing"] //= 3
        return faults

    def run_together(self, commands):
        """Run the commands side by side, and return their exit statuses."""
        strike_counts = shared_counters(len(commands))
        self.log.write_text("")
        pids = [self.start(command, counts) for command, counts in zip(commands, strike_counts, strict=True)]
        statuses = []
        for pid in pids:
            _, wait_status = os.waitpid(pid, 0)
            statuses.append(os.waitstatus_to_exitcode(wait_status))
        total_strikes = strike_counts.sum(axis=0).tolist()
        self.fault_counts.update(dict(zip(FAULTS, total_strikes, strict=True)))
        return statuses

    def start(self, command, strike_counts):
        """Fork a process that runs the command, and return its process id."""
        seed = self.rng.random()
        pid = os.fork()
        if pid:
            return pid
        try:
            sys.stderr = self.log.open("a", buffering=1)
            sys.argv[1:] = [str(argument) for argument in command.arguments]
            use_tiny_batches_and_inline_workers()
            FaultInjector(command.faults, strike_counts, self.output, seed).install()
            main()
        except SystemExit as exit_request:
            os._exit(exit_request.code)
        finally:
            os._exit(CRASH_STATUS)

    def check(self, rows_before):
        """Assert that no row was lost or went stale, and that an output which is marked complete really is."""
        expected = self.expected_rows()
        rows = dict(self.current_rows())
        still_wanted = rows_before.keys() & expected.keys()
        assert still_wanted <= rows.keys(), "a row was lost"
        for key, content in rows_before.items():
            if expected.get(key) == content:
                assert rows[key] == content, "a row went stale"

        success_file = self.output / "_SUCCESS"
        if not success_file.exists():
            return
        assert len(self.rows_in_parts()) == len(rows), "a row is repeated"
        success = json.loads(success_file.read_text())
        is_for_current_manifest = success["manifest_sha256"] == hashlib.sha256(self.manifest.read_bytes()).hexdigest()
        if is_for_current_manifest:
            assert expected.items() <= rows.items(), "a stale job is marked complete"

    def expected_rows(self):
        """Return the content that each row should have for the current manifest, by key."""
        rows = {}
        for record in self.records.values():
            metadata = {"team": record["team"]} if "team" in record else {}
            if "questions" in record:
                texts = {str(question["id"]): question["question"] for question in record["questions"]}
            else:
                texts = {None: record["prompt"]}
            for question_id, text in texts.items():
                answer = None if text == INVALID_PROMPT else answer_to(text)
                rows[str(record["id"]), question_id] = (answer, metadata)
        return rows

    def current_rows(self):
        """Return the rows as batchrun's own reader gives them."""
        # Reading the parts also checks that each one is a valid Arrow file.
        parts = [read_part(path) for path in self.output.glob("*.arrow")]
        if not parts:
            return []
        return keys_and_contents(batchrun.read_results(self.output))

    def rows_in_parts(self):
        """Return the rows as a plain Arrow reader sees them. The same key may appear more than once."""
        rows = []
        for path in self.output.glob("*.arrow"):
            rows.extend(keys_and_contents(read_part(path)))
        return rows


def read_part(path):
    return pa.ipc.open_file(path.read_bytes()).read_all()


def keys_and_contents(table):
    pairs = []
    for row in table.select(["id", "question_id", "text", "metadata"]).to_pylist():
        key = (row["id"], row["question_id"])
        content = (row["text"], json.loads(row["metadata"]))
        pairs.append((key, content))
    return pairs


def soak_one_job(seed, scratch=None):
    """Take one job through all its rounds, and return how often each fault struck."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        soak = Soak(Path(folder), seed)
        try:
            soak.run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}\n{soak.log.read_text()}") from error
        return soak.fault_counts


def soak_many_jobs(num_faults, first_seed, num_processes):
    """Soak one job for each seed in turn, until `num_faults` faults have struck, and print their counts."""
    writer.PartWriter.warm_up()
    console.say("soaking")
    seeds = range(first_seed, first_seed + num_faults)  # Every job counts at least one fault, so these are enough.
    totals = Counter()
    with multiprocessing.get_context("fork").Pool(num_processes) as processes:
        for num_jobs, fault_counts in enumerate(processes.imap(soak_one_job, seeds), 1):
            totals += fault_counts
            if totals.total() >= num_faults:
                print(f"{num_jobs:,} jobs survived {totals.total():,} faults:", json.dumps(totals))
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    soak_many_jobs(options.faults, options.first_seed, options.processes)
