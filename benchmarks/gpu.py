"""Times batchrun on a GPU, and compares it with transformers and with the GPU's best matrix multiplication speed.

The models have random weights, so nothing is downloaded. The `fanout` workload asks many multiple-choice questions
about each of a set of contracts. The others generate text: `greedy` and `sampled` with a fixed max_tokens, `mixed` with
a different one for each prompt, and `generous` with one that is far larger than the answers need.
`answers` is a part of `fanout`, which is compared with the plain kernels.
"""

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

import batchrun
from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from batchrun.runtime.device.hardware import native_precision
from batchrun.runtime.models.weights import PRECISIONS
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
from benchmarks.peers.transformers_peer import Transformers
from benchmarks.quantise import to_compressed_tensors
from benchmarks.random_models import SHAPES, save_random_model, shrunk

WORKLOADS = ["answers", "fanout", "greedy", "sampled", "mixed", "generous"]
_TRANSFORMERS_BATCH_SIZE = 256
_QUESTIONS_PER_CONTRACT = 17
_SAMPLING = {"temperature": 0.7, "top_p": 0.9}
_GENEROUS_MAX_TOKENS = 16_384
_COMPARED_CONTRACTS = 4
# The probabilities may differ from the plain kernels' by this part of their spread. Unrelated ones differ by 1.4.
_MAX_RELATIVE_DIFFERENCE = 0.15
_QUANTISED_PRESETS = {"fp8": "FP8_BLOCK", "4-bit": "W4A16_ASYM"}
_MIN_BYTES_FOR_8B = 22e9
_LONGEST_MIXED_ANSWER = 8  # The longest answer of `mixed` is this multiple of the mean length.


class WorkloadSize(NamedTuple):
    """Sets the number of records in a model's workloads, and their length."""

    contracts: int
    prompts: int
    mean_new_tokens: int = 256
    # The "peer" engine, transformers, is slow. So it runs only this number of each workload's contracts or prompts.
    peer_contracts: int = 8
    peer_prompts: int = _TRANSFORMERS_BATCH_SIZE
    max_characters: int | None = None  # Each contract or prompt is truncated to this length.


SIZES = {
    "qwen3-0.6b": WorkloadSize(contracts=384, prompts=4096),
    "qwen3-4b": WorkloadSize(contracts=96, prompts=1024),
    "qwen3-30b-a3b": WorkloadSize(contracts=96, prompts=1024),
    "qwen3-8b": WorkloadSize(contracts=96, prompts=1024),
    "qwen3.5-hybrid": WorkloadSize(contracts=128, prompts=2048),
}
TINY_SIZE = WorkloadSize(
    contracts=2, prompts=6, mean_new_tokens=16, peer_contracts=1, peer_prompts=3, max_characters=300
)


