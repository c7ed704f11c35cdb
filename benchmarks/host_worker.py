"""Takes one measurement for host.py, by running a real worker's loop with the model's forward pass stubbed out.

The CPU (the "host") does all the work that it would do to drive a GPU. That includes building the index tensors for the
Triton kernels and padding the steps for CUDA graphs. The stub returns logits for only a small vocabulary, because here
the CPU must also pick the tokens and draw the random numbers, which a GPU would otherwise do.

Usage: BENCHMARK_PROMPTS=MANIFEST python host_worker.py MODEL SETTINGS_AS_JSON
"""

import contextlib
import json
import os
import pickle
import queue
import random
import sys
import time
from itertools import cycle, pairwise
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions, Settings
from batchrun.jobs.workers import worker
from batchrun.jobs.workers.batching import WorkQueue
from batchrun.jobs.workers.protocol import Report, WorkBatch
from batchrun.runtime import loading
from batchrun.runtime.device.memory import collect_garbage_rarely, keep_freed_memory
from batchrun.runtime.kernels.triton.card import Card
from batchrun.runtime.kernels.triton.launches import TritonKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.decoder import Decoder
from benchmarks.measure import read_jsonl

BATCH_SIZE = 1024
_STEP_TOKENS = 8192
_CACHE_BYTES = 2 << 30
_NUM_LOGITS = 256  # The size of the stub's vocabulary.
_NUM_SPECIAL_TOKENS = 3  # The special tokens have the lowest ids. They must never be sampled, because one is EOS.
_H100 = Card(90, 132)  # An H100 has compute capability 9.0 and 132 streaming multiprocessors.
_ATTENTION_SHAPE = (16, 8, 128)  # Qwen3-0.6B's query heads, KV heads and head size.
_NEARLY_FULL = 0.95  # A step is nearly full if it computes logits for more than this fraction of BATCH_SIZE.


class Launch(NamedTuple):
    """Records when a step's forward pass was launched, and how large the step was."""

    wall_s: float  # The reading of the wall clock.
    thread_s: float  # The CPU time that this thread had used so far.
    num_tokens: int
    num_logit_rows: int  # The number of tokens whose logits are needed. In pure decoding, that is all of them.


class Interval(NamedTuple):
    """Holds the wall-clock time and this thread's CPU time from `launch` to the launch of the next step."""

    wall_s: float
    thread_s: float
    launch: Launch


class JobFinished(Exception):
    """Ends the worker's loop once every request has its answer."""


class StandInJob:
    """Stands in for the main process, which sends a worker its requests and receives its reports.

    It pickles every message, so that the timing includes that cost of a real connection.
    """

    def __init__(self, queries: list[Query]) -> None:
        numbers = list(range(len(queries)))
        nones = [None] * len(queries)
        work = WorkBatch(numbers, list(map(str, numbers)), question_ids=nones, templates=queries, documents=nones)
        self._work_batches = WorkQueue(iter([work]), len(queries), num_workers=1)
        self._num_unanswered = len(queries)
        self.inbox = queue.SimpleQueue[Any]()

    def send(self, report: Report) -> None:
        """Take a report from the worker, and give it more work if it asks."""
        pickle.dumps(report)
        if report.wants_batch:
            work = self._work_batches.take()
            if work:
                self.inbox.put(pickle.loads(pickle.dumps(work)))
        self._num_unanswered -= len(report.outcomes)
        if not self._num_unanswered:
            raise JobFinished


def time_steps(engine: Any, queries: list[Query]) -> list[Interval]:
    """Answer the queries in the worker's loop, and return the intervals between the launches of its steps."""
    launches = []
    forward = engine.graphs.forward

    def timed_forward(step: Any, cache: Any) -> torch.Tensor:
        launches.append(Launch(time.perf_counter(), time.thread_time(), len(step.slots), len(step.logit_rows)))
        return forward(step, cache)

    job = StandInJob(queries)
    engine.graphs.forward = timed_forward
    with contextlib.suppress(JobFinished):
        job.send(Report.of_step([], wants_batch=True, notices=[]))  # A worker's first report only asks for work.
        worker.serve(engine, job.inbox, job.send, notices=[])
    engine.graphs.forward = forward

    return [
        Interval(wall_s=later.wall_s - launch.wall_s, thread_s=later.thread_s - launch.thread_s, launch=launch)
        for launch, later in pairwise(launches)
    ]


