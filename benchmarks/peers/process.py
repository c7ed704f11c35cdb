"""Runs an engine that batchrun is compared with (a "peer") in a subprocess.

A machine's speed varies over time, so the engines take turns on each workload. Between its turns, a peer keeps its
model loaded, but is suspended so that it uses no CPU.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measure import ROOT
from benchmarks.peers.files import prepare

# This maps each value of batchrun's --precision to the dtype name that serve.py takes.
DTYPES = {"bf16": "bfloat16", "fp32": "float32", "int8-dynamic": "int8"}
_POLL_SECONDS = 0.2


class PeerProcess:
    """Controls a process that runs serve.py.

    The process reads the path of a file of requests from its standard input, and replies by creating a JSON file.
    """

    def __init__(self, name: str, model: str, precision: str, folder: Path) -> None:
        files = prepare(name, model, precision, folder)
        self._name = name
        self._command = [files.python, "-m", "benchmarks.peers.serve", name, files.model, DTYPES[precision]]
        self._environment = os.environ | files.variables
        self._process: psutil.Popen | None = None

    def launch(self, scratch: Path) -> None:
        """Start loading the model, and return at once, so that several peers can load in parallel."""
        ready_file = self._ready_file(scratch)
        ready_file.unlink(missing_ok=True)
        self._process = psutil.Popen(
            [*self._command, ready_file],
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,  # Our standard output is reserved for the table of results.
            text=True,
            env=self._environment,
            cwd=ROOT,
        )

    def wait_until_loaded(self, scratch: Path) -> None:
        """Wait for the model to load, and suspend the peer."""
        self._wait_for(self._ready_file(scratch))
        self._for_all_processes(psutil.Process.suspend)

    def answer(self, rendered_file: Path, timeout_s: float | None) -> dict[str, Any] | None:
        """Return the peer's time, version and answers for a file of tokenised ("rendered") requests.

        Return None if it takes longer than `timeout_s`. The peer stays loaded even then.
        """
        assert self._process is not None
        reply_file = rendered_file.with_suffix(f".{self._name}.json")
        reply_file.unlink(missing_ok=True)
        self._for_all_processes(psutil.Process.resume)
        print(json.dumps([str(rendered_file), timeout_s]), file=self._process.stdin, flush=True)
        self._wait_for(reply_file)
        self._for_all_processes(psutil.Process.suspend)
        return json.loads(reply_file.read_text())

    def close(self) -> None:
        if self._process is not None:
            self._for_all_processes(psutil.Process.kill)
            self._process.wait()
            self._process = None

    def _ready_file(self, scratch: Path) -> Path:
        return scratch / f"{self._name}.ready"

    def _wait_for(self, path: Path) -> None:
        """Wait for the peer to create the file."""
        assert self._process is not None
        while not path.exists():
            if self._process.poll() is not None:
                raise SystemExit(f"{self._name} exited with {self._process.returncode}")
            time.sleep(_POLL_SECONDS)

    def _for_all_processes(self, action: Callable[[psutil.Process], None]) -> None:
        """Apply the action to the peer's process and to its descendants, any of which may have ended."""
        assert self._process is not None
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)
