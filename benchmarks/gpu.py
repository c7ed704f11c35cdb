"""Times batchrun on a GPU, beside transformers and the card's matrix rate, on random weights. It needs no network."""

import argparse
import gc
import json
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from benchmarks.limit import matrix_rate, needed_flops
from benchmarks.measure import (
    Metrics,
    add_data_option,
    numbered_copies,
    processor,
    records_of,
    run_batchrun,
    save_metrics,
    write_jsonl,
)
from benchmarks.peers import Transformers
from benchmarks.random_models import SHAPES, save_random_model, shrunk

WORKLOADS = ["fanout", "greedy", "sampled", "mixed", "generous"]
_PEER_BATCH = 256
_QUESTIONS_PER_CONTRACT = 17
_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
_GENEROUS_MAX_TOKENS = 16_384
_LONGEST_MIXED_ANSWER = 8  # As a multiple of the mean length.


class Load(NamedTuple):
    """The size of a model's workloads. transformers, being slow, gets only the first contracts and prompts."""

    contracts: int
    prompts: int
    mean_new_tokens: int = 256
    peer_contracts: int = 8
    peer_prompts: int = _PEER_BATCH
    max_characters: int | None = None  # Of each text.


LOADS = {
    "qwen3-0.6b": Load(contracts=384, prompts=4096),
    "qwen3-8b": Load(contracts=96, prompts=1024),
    "qwen3.5-hybrid": Load(contracts=128, prompts=2048),
}
TINY_LOAD = Load(contracts=2, prompts=6, mean_new_tokens=16, peer_contracts=1, peer_prompts=3, max_characters=300)