class Bench:
    """Saves a model with random weights in `scratch`, and times workloads on it.

    With `is_tiny`, the model and the workloads are shrunk and run on the CPU, to test the benchmark itself.
    """

    def __init__(
        self,
        model_name: str,
        *,
        is_tiny: bool,
        scratch: Path,
        data: Path | None,
        num_layers: int | None = None,
        quantised: str | None = None,
    ) -> None:
        """`num_layers` cuts the model short, which saves time and memory. `quantised` is "fp8" or "4-bit"."""
        self._is_gpu = not is_tiny
        self._device = "cpu" if is_tiny else "cuda"
        self._size = TINY_SIZE if is_tiny else SIZES[model_name]
        self._scratch = scratch
        self._data = data
        self._model_folder = scratch / "model"

        shape = SHAPES[model_name] | ({"num_hidden_layers": num_layers} if num_layers else {})
        if is_tiny:
            shape = shrunk(shape)
        self._meta_model = save_random_model(self._model_folder, shape, device=self._device, data=data)
        if quantised:
            preset = _QUANTISED_PRESETS[quantised]
            block = {"block_structure": [32, 32]} if is_tiny and quantised == "fp8" else {}
            target = scratch / quantised
            self._model_folder = to_compressed_tensors(self._model_folder, target, preset, self._device, **block)
        self._precision = native_precision([torch.device("cuda", 0)]) if self._is_gpu else "fp32"
        self.matrix_flops = matrix_rate(self._device, PRECISIONS[self._precision], size=256 if is_tiny else 8192)

        # Release this process's GPU memory, because batchrun's worker runs in another process and needs it.
        gc.collect()
        torch.cuda.empty_cache()

    def manifest(self, workload: str) -> Path:
        """Write the workload's manifest, and return its path."""
        if workload in ("answers", "fanout"):
            records = numbered_copies(
                records_of("fanout", self._data),
                text_field="document",
                count=_COMPARED_CONTRACTS if workload == "answers" else self._size.contracts,
                max_characters=self._size.max_characters,
            )
        else:
            records = numbered_copies(
                records_of("prompts", self._data),
                text_field="prompt",
                count=self._size.prompts,
                settings=partial(self._generation_settings, workload, random.Random(0)),
                max_characters=self._size.max_characters,
            )
        return write_jsonl(self._scratch / f"{workload}.jsonl", records)

    def _generation_settings(self, workload: str, rng: random.Random) -> dict[str, Any]:
        """Return the settings of one prompt of a workload that generates text."""
        mean_tokens = self._size.mean_new_tokens
        if workload == "greedy":
            return {"max_tokens": mean_tokens}
        if workload == "sampled":
            return _SAMPLING | {"max_tokens": mean_tokens}
        if workload == "mixed":
            relative_length = min(rng.expovariate(1), _LONGEST_MIXED_ANSWER)
            return {"max_tokens": 1 + round(mean_tokens * relative_length)}
        # This is `generous`. A model with random weights samples tokens almost uniformly. So if one in `mean_tokens`
        # of them is a stop token, answers end after `mean_tokens` tokens on average.
        stop_token_ids = list(range(0, self._meta_model.config.vocab_size, mean_tokens))
        return _SAMPLING | {"max_tokens": _GENEROUS_MAX_TOKENS, "stop_token_ids": stop_token_ids}

    def time_batchrun(self, workload: str) -> Metrics:
        """Return the job's summary and rates, with a "problem" if it had error rows or fell back to slow kernels."""
        manifest = self.manifest(workload)
        metrics = self._run(manifest)

        # The "numerics" in the output folder's model identity file say which device and kernels the job used.
        identity_file = next((manifest.with_suffix(".results") / "_batchrun" / "identities").iterdir())
        metrics["numerics"] = json.loads(identity_file.read_text())["numerics"]
        metrics["requests_per_s"] = metrics["requests"] / metrics["run_s"]
        metrics["output_tokens_per_s"] = metrics["generated_tokens"] / metrics["run_s"]
        if workload == "fanout":
            # Count the FLOPs of the first few contracts, and extrapolate to the whole workload.
            sample_flops = needed_flops(self._meta_model, self._peer_requests(workload))
            flops = sample_flops / self._size.peer_contracts * self._size.contracts
            metrics["share_of_matrix_rate"] = flops / metrics["run_s"] / self.matrix_flops

        if workload == "answers":
            metrics |= self._compare_with_plain_kernels(manifest)

        # A card without bf16 is too old for the fast kernels.
        kernels = metrics["numerics"]["kernels"]
        uses_pytorch_kernels = "plain" in kernels
        lacks_cuda_graphs = "graphs" not in kernels
        has_fallen_back = self._is_gpu and self._precision == "bf16" and (uses_pytorch_kernels or lacks_cuda_graphs)
        if has_fallen_back or metrics["errors"]:
            metrics["problem"] = f"{metrics['errors']} error rows, with the kernels {kernels}"
        return metrics

    def _run(self, manifest: Path, *more_flags: object) -> Metrics:
        flags = ["--precision", self._precision, "--devices", "0" if self._is_gpu else "cpu", *more_flags]
        return run_batchrun("--manifest", manifest, "--model", self._model_folder, *flags, log=sys.stderr)

    def _compare_with_plain_kernels(self, manifest: Path) -> Metrics:
        """Answer the manifest again with the plain kernels, and return how far the probabilities are from theirs."""
        plain_output = self._scratch / "plain.results"
        self._run(manifest, "--kernels", "plain", "--output", plain_output)
        return compared(manifest.with_suffix(".results"), plain_output)

    def time_transformers(self) -> Metrics:
        """Return transformers' rates on the first requests of `fanout` and of `greedy`."""
        dtype = str(PRECISIONS[self._precision]).removeprefix("torch.")
        peer = Transformers(str(self._model_folder), dtype, device=self._device, batch_size=_TRANSFORMERS_BATCH_SIZE)
        decisions = self._peer_requests("fanout")
        generations = self._peer_requests("greedy")
        # The warm-up uses copies, because `answer` modifies the requests.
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
        counts = {"fanout": self._size.peer_contracts * _QUESTIONS_PER_CONTRACT, "greedy": self._size.peer_prompts}
        job = Job((self.manifest(workload),), str(self._model_folder))
        return list(islice(render_job(job), counts[workload]))


