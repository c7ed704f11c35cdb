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
from typing import Any, Protocol

Rendered = dict[str, Any]  # A request as `batchrun render` prints it. Some peers add its "answer".
PADDED_BATCH = 32
CORES = len(os.sched_getaffinity(0))
CACHE_GIB = int(os.environ.get("VLLM_CPU_KVCACHE_SPACE", 6))  # For every peer.
_WARM_UP = {"id": "warm-up", "prompt_token_ids": [9] * 8, "max_tokens": 4, "choice_token_ids": None}


class Peer(Protocol):
    """Another engine, with its model loaded."""

    version: str

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        """Return the token ids of each request's answer. A decision's answer is one token."""


def is_held_to_avx2() -> bool:
    return os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"


def hide_avx512() -> None:
    """Make torch deny AVX-512. vLLM picks its build by asking the processor, and has no setting for it."""
    import torch

    torch.cpu._is_avx512_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False


def group_by_record(requests: list[Rendered]) -> list[list[Rendered]]:
    """Return a list for each record of the manifest, such as a document, that holds its requests."""
    groups = defaultdict(list)
    for request in requests:
        groups[request["id"]].append(request)
    return list(groups.values())


class Vllm:
    """vLLM's offline engine with prefix caching, on all cores."""

    def __init__(self, model: str, dtype: str, compiled: bool) -> None:
        os.environ |= {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in sorted(os.sched_getaffinity(0))),
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "VLLM_CPU_KVCACHE_SPACE": str(CACHE_GIB),
            "VLLM_LOGGING_LEVEL": "ERROR",
            # It stays on loopback, and sends no statistics.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
        }
        import vllm

        self.version = vllm.__version__
        self._engine = vllm.LLM(
            model, dtype=dtype, max_model_len=8192, enable_prefix_caching=True, enforce_eager=not compiled
        )

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": request["prompt_token_ids"]} for request in requests]
        settings = [
            SamplingParams(
                temperature=0, max_tokens=request["max_tokens"], allowed_token_ids=request["choice_token_ids"]
            )
            for request in requests
        ]
        results = self._engine.generate(prompts, settings, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]