class Bench:
    """A model with random weights, saved in `scratch`, and the measurements on it. A tiny one runs on the CPU."""

    def __init__(self, model_name: str, *, is_tiny: bool, scratch: Path, data: Path | None) -> None:
        self._is_gpu = not is_tiny
        self._device = "cpu" if is_tiny else "cuda"
        self._load = TINY_LOAD if is_tiny else LOADS[model_name]
        self._scratch = scratch
        self._data = data
        self._model_folder = scratch / "model"

        shape = shrunk(SHAPES[model_name]) if is_tiny else SHAPES[model_name]
        self._model_outline = save_random_model(self._model_folder, shape, device=self._device, data=data)
        if is_tiny:
            self.matrix_flops = matrix_rate(self._device, torch.float32, size=256)
        else:
            self.matrix_flops = matrix_rate(self._device, torch.bfloat16, size=8192)

        # The job's worker is another process, and needs the card's memory.
        gc.collect()
        torch.cuda.empty_cache()

    def manifest(self, workload: str) -> Path:
        """Write the workload's manifest, and return its path."""
        if workload == "fanout":
            records = numbered_copies(
                records_of("fanout", self._data),
                text_field="document",
                count=self._load.contracts,
                max_characters=self._load.max_characters,
            )
        else:
            records = numbered_copies(
                records_of("prompts", self._data),
                text_field="prompt",
                count=self._load.prompts,
                settings=partial(self._generation_settings, workload, random.Random(0)),
                max_characters=self._load.max_characters,
            )
        return write_jsonl(self._scratch / f"{workload}.jsonl", records)

    def _generation_settings(self, workload: str, rng: random.Random) -> dict[str, Any]:
        """Return the settings of one prompt of a workload that generates text."""
        mean_tokens = self._load.mean_new_tokens
        if workload == "greedy":
            return {"max_tokens": mean_tokens}
        if workload == "sampled":
            return _SAMPLING | {"max_tokens": mean_tokens}
        if workload == "mixed":
            relative_length = min(rng.expovariate(1), _LONGEST_MIXED_ANSWER)
            return {"max_tokens": 1 + round(mean_tokens * relative_length)}
        # Random weights draw tokens almost evenly, so these end an answer after the mean length, on average.
        stop_token_ids = list(range(0, self._model_outline.config.vocab_size, mean_tokens))
        return _SAMPLING | {"max_tokens": _GENEROUS_MAX_TOKENS, "stop_token_ids": stop_token_ids}

    def time_batchrun(self, workload: str) -> Metrics:
        """Return the job's summary and rates, with a "problem" if it had error rows or fell back to slow kernels."""
        manifest = self.manifest(workload)
        if self._is_gpu:
            flags = ["--precision", "bf16", "--devices", "0"]
        else:
            flags = ["--precision", "fp32", "--devices", "cpu"]
        metrics = run_batchrun("--manifest", manifest, "--model", self._model_folder, *flags, log=sys.stderr)

        identity_file = next((manifest.with_suffix(".results") / "_batchrun" / "identities").iterdir())
        metrics["numerics"] = json.loads(identity_file.read_text())["numerics"]
        metrics["requests_per_s"] = metrics["requests"] / metrics["run_s"]
        metrics["output_tokens_per_s"] = metrics["generated_tokens"] / metrics["run_s"]
        if workload == "fanout":
            sample_flops = needed_flops(self._model_outline, self._peer_requests(workload))
            flops = sample_flops / self._load.peer_contracts * self._load.contracts
            metrics["share_of_matrix_rate"] = flops / metrics["run_s"] / self.matrix_flops

        kernels = metrics["numerics"]["kernels"]
        has_fallen_back = self._is_gpu and ("plain" in kernels or "graphs" not in kernels)
        if has_fallen_back or metrics["errors"]:
            metrics["problem"] = f"{metrics['errors']} error rows, with the kernels {kernels}"
        return metrics

    def time_transformers(self) -> Metrics:
        """Return transformers' rates on the first requests of `fanout` and of `greedy`."""
        dtype = "bfloat16" if self._is_gpu else "float32"
        peer = Transformers(str(self._model_folder), dtype, device=self._device, batch_size=_PEER_BATCH)
        decisions = self._peer_requests("fanout")
        generations = self._peer_requests("greedy")
        warm_up = [dict(decisions[0]), dict(decisions[1]), generations[0] | {"max_tokens": 2}]
        peer.answer(warm_up)

        started = time.perf_counter()
        peer.answer(decisions)
        deciding_s = time.perf_counter() - started

        started = time.perf_counter()
        answers = peer.answer(generations)
        generating_s = time.perf_counter() - started
        return {
            "fanout_requests_per_s": len(decisions) / deciding_s,
            "greedy_output_tokens_per_s": sum(map(len, answers)) / generating_s,
        }

    def _peer_requests(self, workload: str) -> list[Any]:
        """Return the part of a workload that transformers gets, rendered to token ids."""
        counts = {"fanout": self._load.peer_contracts * _QUESTIONS_PER_CONTRACT, "greedy": self._load.peer_prompts}
        job = Job((self.manifest(workload),), str(self._model_folder))
        return list(islice(render_job(job), counts[workload]))


def _attempt(measurement: Callable[[], Metrics]) -> Metrics:
    """Return the measurement's metrics. A failure becomes a "problem", so that the later measurements still run."""
    try:
        return measurement()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"problem": repr(error)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--save", type=Path, default=Path("gpu-figures.json"), metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on the CPU, whose figures mean nothing")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--no-peer", action="store_true")
    add_data_option(parser)
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("PyTorch can use no GPU here; --tiny rehearses on the CPU")

    device_name = processor() if options.tiny else torch.cuda.get_device_name()
    metrics: Metrics = {"device": device_name, "tiny": options.tiny}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.model, is_tiny=options.tiny, scratch=Path(scratch), data=options.data)
        metrics["matrix_flops"] = bench.matrix_flops
        measurements = {workload: partial(bench.time_batchrun, workload) for workload in options.workloads}
        if not options.no_peer:
            measurements["transformers"] = bench.time_transformers
        for name, measurement in measurements.items():
            metrics[name] = _attempt(measurement)
            print(name, json.dumps(metrics[name]))
            save_metrics(options.save, metrics)  # So that a run which is cut short leaves what it has.

    has_problems = any("problem" in metrics[name] for name in measurements)
    return 1 if has_problems else 0


if __name__ == "__main__":
    sys.exit(main())
