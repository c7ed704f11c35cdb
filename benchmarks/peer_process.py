"""Keeps a peer loaded, and suspended between its turns, so that engines can alternate while the machine drifts."""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peer_files import prepared

DTYPES = {"bf16": "bfloat16", "fp32": "float32", "int8-dynamic": "int8"}


class PeerProcess:
    def __init__(self, name: str, model: str, precision: str, folder: Path) -> None:
        python, model, self._variables = prepared(name, model, precision, folder)
        self._command = [python, Path(__file__).with_name("peers.py"), name, model, DTYPES[precision]]
        self._name = name
        self._process: psutil.Popen | None = None

    def launch(self, scratch: Path) -> None:
        """Several may load at once."""
        (ready := scratch / f"{self._name}.ready").unlink(missing_ok=True)
        self._process = psutil.Popen(
            [*self._command, ready], stdin=subprocess.PIPE, stdout=2, text=True, env=os.environ | self._variables
        )

    def wait_until_loaded(self, scratch: Path) -> None:
        self._wait_for(scratch / f"{self._name}.ready", None)
        self._each_process(psutil.Process.suspend)

    def answer(self, rendered: Path, most_seconds: float | None) -> dict[str, Any] | None:
        """Its time, version and answers, or None if it was cut off."""
        if self._process is None:
            self.launch(rendered.parent)
            self.wait_until_loaded(rendered.parent)
        assert self._process is not None
        self._each_process(psutil.Process.resume)
        print(rendered, file=self._process.stdin, flush=True)
        if not self._wait_for(reply := rendered.with_suffix(f".{self._name}.json"), most_seconds):
            self.close()
            return None
        self._each_process(psutil.Process.suspend)
        return json.loads(reply.read_text())

    def close(self) -> None:
        if self._process is not None:
            self._each_process(psutil.Process.kill)
            self._process.wait()
            self._process = None

    def _wait_for(self, path: Path, seconds: float | None) -> bool:
        assert self._process is not None
        started = time.monotonic()
        while not path.exists():
            if self._process.poll() is not None:
                raise SystemExit(f"{self._name} exited with {self._process.returncode}")
            if seconds is not None and time.monotonic() - started > seconds:
                return False
            time.sleep(0.2)
        return True

    def _each_process(self, action: Callable[[psutil.Process], None]) -> None:
        assert self._process is not None
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)
