"""Runs small jobs through seeded faults, and checks after each round that no row is lost, repeated or stale.

Each command is a forked process that a real SIGKILL can end. Its worker is a stand-in within that process.
"""

import argparse
import contextlib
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

import numpy as np
import pyarrow as pa

import batchrun
from batchrun.cli.main import main
from batchrun.core.requests import Answer
from batchrun.io import compact, writer
from batchrun.jobs import console, run  # noqa: F401  Once, before the forks.
from batchrun.jobs.workers import batching, pool
from batchrun.jobs.workers.protocol import Hello, Load, Ready, Report
from benchmarks.stand_in import save_empty_model

INJECTED = ["kill", "full disk", "failed rename", "stale listing", "deleted state"]
FILE_OPERATIONS = ("fsync", "replace", "link", "rename", "unlink", "mkdir")
ROUNDS = 12  # Of one job.


def answer_to(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class InlineWorker:
    def __init__(self, assignment, events):
        self.events = events
        events.put((self, Hello("fp32")))

    def send(self, message):
        if isinstance(message, Load):
            return self.events.put((self, Ready({"device": "soak"}, [])))
        answers = [
            (at, Answer(1, 0, 1, "cached", 1, answer_to(x.prompt or x.question))) for at, _, x in message.submissions()
        ]
        self.events.put((self, Report(answers, True, [])))

    def kill(self):
        pass

    def wait(self, seconds):
        return "ended"

    def has_worked(self):
        return True


def inject(faults, counts, output, seed):
    """`faults` has the instant of each: one passes before and after every operation on a file."""
    now, listings, chance, listdir = 0, [], random.Random(seed), os.listdir

    def strikes(kind):
        if is_due := faults.get(kind, np.inf) <= now:
            del faults[kind]
            counts[INJECTED.index(kind)] += 1
        return is_due

    def instant(name):
        nonlocal now
        now += 1
        if strikes("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if name in ("fsync", "mkdir") and strikes("full disk"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if name in ("replace", "rename") and strikes("failed rename"):  # Over a network, also one that has happened.
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if name == "replace" and strikes("deleted state"):
            shutil.rmtree(output / "_batchrun", ignore_errors=True)

    def guarded(name, call):
        def operation(*arguments, **named):
            instant(name)
            call(*arguments, **named)
            instant(name)

        return operation

    def listing(path):
        names = listdir(path)
        if Path(path) != output or not any(each.endswith(".arrow") for each in names):
            return names
        listings.append(names)
        if not strikes("stale listing"):
            return names
        return listings[0] if listings[0] != names else sorted(names)[: -chance.randint(1, 2)]

    for name in FILE_OPERATIONS:
        setattr(os, name, guarded(name, getattr(os, name)))
    os.listdir = listing


class Soak:
    def __init__(self, folder, seed):
        self.chance, self.faults = random.Random(seed), Counter()
        self.manifest, self.output, self.log = folder / "jobs.jsonl", folder / "jobs.results", folder / "log"
        self.job = ["--manifest", self.manifest, "--model", save_empty_model(folder / "model"), "--allow-errors"]
        self.records = {key: {"id": key, "prompt": "p", "team": str(key % 5)} for key in range(20)}

    def together(self, *commands):
        """Runs (arguments, faults) side by side, and returns their exit statuses."""
        counts = np.frombuffer(mmap.mmap(-1, 4096), np.int64).reshape(-1, 8)
        self.log.write_text("")
        children = [self.start(*each, own) for each, own in zip(commands, counts, strict=False)]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children]
        self.faults.update(dict(zip(INJECTED, counts.sum(0).tolist(), strict=False)))
        return statuses

    def start(self, arguments, faults, counts):
        seed = self.chance.random()
        if child := os.fork():
            return child
        try:
            sys.stderr = self.log.open("a", buffering=1)
            writer.FLUSH_SECONDS, writer.PART_BYTES, compact.MERGED_BYTES, batching.BATCH_REQUESTS = 0, 4000, 200_000, 5
            pool.WorkerProcess, sys.argv[1:] = InlineWorker, map(str, arguments)
            inject(faults, counts, self.output, seed)
            main()
        except SystemExit as end:
            os._exit(end.code)
        finally:
            os._exit(99)

    def edit(self):
        chance, records = self.chance, self.records
        for _ in range(chance.choice([1, 3, 12])):
            key, kind, text = chance.randrange(1, 30), chance.random(), str(chance.randrange(3))
            if kind < 0.2:
                records.pop(key, None)
            elif kind < 0.4 and key in records:
                records[key] = records[key] | {"team": text}
            elif kind < 0.5:
                records[key] = {"id": key, "prompt": 5}
            elif kind < 0.7:
                questions = [{"id": n, "question": text * n} for n in range(1, chance.randint(2, 5))]
                records[key] = {"id": key, "document": "d", "questions": questions, "team": "1"}
            else:
                records[key] = {"id": key, "prompt": text}
        self.manifest.write_text("".join(json.dumps(each) + "\n" for each in records.values()))
        self.faults["edit"] += 1

    def expected(self):
        """By key: the text, and the metadata."""
        found = {}
        for record in self.records.values():
            metadata = {"team": record["team"]} if "team" in record else {}
            for asked in record.get("questions", [{"question": record.get("prompt")}]):
                text = answer_to(asked["question"]) if asked["question"] != 5 else None
                found[str(record["id"]), str(asked["id"]) if "id" in asked else None] = text, metadata
        return found

    def stored(self, is_plain=False):
        """As pairs, since a plain reader could see a key twice."""
        tables = [pa.ipc.open_file(each.read_bytes()).read_all() for each in self.output.glob("*.arrow")]
        tables = tables if is_plain or not tables else [batchrun.read_results(self.output)]
        rows = [row for each in tables for row in each.select(["id", "question_id", "text", "metadata"]).to_pylist()]
        return [((x["id"], x["question_id"]), (x["text"], json.loads(x["metadata"]))) for x in rows]

    def check(self, before):
        expected, rows = self.expected(), dict(self.stored())
        assert before.keys() & expected.keys() <= rows.keys(), "a row was lost"
        assert all(rows[key] == each for key, each in before.items() if expected.get(key) == each), "a row went stale"
        with contextlib.suppress(FileNotFoundError):
            marked = json.loads((self.output / "_SUCCESS").read_text())
            assert len(self.stored(is_plain=True)) == len(rows), "a row is repeated"
            if marked["manifest_sha256"] == hashlib.sha256(self.manifest.read_bytes()).hexdigest():
                assert expected.items() <= rows.items(), "a stale job is marked complete"

    def troubled_command(self):
        chance, count = self.chance, self.chance.choice([1, 1, 2, 3])
        command = [*self.job, f"--shard={chance.randrange(count)}/{count}"]
        command += [each for each in ("--shard-by=team", "--prune") if chance.random() < 0.3]
        if self.output.exists() and chance.random() < 0.2:
            command = ["compact", "--output", self.output]
            self.faults["compaction"] += 1
        odds, span = zip(INJECTED, (0.7, 0.25, 0.25, 0.5, 0.05), strict=True), chance.choice([40, 120, 300])
        return command, {
            kind: chance.randrange(span) // (1 + 2 * (kind == "stale listing"))
            for kind, x in odds
            if chance.random() < x
        }

    def run(self):
        for number in range(ROUNDS):
            if number == 0 or self.chance.random() < 0.6:
                self.edit()
            before, commands = dict(self.stored()), [self.troubled_command() for _ in range(self.chance.choice([1, 2]))]
            self.faults["rival run"] += len(commands) - 1
            assert set(self.together(*commands)) <= {0, 1, 2, -signal.SIGKILL}
            self.check(before)
            if number % 6 == 5:
                before, count = dict(self.stored()), self.chance.choice([1, 2])
                finishers = [([*self.job, "--prune", f"--shard={at}/{count}"], {}) for at in range(count)]
                assert set(self.together(*finishers)) == {0} and (self.output / "_SUCCESS").exists()
                self.check(before)
                assert sorted(self.stored(is_plain=True), key=str) == sorted(self.expected().items(), key=str)


def soak_one_job(seed, scratch=None):
    """Returns the faults that struck."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        soak = Soak(Path(folder), seed)
        try:
            soak.run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}\n{soak.log.read_text()}") from error
        return soak.faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    given, total = parser.parse_args(), Counter()
    writer.PartWriter.warm_up()
    console.say("soaking")
    with multiprocessing.get_context("fork").Pool(given.processes) as processes:
        for jobs, faults in enumerate(
            processes.imap(soak_one_job, range(given.first_seed, given.first_seed + given.faults)), 1
        ):
            total += faults
            if total.total() >= given.faults:
                print(f"{jobs:,} jobs survived {total.total():,} faults:", json.dumps(total))
                break
