"""Runs the `batchrun` command in real subprocesses, and reads its output folder.

Most commands are forked from a "warm server", which has done the slow imports once (see warm.py). A "stand-in" is a
worker that answers without a model.
"""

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

PYTHON_M = [sys.executable, "-m"]
COMMAND = [*PYTHON_M, "batchrun"]
STAND_IN = [*PYTHON_M, "benchmarks.stand_in", "tests.support.faulty_worker"]  # The command, with no real model.

# These environment variables still take effect in a fork of the warm server, because no import reads them.
_WARM_VARIABLES = {"TZ", "NATIVE_PRECISION", "DIE_AT_LOAD", "LOAD_GATE", "STEP_SECONDS"}
_WARM_OPTIONS = {"cwd", "input"}  # These options of subprocess.run also work with a fork of the warm server.
SHARED_SERVER_VARIABLE = "BATCHRUN_TEST_SERVER"  # The address of a "models" server that all test processes share.
_SHORTEST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.1


def _add_repository_to_pythonpath():
    """Let child processes import `tests` and `benchmarks` from any working folder."""
    paths = [str(Path(__file__).parents[2])]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


_add_repository_to_pythonpath()


def start_warm_server(kind):
    """Start a warm server that lasts as long as this process, and return its address. It may still be importing.

    `kind` is a key of `warm.PRELOADED`, and selects the modules that the server imports.
    """
    folder = tempfile.TemporaryDirectory()
    address = f"{folder.name}/server"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        program = f"import {warm.__name__} as warm; warm.serve({listener.fileno()}, {kind!r})"
        server = subprocess.Popen([sys.executable, "-c", program], pass_fds=[listener.fileno()], stdin=subprocess.PIPE)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)  # The server ends when its input is closed.
    return address


@cache
def warm_client(kind):
    """Return the client command of a warm server of this kind, which is used in place of `python -m`."""
    shared_address = os.environ.get(SHARED_SERVER_VARIABLE) if kind == "models" else None
    client = warm.client_command(shared_address or start_warm_server(kind))
    # Wait for the server to finish its imports by running a trivial command through it.
    subprocess.run([*client, "batchrun", "--version"], stdout=subprocess.DEVNULL, check=True)
    return client


def _through_warm_server(command):
    """Return the command with its leading `python -m` replaced by a warm server's client command."""
    kind = "stand-ins" if "benchmarks.stand_in" in command else "models"
    return [*warm_client(kind), *command[len(PYTHON_M) :]]


def run_command(*arguments, status=0, env=None, command=COMMAND, **options):
    """Run the command, check its exit status, and return the finished process. `options` go to subprocess.run.

    The process comes from a warm server, unless `env` or `options` need it to start afresh.
    """
    env = env or {}
    starts_with_python_m = command[: len(PYTHON_M)] == PYTHON_M
    works_in_a_fork = env.keys() <= _WARM_VARIABLES and options.keys() <= _WARM_OPTIONS
    if starts_with_python_m and works_in_a_fork:
        command = _through_warm_server(command)
    process = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, env=os.environ | env, **options
    )
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def write_jsonl(path, records):
    """Write a line for each record, and return the path. A record that is a string is written as it is."""
    lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def prompts(count):
    """Return `count` distinct records, with the ids 0, 1, 2 and so on."""
    return [{"id": number, "prompt": f"p{number}", "max_tokens": 2} for number in range(count)]


def wait_until(condition, seconds=120):
    """Call `condition` until it returns a true value, and fail if that takes longer than `seconds`."""
    deadline = time.monotonic() + seconds
    pause = _SHORTEST_PAUSE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def wait_until_loading(process):
    """Read a started job's log up to the line that says that it is loading the model."""
    assert any(line.startswith("batchrun: loading") for line in process.stderr), "the job ended without loading"


class JobFolder:
    """A job's manifest (its input file) and its output folder, side by side in one folder.

    `log` holds the standard error of the latest `run`.
    """

    def __init__(self, folder, model, command=COMMAND):
        self.command = command
        self.model = model
        self.manifest = folder / "jobs.jsonl"
        self.output = folder / "jobs.results"
        self.log = ""

    def write(self, records):
        """Replace the manifest."""
        write_jsonl(self.manifest, records)

    def arguments(self, *flags):
        """Return the command's arguments for this manifest and model, followed by the flags."""
        return [str(argument) for argument in ("--manifest", self.manifest, "--model", self.model, *flags)]

    def run(self, *flags, status=0, env=None, **options):
        """Run the job to its end, check its exit status, and return its summary if it printed one."""
        arguments = self.arguments("--json", *flags)
        process = run_command(*arguments, status=status, env=env, command=self.command, **options)
        self.log = process.stderr
        return json.loads(process.stdout) if process.stdout else None

    def start(self, *flags, env=None, is_warm=False):
        """Start the job in a process group of its own, and return the process.

        `is_warm` makes the start quicker, but the returned process is then only the warm server's client. The job's
        workers are not its children, and it does not forward signals to the job.
        """
        command = _through_warm_server(self.command) if is_warm else self.command
        return subprocess.Popen(
            [*command, *self.arguments("--json", *flags)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

    def status(self, *flags):
        """Return the report of `batchrun status`."""
        return json.loads(run_command("status", "--output", self.output, "--json", *flags).stdout)

    def assert_complete(self, count):
        """Assert that the output is marked complete, and that its files hold `count` rows with no duplicates."""
        keys = [(row["id"], row["question_id"]) for row in self.plain_rows()]
        assert len(keys) == count
        assert len(set(keys)) == count
        assert self.succeeded

    def rows(self):
        """Return the latest version of each row, as `batchrun.read_results` gives it, by (id, question_id)."""
        return {(row["id"], row["question_id"]): row for row in batchrun.read_results(self.output).to_pylist()}

    def plain_rows(self):
        """Return every row in the output's Arrow files, read with plain pyarrow and so without deduplication."""
        if not self.output.exists():
            return []
        return pyarrow.dataset.dataset(self.output, format="arrow").to_table().to_pylist()

    @property
    def succeeded(self):
        return (self.output / "_SUCCESS").exists()


def stand_in_job(folder):
    """Return a job in this folder whose workers answer without a model."""
    from benchmarks.stand_in import save_empty_model

    return JobFolder(folder, save_empty_model(folder / "model"), STAND_IN)