def stubbed_engine(model: str) -> Any:
    """Return an engine that plans its steps as for an H100, but whose model returns precomputed tensors."""
    real_network = load(model).network
    sampling_weights = torch.rand(BATCH_SIZE, _NUM_LOGITS)
    hidden_states = torch.randn(_STEP_TOKENS, real_network.config.hidden_size)
    logits = 3 * torch.randn(2 * BATCH_SIZE, _NUM_LOGITS)  # Each step takes a slice that starts at a random row.
    logits[:, :_NUM_SPECIAL_TOKENS] = -torch.inf
    sampling_weights[:, :_NUM_SPECIAL_TOKENS] = 0

    # Use the Triton backend for its host-side work, and replace everything that would launch a GPU kernel.
    kernels = TritonKernels(torch.device("cpu"), torch.float32, _H100, _ATTENTION_SHAPE)
    kernels.sampling_weights = lambda step_logits, filters: sampling_weights[: len(step_logits)]
    kernels.random_bits = real_network.kernels.random_bits
    loading.select_kernels = lambda *_: kernels
    Decoder.run = lambda self, plan, residual, cache: hidden_states[: len(plan.read.rows)]
    Decoder.logits = lambda self, rows: logits[random.randrange(BATCH_SIZE) :][: len(rows)]

    engine = load(model)
    engine.runs_ahead = True  # As on a GPU, launch each step before reading the results of the previous one.
    engine.use_graphs(lambda work: work)  # Pad the steps as for CUDA graphs, but capture nothing.
    return engine


def load(model: str) -> Any:
    options = EngineOptions(cache_bytes=_CACHE_BYTES, step_tokens=_STEP_TOKENS, max_batch=BATCH_SIZE)
    config = LoadConfig(find_checkpoint(model, None), "fp32", options)
    return loading.load_engine(config, [torch.device("cpu")], print)


def make_queries(lengths: list[int], settings: dict[str, Any]) -> list[Query]:
    """Return a query for each answer length. Each prompt starts with its own number, so that none shares a prefix."""
    prompts = cycle(record["prompt"] for record in read_jsonl(Path(os.environ["BENCHMARK_PROMPTS"])))
    return [
        Query(Settings(max_tokens=length, **settings), prompt=f"{number}. {next(prompts)}")
        for number, length in enumerate(lengths)
    ]


def main(model: str, settings_json: str) -> None:
    """Print the fields of host.py's HostTimes as a JSON list."""
    settings = json.loads(settings_json)
    if "stop" in settings:
        settings["stop"] = tuple(settings["stop"])
    engine = stubbed_engine(model)
    keep_freed_memory()
    collect_garbage_rarely()

    # With equal answer lengths, one full batch decodes steadily. With mixed ones, requests keep starting and finishing.
    rng = random.Random(0)
    equal_lengths = [400] * BATCH_SIZE
    mixed_lengths = [rng.randint(32, 480) for _ in range(4 * BATCH_SIZE)]
    steady = time_steps(engine, make_queries(equal_lengths, settings))
    changing = time_steps(engine, make_queries(mixed_lengths, settings))

    only_decoding = [step for step in steady if step.launch.num_tokens == step.launch.num_logit_rows == BATCH_SIZE]
    nearly_full = [step for step in changing if step.launch.num_logit_rows > _NEARLY_FULL * BATCH_SIZE]
    steady_row_s = mean(step.wall_s for step in only_decoding) / BATCH_SIZE
    changing_step_s = mean(step.wall_s for step in nearly_full)
    longest_pause_s = max(step.wall_s for step in steady + changing)
    longest_work_s = max(step.thread_s for step in steady + changing)
    print(json.dumps([steady_row_s, changing_step_s, longest_pause_s, longest_work_s]))


if __name__ == "__main__":
    main(*sys.argv[1:])
