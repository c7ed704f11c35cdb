"""The real command, in real processes."""

import json
import os
import subprocess
import sys
import time

import pyarrow.dataset

import batchrun

COMMAND = [sys.executable, "-m", "batchrun"]


def run_command(*arguments, status=0, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def write_jsonl(path, records):
    """A record that is a string is written as it is."""
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class JobFolder:
    def __init__(self, folder, model):
        self.model = model
        self.manifest = folder / "jobs.jsonl"
        self.output = folder / "jobs.results"
        self.log = ""

    def write(self, records):
        write_jsonl(self.manifest, records)

    def arguments(self, *flags):
        return [str(each) for each in ("--manifest", self.manifest, "--model", self.model, *flags)]

    def run(self, *flags, status=0, env=None):
        done = run_command(*self.arguments("--json", *flags), status=status, env=env)
        self.log = done.stderr
        return json.loads(done.stdout) if done.stdout else None

    def start(self, *flags, env=None):
        return subprocess.Popen(
            [*COMMAND, *self.arguments("--json", *flags)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

    def rows(self):
        return {(row["id"], row["question_id"]): row for row in batchrun.read_results(self.output).to_pylist()}

    def plain_rows(self):
        """What a reader that knows nothing of batchrun sees."""
        if not self.output.exists():
            return []
        return pyarrow.dataset.dataset(self.output, format="arrow").to_table().to_pylist()

    @property
    def succeeded(self):
        return (self.output / "_SUCCESS").exists()