def compared(output: Path, reference_output: Path) -> Metrics:
    """Return the difference between two outputs' probabilities, with a "problem" if it is more than rounding."""

    def probabilities(folder: Path) -> torch.Tensor:
        rows = batchrun.read_results(folder).sort_by([("id", "ascending"), ("question_id", "ascending")])
        # Each is taken relative to an even split, so that the number of options does not count as spread.
        return torch.tensor([value - 1 / len(row) for row in rows["probabilities"].to_pylist() for value in row])

    expected = probabilities(reference_output)
    differences = probabilities(output) - expected
    relative_difference = float(differences.norm() / expected.norm())
    metrics: Metrics = {
        "largest_difference": float(differences.abs().max()),
        "relative_difference": relative_difference,
    }
    if not relative_difference <= _MAX_RELATIVE_DIFFERENCE:  # This also catches NaN.
        metrics["problem"] = "the answers differ from those of the reference"
    return metrics


def _model_for_card(name: str, is_tiny: bool) -> str:
    """Return Qwen3-4B in place of Qwen3-8B, if the card is too small for that."""
    is_small_card = not is_tiny and torch.cuda.get_device_properties(0).total_memory < _MIN_BYTES_FOR_8B
    return "qwen3-4b" if name == "qwen3-8b" and is_small_card else name


def _attempt(measurement: Callable[[], Metrics]) -> Metrics:
    """Return the measurement's metrics. A failure becomes a "problem", so that the later measurements still run."""
    try:
        return measurement()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"problem": repr(error)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--layers", type=int, help="keep only this many of the model's layers")
    parser.add_argument("--quantised", choices=_QUANTISED_PRESETS)
    parser.add_argument("--save", type=Path, default=Path("gpu-figures.json"), metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on the CPU, whose figures mean nothing")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--no-peer", action="store_true")
    add_data_option(parser)
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("PyTorch can use no GPU here; --tiny rehearses on the CPU")

    device_name = processor() if options.tiny else torch.cuda.get_device_name()
    model_name = _model_for_card(options.model, options.tiny)
    metrics: Metrics = {"device": device_name, "tiny": options.tiny, "model": model_name, "layers": options.layers}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            model_name,
            is_tiny=options.tiny,
            scratch=Path(scratch),
            data=options.data,
            num_layers=options.layers,
            quantised=options.quantised,
        )
        metrics["matrix_flops"] = bench.matrix_flops
        measurements = {workload: partial(bench.time_batchrun, workload) for workload in options.workloads}
        if not options.no_peer:
            measurements["transformers"] = bench.time_transformers
        for name, measurement in measurements.items():
            metrics[name] = _attempt(measurement)
            print(name, json.dumps(metrics[name]))
            save_metrics(options.save, metrics)  # Save after each measurement, in case the run is killed.

    has_problems = any("problem" in metrics[name] for name in measurements)
    return 1 if has_problems else 0


if __name__ == "__main__":
    sys.exit(main())