class LlamaCpp:
    """llama.cpp's server on loopback, with continuous batching. A document's questions take turns in one slot."""

    _SLOT_TOKENS = 4096
    _MAX_SLOTS = 16
    _LETTER_BIAS = 100  # Large enough that a decision always takes one of its letters.

    def __init__(self, model: str) -> None:
        self._num_slots = self._slots_that_fit(model)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            free_port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{free_port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        flags = ["--model", model, "--host", "127.0.0.1", "--port", free_port, "--threads", CORES]
        flags += ["--parallel", self._num_slots, "--ctx-size", self._num_slots * self._SLOT_TOKENS]
        flags += ["--cache-ram", 0, "--offline", "--log-disable", "--flash-attn", "on"]
        flags += ["--kv-unified"]  # Without it, slots are not multiplied together.
        server = subprocess.Popen([os.environ["LLAMA_SERVER"], *map(str, flags)])
        self.version = self._wait_for_version(server)

    def _slots_that_fit(self, model: str) -> int:
        """Return how many slots a KV cache of CACHE_GIB holds."""
        from gguf import GGUFReader

        # A field's name starts with the architecture, like "llama.block_count".
        fields = {name.partition(".")[2]: field for name, field in GGUFReader(model).fields.items()}
        num_layers = fields["block_count"].contents()
        num_kv_heads = fields["attention.head_count_kv"].contents()
        head_dim = fields["attention.key_length"].contents()
        token_bytes = 2 * 2 * num_layers * num_kv_heads * head_dim  # A key and a value, of two bytes a number.
        return min((CACHE_GIB << 30) // (token_bytes * self._SLOT_TOKENS), self._MAX_SLOTS)

    def _wait_for_version(self, server: subprocess.Popen) -> str:
        """Wait until the server answers, and return its version."""
        while server.poll() is None:
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                return json.load(self._opener.open(f"{self._url}/props"))["build_info"]
        raise SystemExit(f"llama-server exited with {server.returncode}")

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        waiting_records = iter(group_by_record(requests))  # All threads take from this one iterator.

        def serve(slot: int) -> None:
            for record in waiting_records:
                for request in record:
                    request["answer"] = self._complete(request, slot)

        with ThreadPoolExecutor(self._num_slots) as pool:
            list(pool.map(serve, range(self._num_slots)))
        return [request["answer"] for request in requests]

    def _complete(self, request: Rendered, slot: int) -> list[int]:
        body = {
            "prompt": request["prompt_token_ids"],
            "n_predict": request["max_tokens"],
            "id_slot": slot,
            "samplers": ["top_k"],
            "top_k": 1,
            "cache_prompt": True,
            "return_tokens": True,
            "logit_bias": [[token_id, self._LETTER_BIAS] for token_id in request["choice_token_ids"] or []],
        }
        response = self._opener.open(f"{self._url}/completion", json.dumps(body).encode())
        return json.load(response)["tokens"]


class OpenVino:
    """Continuous batching with prefix caching. It cannot restrict a decision to the letters, so it takes any token."""

    def __init__(self, model: str, dtype: str) -> None:
        import openvino_genai as genai

        self.version = genai.__version__
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size = CACHE_GIB
        scheduling.enable_prefix_caching = True
        scheduling.max_num_batched_tokens = 1024

        properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": CORES}
        # In 8 bits it is left to its defaults, which quantise the activations and the KV cache too.
        if dtype != "int8":
            precision = {"bfloat16": "bf16", "float32": "f32"}[dtype]
            properties["INFERENCE_PRECISION_HINT"] = precision
            properties["KV_CACHE_PRECISION"] = precision
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduling, "CPU", properties)

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        # A request finds only the cache blocks that are there when it is added, so each document's first goes ahead.
        records = group_by_record(requests)
        self._answer_together([record[0] for record in records])
        self._answer_together([request for record in records for request in record[1:]])
        return [request["answer"] for request in requests]

    def _answer_together(self, requests: list[Rendered]) -> None:
        import numpy as np
        from openvino import Tensor

        if not requests:
            return
        prompts = []
        configs = []
        for request in requests:
            prompts.append(Tensor(np.array([request["prompt_token_ids"]], np.int64)))
            config = self._pipeline.get_config()
            config.max_new_tokens = request["max_tokens"]
            config.do_sample = False
            configs.append(config)
        for request, result in zip(requests, self._pipeline.generate(prompts, configs), strict=True):
            request["answer"] = list(result.m_generation_ids[0])


class Transformers:
    """A careful transformers script.

    It prefills a document once, and copies its KV cache for each question. Other requests run in padded batches, sorted
    by length.
    """

    def __init__(self, model: str, dtype: str, device: str = "cpu", batch_size: int = PADDED_BATCH) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_grad_enabled(False)
        self.version = version("transformers")
        self._tensor = partial(torch.tensor, device=device)
        self._batch_size = batch_size
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        # SmolLM3's files turn the KV cache off.
        self._model.config.use_cache = True
        self._model.generation_config.use_cache = True
        # A config has either one id or a list.
        self._eos_token_ids = torch.tensor(self._model.generation_config.eos_token_id).flatten().tolist()

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        import torch

        batchable = defaultdict(list)
        with torch.inference_mode():
            for record in group_by_record(requests):
                if len(record) > 1:
                    self._answer_document(record)
                else:
                    (request,) = record
                    is_generation = request["choice_token_ids"] is None
                    batchable[is_generation, request["max_tokens"]].append(request)
            for group in batchable.values():
                group.sort(key=lambda request: len(request["prompt_token_ids"]))
                for start in range(0, len(group), self._batch_size):
                    self._answer_batch(group[start : start + self._batch_size])
        return [request["answer"] for request in requests]

    def _answer_document(self, questions: list[Rendered]) -> None:
        # Each question keeps at least its last token, whose logits it needs.
        prefix = os.path.commonprefix([question["prompt_token_ids"][:-1] for question in questions])
        kv_cache = self._model(self._tensor([prefix]), logits_to_keep=1).past_key_values
        for question in questions:
            self._answer_batch([question], copy.deepcopy(kv_cache))

    def _answer_batch(self, batch: list[Rendered], kv_cache: Any = None) -> None:
        """Pad the prompts on the left, and give each request its "answer". `kv_cache` holds their first tokens."""
        prompts = [request["prompt_token_ids"] for request in batch]
        longest = max(len(prompt) for prompt in prompts)
        padded = self._tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        token_ids = padded.clamp(min=0)  # [batch, longest]
        attention_mask = (padded >= 0).long()
        if batch[0]["choice_token_ids"]:
            self._decide(batch, token_ids, attention_mask, kv_cache)
        else:
            self._generate(batch, token_ids, attention_mask, kv_cache)

    def _decide(self, batch: list[Rendered], token_ids: Any, attention_mask: Any, kv_cache: Any) -> None:
        num_cached = kv_cache.get_seq_length() if kv_cache else 0
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        output = self._model(
            input_ids=token_ids[:, num_cached:],
            attention_mask=attention_mask,
            position_ids=positions[:, num_cached:],
            past_key_values=kv_cache,
            use_cache=kv_cache is not None,
            logits_to_keep=1,
        )
        for request, logits in zip(batch, output.logits[:, -1], strict=True):
            letter_ids = request["choice_token_ids"]
            request["answer"] = [letter_ids[logits[letter_ids].argmax()]]

    def _generate(self, batch: list[Rendered], token_ids: Any, attention_mask: Any, kv_cache: Any) -> None:
        sequences = self._model.generate(
            token_ids,
            attention_mask=attention_mask,
            past_key_values=kv_cache,
            max_new_tokens=batch[0]["max_tokens"],
            do_sample=False,
        )
        prompt_length = token_ids.shape[1]
        for request, new_tokens in zip(batch, sequences[:, prompt_length:].tolist(), strict=True):
            request["answer"] = self._without_padding(new_tokens)

    def _without_padding(self, tokens: list[int]) -> list[int]:
        """Return the tokens up to and including the first EOS."""
        for index, token in enumerate(tokens):
            if token in self._eos_token_ids:
                return tokens[: index + 1]
        return tokens


def load_peer(name: str, model: str, dtype: str) -> Peer:
    if name == "transformers":
        return Transformers(model, dtype)
    if name == "llama.cpp":
        return LlamaCpp(model)
    if name == "openvino":
        return OpenVino(model, dtype)
    return Vllm(model, dtype, compiled=name == "vllm-compiled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["transformers", "vllm-eager", "vllm-compiled", "llama.cpp", "openvino"])
    parser.add_argument("model")
    parser.add_argument("dtype")
    parser.add_argument("ready", type=Path, help="a file to create once the model is loaded")
    options = parser.parse_args()

    peer = load_peer(options.peer, options.model, options.dtype)
    peer.answer([dict(_WARM_UP)])
    options.ready.touch()
    for path_line in sys.stdin:
        path = Path(path_line.strip())
        requests = [json.loads(line) for line in path.read_bytes().splitlines()]
        started = time.perf_counter()
        answers = peer.answer(requests)
        reply = {"run_s": time.perf_counter() - started, "version": peer.version, "answers": answers}

        # The reply is read as soon as it exists, so it must appear whole.
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(reply))
        unfinished.replace(path.with_suffix(f".{options.peer}.json"))


if __name__ in ("__main__", "__mp_main__") and is_held_to_avx2():  # vLLM's own processes run this file as the latter.
    hide_avx512()
if __name__ == "__main__":
    main()
