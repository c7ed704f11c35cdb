"""Times one peer on files of rendered requests, named on standard input. Each one's time and answers go beside it.

It runs in the peer's own environment, so it imports nothing of batchrun's. Decoding is greedy.
"""

import argparse
import contextlib
import copy
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

Rendered = dict[str, Any]
PADDED_BATCH = 32
CORES = len(os.sched_getaffinity(0))
CACHE_GIB = int(os.environ.get("VLLM_CPU_KVCACHE_SPACE", 6))  # For every peer.


def is_held_to_avx2() -> bool:
    return os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"


def hide_avx512() -> None:
    """vLLM picks its build by asking the processor, and has no setting for it."""
    import torch

    torch.cpu._is_avx512_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


class Vllm:
    """The offline engine with prefix caching, on all cores."""

    def __init__(self, model: str, dtype: str, compiled: bool) -> None:
        os.environ |= {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in sorted(os.sched_getaffinity(0))),
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "VLLM_LOGGING_LEVEL": "ERROR",
            # It stays on loopback, and sends no statistics.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
        }
        os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(CACHE_GIB)
        import vllm

        self.version = vllm.__version__
        self._settings = vllm.SamplingParams
        self._engine = vllm.LLM(
            model, dtype=dtype, max_model_len=8192, enable_prefix_caching=True, enforce_eager=not compiled
        )

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        settings = [
            self._settings(temperature=0, max_tokens=each["max_tokens"], allowed_token_ids=each["choice_token_ids"])
            for each in requests
        ]
        prompts = [{"prompt_token_ids": each["prompt_token_ids"]} for each in requests]
        return [list(done.outputs[0].token_ids) for done in self._engine.generate(prompts, settings, use_tqdm=False)]


def by_record(requests: list[Rendered]) -> list[list[Rendered]]:
    records = defaultdict(list)
    for request in requests:
        records[request["id"]].append(request)
    return list(records.values())


