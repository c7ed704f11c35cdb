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
from benchmarks.measure import copies, processor, run_batchrun, save_figures
from benchmarks.peers import Transformers
from benchmarks.random_models import SHAPES, save_random_model, shrunk

WORKLOADS = ["fanout", "greedy", "sampled", "mixed", "generous"]
_PEER_BATCH = 256
_CONTRACT_QUESTIONS = 17

Figures = dict[str, Any]


class Load(NamedTuple):
    contracts: int
    prompts: int
    new_tokens: int = 256  # On average.
    peer_contracts: int = 8
    peer_prompts: int = _PEER_BATCH
    characters: int | None = None  # Of each text.


LOADS = {"qwen3-0.6b": Load(384, 4096), "qwen3-8b": Load(96, 1024), "qwen3.5-hybrid": Load(128, 2048)}
TINY_LOAD = Load(2, 6, 16, 1, 3, 300)


class Bench:
    def __init__(self, name: str, is_tiny: bool, scratch: Path) -> None:
        self._device, self._load = ("cpu", TINY_LOAD) if is_tiny else ("cuda", LOADS[name])
        self._scratch, self._folder = scratch, scratch / "model"
        self._model = save_random_model(self._folder, shrunk(SHAPES[name]) if is_tiny else SHAPES[name], self._device)
        self.rate = matrix_rate(self._device, *((torch.float32, 256) if is_tiny else (torch.bfloat16, 8192)))
        _free_the_device()

    def manifest(self, workload: str) -> Path:
        load, chance, path = self._load, random.Random(0), self._scratch / f"{workload}.jsonl"
        if workload == "fanout":
            return copies("fanout", "document", load.contracts, path, lambda _: {}, load.characters)
        sampled = {"temperature": 0.7, "top_p": 0.9}
        # Random weights draw almost evenly, so one token in so many ends an answer.
        ends = list(range(0, self._model.config.vocab_size, load.new_tokens))
        settings: dict[str, Callable[[int], dict[str, Any]]] = {
            "greedy": lambda _: {"max_tokens": load.new_tokens},
            "sampled": lambda _: sampled | {"max_tokens": load.new_tokens},
            "mixed": lambda _: {"max_tokens": 1 + round(load.new_tokens * min(chance.expovariate(1), 8))},
            "generous": lambda _: sampled | {"max_tokens": 16_384, "stop_token_ids": ends},
        }
        return copies("prompts", "prompt", load.prompts, path, settings[workload], load.characters)

    def ours(self, workload: str) -> Figures:
        manifest, is_gpu = self.manifest(workload), self._device == "cuda"
        flags = ["--precision", "bf16" if is_gpu else "fp32", "--devices", "0" if is_gpu else "cpu"]
        found = run_batchrun("--manifest", manifest, "--model", self._folder, *flags, log=sys.stderr)
        identity = next((manifest.with_suffix(".results") / "_batchrun" / "identities").iterdir())
        found["numerics"] = numerics = json.loads(identity.read_text())["numerics"]
        found["requests_per_s"] = found["requests"] / found["run_s"]
        found["output_tokens_per_s"] = found["generated_tokens"] / found["run_s"]
        if workload == "fanout":
            flops = needed_flops(self._model, self._rendered(workload)) / self._load.peer_contracts
            found["share_of_matrix_rate"] = flops * self._load.contracts / found["run_s"] / self.rate
        has_fallen_back = is_gpu and ("plain" in numerics["kernels"] or "graphs" not in numerics["kernels"])
        if has_fallen_back or found["errors"]:
            found["problem"] = f"{found['errors']} error rows, with the kernels {numerics['kernels']}"
        return found

    def transformers(self) -> Figures:
        """On a part of `fanout` and of `greedy`."""
        dtype = "bfloat16" if self._device == "cuda" else "float32"
        peer = Transformers(str(self._folder), dtype, self._device, _PEER_BATCH)
        questions, chats = self._rendered("fanout"), self._rendered("greedy")
        peer.answer([dict(each) for each in questions[:2]] + [chats[0] | {"max_tokens": 2}])
        (_, asking_s), (answers, writing_s) = (_timed(peer, each) for each in (questions, chats))
        return {
            "fanout_requests_per_s": len(questions) / asking_s,
            "greedy_output_tokens_per_s": sum(map(len, answers)) / writing_s,
        }

    def _rendered(self, workload: str) -> list[Any]:
        count = self._load.peer_contracts * _CONTRACT_QUESTIONS if workload == "fanout" else self._load.peer_prompts
        return list(islice(render_job(Job((self.manifest(workload),), str(self._folder))), count))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--save", type=Path, default=Path("gpu-figures.json"), metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on the CPU, whose figures mean nothing")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--no-peer", action="store_true")
    given = parser.parse_args(arguments)
    if not (given.tiny or torch.cuda.is_available()):
        parser.error("PyTorch can use no GPU here; --tiny rehearses on the CPU")
    figures: Figures = {"device": processor() if given.tiny else torch.cuda.get_device_name(), "tiny": given.tiny}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.model, given.tiny, Path(scratch))
        figures["matrix_flops"] = bench.rate
        parts: dict[str, Callable[[], Figures]] = {name: partial(bench.ours, name) for name in given.workloads}
        parts |= {} if given.no_peer else {"transformers": bench.transformers}
        for name, part in parts.items():
            try:
                figures[name] = part()
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                figures[name] = {"problem": repr(error)}
            print(name, json.dumps(figures[name]))
            save_figures(given.save, figures)  # So that a run which is cut short leaves what it has.
    return int(any("problem" in figures[name] for name in parts))


def _timed(peer: Transformers, requests: list[dict[str, Any]]) -> tuple[list[list[int]], float]:
    started = time.perf_counter()
    return peer.answer(requests), time.perf_counter() - started


def _free_the_device() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    sys.exit(main())
