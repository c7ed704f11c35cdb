"""A stand-in worker that misbehaves as its environment and its prompts say.

Environment variables:
    NATIVE_PRECISION   The precision that its processor prefers.
    DIE_AT_LOAD        If set, it is killed while it loads.
    LOAD_GATE          Loading ends only when this file exists.
    STEP_SECONDS       How long each step takes.

Prompts:
    die                It is killed.
    die-once PATH      It is killed unless the file exists, and creates the file first.
    hang               It never answers.
    raise              It raises an error, as a faulty kernel would.
    nan                It answers that the logits were not finite.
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
    worker.main(int(sys.argv[1]), FaultyEngine.load)
