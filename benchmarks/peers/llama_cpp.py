"""Runs llama.cpp as a peer."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.peers import CACHE_GIB, CORES, NO_DEADLINE, CutOff, Rendered, group_by_record

_MAX_SLOTS = 16
_MAX_CACHE_TOKENS = 1 << 16
_LETTER_BIAS = 100  # This logit bias is large enough to make a decision always pick one of its letters.
_POLL_SECONDS = 0.2


class LlamaCpp:
    """Runs llama.cpp's HTTP server on localhost, with continuous batching.

    The server has a fixed number of "slots", each of which holds one sequence and caches its prompt. A document's
    questions are sent to the same slot one after another, so that they reuse the cached document.
    """

    def __init__(self, model: str) -> None:
        self._cache_tokens = min(_tokens_that_fit(model), _MAX_CACHE_TOKENS)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            free_port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{free_port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Ignore any HTTP proxy.

        flags = ["--model", model, "--host", "127.0.0.1", "--port", free_port, "--threads", CORES]
        flags += ["--parallel", _MAX_SLOTS, "--ctx-size", self._cache_tokens]
        flags += ["--cache-ram", 0, "--offline", "--log-disable", "--flash-attn", "on"]
        flags += ["--kv-unified"]  # Without this, the slots are not batched into the same matrix multiplications.
        flags += ["--slot-save-path", tempfile.gettempdir()]  # Nothing is saved, but erasing a slot needs this flag.
        server = subprocess.Popen([os.environ["LLAMA_SERVER"], *map(str, flags)])
        self.version = self._wait_for_version(server)

    def _wait_for_version(self, server: subprocess.Popen) -> str:
        """Wait until the server answers, and return its version."""
        while server.poll() is None:
            time.sleep(_POLL_SECONDS)
            with contextlib.suppress(OSError):
                return json.load(self._opener.open(f"{self._url}/props"))["build_info"]
        raise SystemExit(f"llama-server exited with {server.returncode}")

    def answer(self, requests: list[Rendered], deadline: float = NO_DEADLINE) -> list[list[int]]:
        longest = max(len(request["prompt_token_ids"]) + request["max_tokens"] for request in requests)
        num_slots = min(self._cache_tokens // longest, _MAX_SLOTS)  # The slots share one KV cache.
        waiting_records = iter(group_by_record(requests))  # All threads take from this one iterator.

        def serve(slot: int) -> None:
            for record in waiting_records:
                for request in record:
                    request["answer"] = self._complete(request, slot, deadline)

        try:
            with ThreadPoolExecutor(num_slots) as pool:
                list(pool.map(serve, range(num_slots)))
        except TimeoutError:  # The server drops a request whose connection is closed.
            raise CutOff from None
        return [request["answer"] for request in requests]

    def forget(self) -> None:
        for slot in range(_MAX_SLOTS):
            self._post(f"slots/{slot}?action=erase", {}, NO_DEADLINE)

    def _complete(self, request: Rendered, slot: int, deadline: float) -> list[int]:
        body = {
            "prompt": request["prompt_token_ids"],
            "n_predict": request["max_tokens"],
            "id_slot": slot,
            "samplers": ["top_k"],
            "top_k": 1,
            "cache_prompt": True,
            "return_tokens": True,
            "logit_bias": [[token_id, _LETTER_BIAS] for token_id in request["choice_token_ids"] or []],
        }
        if request.get("json_schema"):
            body["json_schema"] = json.loads(request["json_schema"])
        return self._post("completion", body, deadline)["tokens"]

    def _post(self, path: str, body: dict[str, Any], deadline: float) -> Any:
        """Return the server's reply, or raise TimeoutError at the deadline."""
        seconds_left = deadline - time.perf_counter()
        if seconds_left <= 0:
            raise TimeoutError
        timeout_s = None if deadline == NO_DEADLINE else seconds_left
        with self._opener.open(f"{self._url}/{path}", json.dumps(body).encode(), timeout_s) as response:
            return json.load(response)


def _tokens_that_fit(model: str) -> int:
    """Return how many tokens a KV cache of CACHE_GIB holds."""
    from gguf import GGUFReader

    # A field's name starts with the architecture, like "llama.block_count".
    fields = {name.partition(".")[2]: field for name, field in GGUFReader(model).fields.items()}
    num_layers = fields["block_count"].contents()
    num_kv_heads = fields["attention.head_count_kv"].contents()
    head_dim = fields["embedding_length"].contents() // fields["attention.head_count"].contents()
    if "attention.key_length" in fields:
        head_dim = fields["attention.key_length"].contents()
    numbers_per_token = 2 * num_layers * num_kv_heads * head_dim  # Each head stores a key and a value.
    token_bytes = 2 * numbers_per_token  # Each number takes two bytes.
    return (CACHE_GIB << 30) // token_bytes
