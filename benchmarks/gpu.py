"""Runs the GPU tests, then times batchrun beside transformers and the card's matrix rate. It needs no network."""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from benchmarks.limit import matrix_rate, needed_flops
from benchmarks.measure import processor, records_of, run_batchrun
from benchmarks.peers import Transformers
from benchmarks.random_models import SHAPES, offline_tokenizer, save_random_model, shrunk

ROOT = Path(__file__).parents[1]
GPU_TESTS = ["tests/runtime/kernels", "tests/runtime/test_accuracy.py", "tests/runtime/test_devices.py"]
_TEST_SECONDS = 150
_PEER_BATCH = 256
_CONTRACT_QUESTIONS = 17

Figures = dict[str, Any]


class Load(NamedTuple):
    contracts: int
    prompts: int
    new_tokens: int
    peer_contracts: int = 8
    peer_prompts: int = _PEER_BATCH


LOADS = {"qwen3-0.6b": Load(384, 4096, 256), "qwen3-8b": Load(96, 1024, 256), "qwen3.5-hybrid": Load(128, 2048, 256)}
TINY_LOADS = dict.fromkeys(("qwen3-0.6b", "qwen3.5-hybrid"), Load(2, 6, 4, 1, 3))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, default=Path("gpu-figures.json"), metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal on the CPU, whose figures mean nothing")
    parser.add_argument("--models", nargs="*", choices=SHAPES)
    parser.add_argument("--no-tests", action="store_true")
    given = parser.parse_args(arguments)
    if not (given.tiny or torch.cuda.is_available()):
        parser.error("PyTorch can use no GPU here; --tiny rehearses on the CPU")
    os.environ["HF_HUB_OFFLINE"] = "1"
    started, device, loads = time.monotonic(), "cpu" if given.tiny else "cuda", TINY_LOADS if given.tiny else LOADS
    figures: Figures = {"device": processor() if given.tiny else torch.cuda.get_device_name(), "tiny": given.tiny}
    rate = matrix_rate(device, torch.float32, 256) if given.tiny else matrix_rate(device, torch.bfloat16, 8192)
    figures |= {"torch": torch.__version__, "matrix_flops": rate, "models": {}}

    def save() -> None:  # After each part, so that a run which is cut short leaves what it has.
        given.save.write_text(json.dumps(figures | {"wall_s": time.monotonic() - started}, indent=1))

    if not given.no_tests:
        figures["tests"] = run_tests(given.tiny)
        save()
    for name in loads if given.models is None else given.models:
        with tempfile.TemporaryDirectory() as scratch:
            shape = shrunk(SHAPES[name]) if given.tiny else SHAPES[name]
            figures["models"][name] = measure(Path(scratch), shape, loads[name], device, figures["matrix_flops"])
        save()
    print(given.save.read_text())
    sys.exit(0 if given.no_tests or figures["tests"]["passed"] else 1)


def run_tests(is_tiny: bool) -> Figures:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *(GPU_TESTS[-1:] if is_tiny else ["-n8", *GPU_TESTS])]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=_TEST_SECONDS)
    except subprocess.TimeoutExpired:
        return {"passed": False, "summary": f"stopped after {_TEST_SECONDS} s"}
    print(done.stdout[-20_000:], file=sys.stderr)
    return {"passed": done.returncode == 0, "summary": done.stdout.splitlines()[-1]}


def measure(scratch: Path, shape: dict[str, Any], load: Load, device: str, matrix_flops: float) -> Figures:
    folder, precision = scratch / "model", "bf16" if device == "cuda" else "fp32"
    model = save_random_model(folder, shape, device)
    offline_tokenizer().save_pretrained(folder)
    _free_the_device()
    cut = None if device == "cuda" else 300
    fanout = _copies("fanout", "document", load.contracts, scratch, cut)
    prompts = _copies("prompts", "prompt", load.prompts, scratch, cut, max_tokens=load.new_tokens)
    flags = ["--model", folder, "--precision", precision, "--devices", "0" if device == "cuda" else "cpu"]
    asked, written = (run_batchrun("--manifest", manifest, *flags) for manifest in (fanout, prompts))

    def rendered(manifest: Path, count: int) -> list[Any]:
        return list(islice(render_job(Job((manifest,), str(folder))), count))

    peer = Transformers(str(folder), "bfloat16" if device == "cuda" else "float32", device, _PEER_BATCH)
    questions, chats = rendered(fanout, load.peer_contracts * _CONTRACT_QUESTIONS), rendered(prompts, load.peer_prompts)
    peer.answer([dict(each) for each in questions[:2]] + [chats[0] | {"max_tokens": 2}])
    (_, asking_s), (answers, writing_s) = (_timed(peer, each) for each in (questions, chats))
    del peer
    _free_the_device()

    flops = needed_flops(model, questions) * load.contracts / load.peer_contracts
    ours, theirs = asked["requests"] / asked["run_s"], len(questions) / asking_s
    identity = next((scratch / "fanout.results" / "_batchrun" / "identities").iterdir())
    return {
        "numerics": json.loads(identity.read_text())["numerics"],
        "fanout": {
            "batchrun": asked,
            "questions_per_s": ours,
            "transformers_questions_per_s": theirs,
            "times_transformers": ours / theirs,
            "share_of_matrix_rate": flops / asked["run_s"] / matrix_flops,
        },
        "generation": {
            "batchrun": written,
            "mean_prompt_tokens": written["prompt_tokens"] / written["requests"],
            "mean_output_tokens": written["generated_tokens"] / written["requests"],
            "output_tokens_per_s": written["generated_tokens"] / written["run_s"],
            "transformers_output_tokens_per_s": sum(map(len, answers)) / writing_s,
        },
    }


def _copies(workload: str, field: str, count: int, scratch: Path, cut: int | None, **settings: int) -> Path:
    """The workload again and again. Each text starts with its own number, so copies share nothing."""
    records = records_of(workload)
    with (scratch / f"{workload}.jsonl").open("w") as file:
        for number in range(count):
            record = records[number % len(records)]
            print(json.dumps(record | settings | {"id": number, field: f"{number}. {record[field][:cut]}"}), file=file)
    return Path(file.name)


def _timed(peer: Transformers, requests: list[dict[str, Any]]) -> tuple[list[list[int]], float]:
    started = time.perf_counter()
    return peer.answer(requests), time.perf_counter() - started


def _free_the_device() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
