"""Times one of the engines that batchrun is compared with (a "peer"), using greedy decoding.

Each line of standard input is the path of a JSONL file of tokenised requests, as `batchrun render` prints them. The run
time and the answers for NAME.jsonl are written to NAME.PEER.json. A request is either a generation, or a "decision": a
multiple-choice question that is answered with one option's letter.

This script may run in the peer's own Python environment, so it does not import batchrun.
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

# A request as `batchrun render` prints it. Its "choice_token_ids" are the tokens of a decision's letters, or None for
# a generation. Some peers store their result in it, under "answer".
Rendered = dict[str, Any]
TRANSFORMERS_BATCH_SIZE = 32
CORES = len(os.sched_getaffinity(0))
CACHE_GIB = int(os.environ.get("VLLM_CPU_KVCACHE_SPACE", 6))  # The other peers use vLLM's KV cache size too.
_WARM_UP = {"id": "warm-up", "prompt_token_ids": [9] * 8, "max_tokens": 4, "choice_token_ids": None}


class Peer(Protocol):
    """Another engine, with its model loaded."""

    version: str

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        """Return the token ids of each request's answer. A decision's answer is one token."""


def is_held_to_avx2() -> bool:
    """Return whether the environment restricts PyTorch to AVX2, even on a processor with newer instructions."""
    return os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"


def hide_avx512() -> None:
    """Make torch report that the processor lacks AVX-512. vLLM picks its kernels from that, and has no override."""
    import torch

    torch.cpu._is_avx512_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False


def group_by_record(requests: list[Rendered]) -> list[list[Rendered]]:
    """Group the requests by the input record that they came from, such as a document with several questions."""
    groups = defaultdict(list)
    for request in requests:
        groups[request["id"]].append(request)
    return list(groups.values())


def vllm_variables() -> dict[str, str]:
    """Return the environment variables with which vLLM runs as a peer."""
    return {
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in sorted(os.sched_getaffinity(0))),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_KVCACHE_SPACE": str(CACHE_GIB),
        "VLLM_LOGGING_LEVEL": "ERROR",
        # Listen only on the loopback interface, and send no usage statistics.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }


class Vllm:
    """vLLM's offline engine with prefix caching, on all cores."""

    def __init__(self, model: str, dtype: str, compiled: bool) -> None:
        os.environ |= vllm_variables()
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
    """Runs llama.cpp's HTTP server on localhost, with continuous batching.

    The server has a fixed number of "slots", each of which holds one sequence and caches its prompt. A document's
    questions are sent to the same slot one after another, so that they reuse the cached document.
    """

    _SLOT_TOKENS = 4096
    _MAX_SLOTS = 16
    _LETTER_BIAS = 100  # This logit bias is large enough to make a decision always pick one of its letters.

    def __init__(self, model: str) -> None:
        self._num_slots = self._slots_that_fit(model)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            free_port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{free_port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Ignore any HTTP proxy.

        flags = ["--model", model, "--host", "127.0.0.1", "--port", free_port, "--threads", CORES]
        flags += ["--parallel", self._num_slots, "--ctx-size", self._num_slots * self._SLOT_TOKENS]
        flags += ["--cache-ram", 0, "--offline", "--log-disable", "--flash-attn", "on"]
        flags += ["--kv-unified"]  # Without this, the slots are not batched into the same matrix multiplications.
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
        numbers_per_token = 2 * num_layers * num_kv_heads * head_dim  # Each head stores a key and a value.
        slot_bytes = 2 * numbers_per_token * self._SLOT_TOKENS  # Each number takes two bytes.
        cache_bytes = CACHE_GIB << 30
        return min(cache_bytes // slot_bytes, self._MAX_SLOTS)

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
    """Runs OpenVINO GenAI with continuous batching and prefix caching.

    It cannot restrict a decision to the options' letters, so the answer is the likeliest token of the whole vocabulary.
    """

    def __init__(self, model: str, dtype: str) -> None:
        import openvino_genai as genai

        self.version = genai.__version__
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size = CACHE_GIB
        scheduling.enable_prefix_caching = True
        scheduling.max_num_batched_tokens = 1024

        properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": CORES}
        # For int8, keep OpenVINO's defaults, which quantise the activations and the KV cache too.
        if dtype != "int8":
            precision = {"bfloat16": "bf16", "float32": "f32"}[dtype]
            properties["INFERENCE_PRECISION_HINT"] = precision
            properties["KV_CACHE_PRECISION"] = precision
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduling, "CPU", properties)

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        # A request can reuse only the cache blocks that exist when it is added. So run the first question of each
        # document on its own, which caches the document for the remaining questions.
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
    """Runs plain transformers, with the optimisations that a careful user would write by hand.

    It prefills a document once, and copies its KV cache for each question. Other requests run in padded batches, sorted
    by length.
    """

    def __init__(self, model: str, dtype: str, device: str = "cpu", batch_size: int = TRANSFORMERS_BATCH_SIZE) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_grad_enabled(False)
        self.version = version("transformers")
        self._tensor = partial(torch.tensor, device=device)
        self._batch_size = batch_size
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        # Enable the KV cache explicitly, because SmolLM3's config files turn it off.
        self._model.config.use_cache = True
        self._model.generation_config.use_cache = True
        # `eos_token_id` is either one id or a list of ids. Make it a list in both cases.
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
        # Leave each prompt's last token out of the shared prefix, because the question needs that token's logits.
        prefix = os.path.commonprefix([question["prompt_token_ids"][:-1] for question in questions])
        kv_cache = self._model(self._tensor([prefix]), logits_to_keep=1).past_key_values
        for question in questions:
            self._answer_batch([question], copy.deepcopy(kv_cache))

    def _answer_batch(self, batch: list[Rendered], kv_cache: Any = None) -> None:
        """Run the requests as a left-padded batch, and set each one's "answer". `kv_cache` may hold a prefix."""
        prompts = [request["prompt_token_ids"] for request in batch]
        longest = max(len(prompt) for prompt in prompts)
        # -1 marks the padding. It becomes token 0 in the input, and is masked out of attention.
        padded = self._tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        token_ids = padded.clamp(min=0)  # [batch, longest]
        attention_mask = (padded >= 0).long()
        if batch[0]["choice_token_ids"]:
            self._decide(batch, token_ids, attention_mask, kv_cache)
        else:
            self._generate(batch, token_ids, attention_mask, kv_cache)

    def _decide(self, batch: list[Rendered], token_ids: Any, attention_mask: Any, kv_cache: Any) -> None:
        """Answer each decision with its likeliest letter, from a single forward pass."""
        num_cached = kv_cache.get_seq_length() if kv_cache else 0
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)  # Each row counts from its first real token.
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

        # The reply is read as soon as it exists, so write it atomically.
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(reply))
        unfinished.replace(path.with_suffix(f".{options.peer}.json"))


# vLLM's subprocesses import this file under the name "__mp_main__", and AVX-512 must be hidden from them too.
if __name__ in ("__main__", "__mp_main__") and is_held_to_avx2():
    hide_avx512()
if __name__ == "__main__":
    main()