class LlamaCpp:
    """Its server on loopback, with continuous batching. A document's questions take turns in the slot that holds it."""

    _SLOT_TOKENS, _MOST_SLOTS = 4096, 16

    def __init__(self, model: str) -> None:
        from gguf import GGUFReader

        shape = {name.partition(".")[2]: each for name, each in GGUFReader(model).fields.items()}
        layers, heads, size = (
            shape[x].contents() for x in ("block_count", "attention.head_count_kv", "attention.key_length")
        )
        self._slots = min((CACHE_GIB << 30) // (4 * layers * heads * size * self._SLOT_TOKENS), self._MOST_SLOTS)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = ["--model", model, "--host", "127.0.0.1", "--port", port, "--threads", CORES, "--parallel", self._slots]
        flags += ["--ctx-size", self._slots * self._SLOT_TOKENS, "--cache-ram", 0, "--offline", "--log-disable"]
        flags += ["--flash-attn", "on", "--kv-unified"]  # Without the second, slots are not multiplied together.
        server = subprocess.Popen([os.environ["LLAMA_SERVER"], *map(str, flags)])
        self._url, self.version = f"http://127.0.0.1:{port}", None
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        while self.version is None and server.poll() is None:
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                self.version = json.load(self._open(f"{self._url}/props"))["build_info"]

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        waiting = iter(by_record(requests))

        def serve(slot: int) -> None:
            for request in (each for record in waiting for each in record):
                body = {"prompt": request["prompt_token_ids"], "n_predict": request["max_tokens"], "id_slot": slot}
                body |= {"samplers": ["top_k"], "top_k": 1, "cache_prompt": True, "return_tokens": True}
                body["logit_bias"] = [[token, 100] for token in request["choice_token_ids"] or []]
                request["answer"] = json.load(self._open(f"{self._url}/completion", json.dumps(body).encode()))[
                    "tokens"
                ]

        with ThreadPoolExecutor(self._slots) as pool:
            list(pool.map(serve, range(self._slots)))
        return [request["answer"] for request in requests]


class OpenVino:
    """Continuous batching with prefix caching. It cannot restrict a decision to the letters, so it takes any token."""

    def __init__(self, model: str, dtype: str) -> None:
        import openvino_genai as genai

        self.version, self._genai, scheduling = genai.__version__, genai, genai.SchedulerConfig()
        scheduling.cache_size, scheduling.enable_prefix_caching, scheduling.max_num_batched_tokens = (
            CACHE_GIB,
            True,
            1024,
        )
        # In 8 bits it is left to its defaults, which quantise the activations and the cache too.
        kind = {"bfloat16": "bf16", "float32": "f32"}.get(dtype)
        like = {"INFERENCE_PRECISION_HINT": kind, "KV_CACHE_PRECISION": kind} if kind else {}
        self._pipeline = genai.ContinuousBatchingPipeline(
            model, scheduling, "CPU", like | {"INFERENCE_NUM_THREADS": CORES}
        )

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        """A request finds only the blocks that are there when it is added, so each document's first goes ahead."""
        import numpy as np
        from openvino import Tensor

        records = by_record(requests)
        for wave in ([each[0] for each in records], [x for each in records for x in each[1:]]):
            settings = [self._pipeline.get_config() for _ in wave]
            for request, own in zip(wave, settings, strict=True):
                own.max_new_tokens, own.do_sample = request["max_tokens"], False
            prompts = [Tensor(np.array([each["prompt_token_ids"]], np.int64)) for each in wave]
            for request, done in zip(wave, self._pipeline.generate(prompts, settings) if wave else [], strict=True):
                request["answer"] = list(done.m_generation_ids[0])
        return [request["answer"] for request in requests]


class Transformers:
    """A careful script: one prefill per document and a copy of its cache per question; sorted, padded batches else."""

    def __init__(self, model: str, dtype: str, device: str = "cpu", batch_size: int = PADDED_BATCH) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_grad_enabled(False)
        self.version = version("transformers")
        self._tensor = partial(torch.tensor, device=device)
        self._batch_size = batch_size
        self._mode = torch.inference_mode
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        self._model.config.use_cache = self._model.generation_config.use_cache = True  # SmolLM3's files turn it off.
        self._eos = torch.tensor(self._model.generation_config.eos_token_id).flatten().tolist()

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        alike = defaultdict(list)
        with self._mode():
            for first, *others in by_record(requests):
                if others:
                    self._answer_document([first, *others])
                else:
                    alike[first["choice_token_ids"] is None, first["max_tokens"]].append(first)
            for group in alike.values():
                group.sort(key=lambda request: len(request["prompt_token_ids"]))
                for start in range(0, len(group), self._batch_size):
                    self._answer_batch(group[start : start + self._batch_size])
        return [request["answer"] for request in requests]

    def _answer_document(self, questions: list[Rendered]) -> None:
        common = os.path.commonprefix([question["prompt_token_ids"][:-1] for question in questions])
        cache = self._model(self._tensor([common]), logits_to_keep=1).past_key_values
        for question in questions:
            self._answer_batch([question], copy.deepcopy(cache))

    def _answer_batch(self, batch: list[Rendered], cache: Any = None) -> None:
        prompts = [request["prompt_token_ids"] for request in batch]
        longest = max(len(prompt) for prompt in prompts)
        padded = self._tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        ids, mask = padded.clamp(min=0), (padded >= 0).long()
        if batch[0]["choice_token_ids"]:
            new = slice(cache.get_seq_length() if cache else 0, None)
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            output = self._model(
                ids[:, new], mask, positions[:, new], cache, use_cache=cache is not None, logits_to_keep=1
            )
            for request, logits in zip(batch, output.logits[:, -1], strict=True):
                letters = request["choice_token_ids"]
                request["answer"] = [letters[logits[letters].argmax()]]
            return
        written = self._model.generate(
            ids, attention_mask=mask, past_key_values=cache, max_new_tokens=batch[0]["max_tokens"], do_sample=False
        )
        for request, tokens in zip(batch, written[:, longest:].tolist(), strict=True):
            ends = [index + 1 for index, token in enumerate(tokens) if token in self._eos]
            request["answer"] = tokens[: min(ends, default=None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["transformers", "vllm-eager", "vllm-compiled", "llama.cpp", "openvino"])
    parser.add_argument("model")
    parser.add_argument("dtype")
    parser.add_argument("ready", type=Path, help="a file to create once the model is loaded")
    given = parser.parse_args()

    peer: Transformers | Vllm | LlamaCpp | OpenVino
    if given.peer == "transformers":
        peer = Transformers(given.model, given.dtype)
    elif given.peer == "llama.cpp":
        peer = LlamaCpp(given.model)
    elif given.peer == "openvino":
        peer = OpenVino(given.model, given.dtype)
    else:
        peer = Vllm(given.model, given.dtype, compiled=given.peer == "vllm-compiled")
    peer.answer([{"id": "warm-up", "prompt_token_ids": [9] * 8, "max_tokens": 4, "choice_token_ids": None}])
    given.ready.touch()
    for path in map(Path, map(str.strip, sys.stdin)):
        requests = [json.loads(line) for line in path.read_bytes().splitlines()]
        started = time.perf_counter()
        answers = peer.answer(requests)
        timing = {"run_s": time.perf_counter() - started, "version": peer.version, "answers": answers}
        (unfinished := path.with_suffix(".tmp")).write_text(json.dumps(timing))
        unfinished.replace(path.with_suffix(f".{given.peer}.json"))


if __name__ in ("__main__", "__mp_main__") and is_held_to_avx2():  # vLLM's own processes run this file as the latter.
    hide_avx512()
if __name__ == "__main__":
    main()
