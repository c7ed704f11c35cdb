"""A worker process for tests, which answers without a model. Environment variables and prompts make it misbehave.

Environment variables:
    NATIVE_PRECISION   The precision that the worker reports as best for its processor. The default is fp32.
    DIE_AT_LOAD        If this is set, the worker kills itself while loading.
    LOAD_GATE          Loading ends only when this file exists.
    STEP_SECONDS       How long each step takes.

Prompts:
    die                The worker kills itself.
    die-once PATH      If the file is missing, it creates the file and kills itself. So a retry succeeds.
    hang               It never answers.
    raise              It raises an error, as a faulty kernel would.
    nan                It returns a row error which says that the logits were not finite.
    ~wait PATH         It answers when the file exists. The tilde sorts this prompt after the others.
"""

import os
import signal
import sys
import time
from pathlib import Path

from batchrun.core.errors import ErrorCode, RowError
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.protocol import Hello
from benchmarks.stand_in_worker import StandInEngine


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)


class FaultyEngine(StandInEngine):
    batch_size = 4

    @classmethod
    def load(cls, greet, notify):
        greet(Hello(os.environ.get("NATIVE_PRECISION", "fp32")))
        if os.environ.get("DIE_AT_LOAD"):
            _die()
        if os.environ.get("LOAD_GATE"):
            _wait_for_file(os.environ["LOAD_GATE"])
        return cls()

    def step(self):
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return super().step()

    def answer(self, query):
        fault, _, path = (query.prompt or "").partition(" ")
        if fault == "die":
            _die()
        elif fault == "die-once" and not os.path.exists(path):
            Path(path).touch()
            _die()
        elif fault == "hang":
            time.sleep(999)
        elif fault == "raise":
            raise RuntimeError("an illegal memory access")
        elif fault == "nan":
            return RowError(ErrorCode.NON_FINITE_LOGITS, "prompt", "not finite")
        elif fault == "~wait":
            _wait_for_file(path)
        return super().answer(query)


if __name__ == "__main__":
    connection_descriptor = int(sys.argv[1])
    worker.main(connection_descriptor, FaultyEngine.load)
