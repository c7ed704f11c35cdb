"""The real command, in real processes."""

import atexit
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import pyarrow.dataset

import batchrun
from tests.support import warm

COMMAND = [sys.executable, "-m", "batchrun"]
STAND_IN = [sys.executable, "-m", "benchmarks.stand_in", "tests.support.faulty_worker"]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))


@cache
def warm_client(kind):
    """Starts that server, and returns what takes the place of `python -m`."""
    folder = tempfile.TemporaryDirectory()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder.name}/server")
        listener.listen()
        serving = f"import {warm.__name__} as warm; warm.serve({listener.fileno()}, {kind!r})"
        server = subprocess.Popen([sys.executable, "-c", serving], pass_fds=[listener.fileno()], stdin=subprocess.PIPE)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    subprocess.run([*warm.client_command(address), "batchrun", "--version"], stdout=subprocess.DEVNULL, check=True)
    return warm.client_command(address)


def run_command(*arguments, status=0, env=None, command=COMMAND, **options):
    """From a warm server, unless the process is to start in a way of its own, such as with `env`."""
    if command[:2] == COMMAND[:2] and not (set(env or ()) - {"TZ"} or options.keys() - {"cwd", "input"}):
        command = [*warm_client("stand-ins" if command == STAND_IN else "models"), *command[2:]]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def write_jsonl(path, records):
    """A record that is a string is written as it is."""
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))
    return path


def prompts(count):
    return [{"id": number, "prompt": f"p{number}", "max_tokens": 2} for number in range(count)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)


class JobFolder:
    def __init__(self, folder, model, command=COMMAND):
        self.command = command
        self.model = model
        self.manifest = folder / "jobs.jsonl"
        self.output = folder / "jobs.results"
        self.log = ""

    def write(self, records):
        write_jsonl(self.manifest, records)

    def arguments(self, *flags):
        return [str(each) for each in ("--manifest", self.manifest, "--model", self.model, *flags)]

    def run(self, *flags, status=0, env=None, **options):
        done = run_command(*self.arguments("--json", *flags), status=status, env=env, command=self.command, **options)
        self.log = done.stderr
        return json.loads(done.stdout) if done.stdout else None

    def start(self, *flags, env=None):
        return subprocess.Popen(
            [*self.command, *self.arguments("--json", *flags)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

    def status(self, *flags):
        return json.loads(run_command("status", "--output", self.output, "--json", *flags).stdout)

    def assert_complete(self, count):
        keys = [(row["id"], row["question_id"]) for row in self.plain_rows()]
        assert len(keys) == len(set(keys)) == count and self.succeeded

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
