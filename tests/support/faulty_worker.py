"""A stand-in worker that misbehaves as its prompts and environment say."""

import os
import signal
import sys
import time

from batchrun.core.errors import ErrorCode, RowError
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.protocol import Hello
from benchmarks.stand_in_worker import StandInEngine


class FaultyEngine(StandInEngine):
    batch_size = 4

    @classmethod
    def load(cls, greet, notify):
        greet(Hello(os.environ.get("NATIVE_PRECISION", "fp32")))
        if os.environ.get("DIE_AT_LOAD"):
            os.kill(os.getpid(), signal.SIGKILL)
        while (gate := os.environ.get("LOAD_GATE")) and not os.path.exists(gate):
            time.sleep(0.01)
        return cls()

    def step(self):
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return super().step()

    def answer(self, query):
        order, _, path = (query.prompt or "").partition(" ")
        if order == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif order == "die-once" and not os.path.exists(path):
            open(path, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        elif order == "hang":
            time.sleep(999)
        elif order == "raise":
            raise RuntimeError("an illegal memory access")
        elif order == "nan":
            return RowError(ErrorCode.NON_FINITE_LOGITS, "prompt", "not finite")
        elif order == "~wait":  # Sorts last.
            while not os.path.exists(path):
                time.sleep(0.01)
        return super().answer(query)


if __name__ == "__main__":
    worker.main(int(sys.argv[1]), FaultyEngine.load)
