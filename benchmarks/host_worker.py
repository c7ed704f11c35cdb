"""One measurement for host.py: a real worker's loop around a network that does nothing.

The host does all that it would for a GPU, Triton's tables and a graph's padding included. The logits are few, since
the processor must also choose among them, and draw the random numbers.
"""

import json
import pickle
import queue
import random
import sys
import time
from itertools import cycle, pairwise
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions, Settings
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.protocol import Report, Unit
from batchrun.jobs.workers.units import UnitQueue
from batchrun.runtime import loading
from batchrun.runtime.device.memory import collect_garbage_rarely, keep_freed_memory
from batchrun.runtime.kernels.triton.launches import Card, TritonKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.decoder import Decoder

ROWS, _STEP_TOKENS, _NUM_LOGITS = 1024, 8192, 256
_H100 = Card(9, 132)
_PROMPTS = Path(__file__).parent / "workloads" / "prompts.jsonl"


class Done(Exception):
    """The job has all its answers."""


class Job:
    """The job's end of a worker's connection. It notes when each step is launched, and with how many rows."""

    def __init__(self, engine: Any, lengths: list[int], settings: dict[str, Any]) -> None:
        prompts = cycle(json.loads(line)["prompt"] for line in _PROMPTS.read_bytes().splitlines())
        work = [
            (number, (str(number), None), Query(Settings(max_tokens=length, **settings), prompt=f"{number}. {prompt}"))
            for number, (length, prompt) in enumerate(zip(lengths, prompts, strict=False))
        ]
        self._units, self._left, self._inbox = UnitQueue(iter(work), len(work), 1), len(work), queue.SimpleQueue[Any]()
        self.launches: list[tuple[float, float, int, int]] = []
        forward = engine.graphs.forward

        def noting(step: Any, cache: Any) -> torch.Tensor:
            self.launches.append((time.perf_counter(), time.thread_time(), len(step.slots), len(step.logit_rows)))
            return forward(step, cache)

        engine.graphs.forward = noting
        try:
            self.send(Report([], True, []))
            worker._serve(engine, self, self._inbox, [])
        except Done:
            engine.graphs.forward = forward

    def send(self, report: Report) -> None:
        pickle.dumps(report)
        if report.wants_unit and (work := self._units.take()):
            self._inbox.put(pickle.loads(pickle.dumps(Unit(work))))
        self._left -= len(report.outcomes)
        if not self._left:
            raise Done

    def intervals(self) -> list[tuple[float, float, int, int]]:
        """The seconds from each launch to the next, and those in which this thread ran; its rows, and those read."""
        return [(later[0] - at, later[1] - own, *rows) for (at, own, *rows), later in pairwise(self.launches)]


def idle_engine(model: str) -> Any:
    config = (native := load(model)).network.config
    kernels = TritonKernels(torch.device("cpu"), torch.float32, _H100, (16, 8, 128))
    weights = torch.rand(ROWS, _NUM_LOGITS)
    kernels.sampling_weights = lambda logits, filters: weights[: len(logits)]
    kernels.random_bits = native.network.kernels.random_bits
    states, logits = torch.randn(_STEP_TOKENS, config.hidden_size), 3 * torch.randn(2 * ROWS, _NUM_LOGITS)
    logits[:, :3] = -torch.inf  # The control tokens.
    weights[:, :3] = 0
    loading.select_kernels = lambda *_: kernels
    Decoder.run = lambda self, plan, residual, cache: states[: len(plan.read.rows)]
    Decoder.logits = lambda self, rows: logits[random.randrange(ROWS) :][: len(rows)]
    engine = load(model)
    engine.runs_ahead = True
    engine.use_graphs(lambda work: work)
    return engine


def load(model: str) -> Any:
    options = EngineOptions(cache_bytes=2 << 30, step_tokens=_STEP_TOKENS, max_batch=ROWS)
    return loading.load_engine(LoadConfig(find_checkpoint(model, None), "fp32", options), [torch.device("cpu")], print)


def main(model: str, given: str) -> None:
    settings = {name: tuple(each) if isinstance(each, list) else each for name, each in json.loads(given).items()}
    engine, chance = idle_engine(model), random.Random(0)
    keep_freed_memory()
    collect_garbage_rarely()
    steady = Job(engine, [400] * ROWS, settings).intervals()
    changing = Job(engine, [chance.randint(32, 480) for _ in range(4 * ROWS)], settings).intervals()
    row_s = mean(seconds for seconds, _, rows, read in steady if rows == read == ROWS) / ROWS
    step_s = mean(seconds for seconds, _, _, read in changing if read > 0.95 * ROWS)
    print(json.dumps([row_s, step_s, *(max(each[at] for each in steady + changing) for at in (0, 1))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
