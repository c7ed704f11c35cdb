"""Loads one peer, and times it on each file of requests that its standard input names.

Each line of the input is a JSON list: the path of a JSONL file of tokenised requests, and a time limit in seconds or
null. The run time and the answers for NAME.jsonl are written to NAME.PEER.json, or null if the limit was passed.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.peers import NO_DEADLINE, CutOff, Peer, Rendered, is_held_to_avx2
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.peers.openvino_peer import OpenVino
from benchmarks.peers.transformers_peer import Transformers
from benchmarks.peers.vllm_peer import Vllm, hide_avx512

_WARM_UP_TOKENS = 70
_WARM_UP = {"id": "warm-up", "prompt_token_ids": [9] * 8, "max_tokens": 4, "choice_token_ids": None}


def load_peer(name: str, model: str, dtype: str) -> Peer:
    if name == "transformers":
        return Transformers(model, dtype)
    if name == "llama.cpp":
        return LlamaCpp(model)
    if name == "openvino":
        return OpenVino(model, dtype)
    return Vllm(model, dtype, compiled=name == "vllm-compiled")


def timed_answers(peer: Peer, requests: list[Rendered], timeout_s: float | None) -> dict[str, Any] | None:
    """Return the peer's answers, its time and its version, or None if it takes longer than `timeout_s`."""
    started = time.perf_counter()
    try:
        answers = peer.answer(requests, deadline=NO_DEADLINE if timeout_s is None else started + timeout_s)
    except CutOff:
        return None
    return {"run_s": time.perf_counter() - started, "version": peer.version, "answers": answers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["transformers", "vllm-eager", "vllm-compiled", "llama.cpp", "openvino"])
    parser.add_argument("model")
    parser.add_argument("dtype")
    parser.add_argument("ready", type=Path, help="a file to create once the model is loaded")
    options = parser.parse_args()

    peer = load_peer(options.peer, options.model, options.dtype)
    # A peer may compile or allocate for its first real batch, which should not count against it.
    peer.answer([_WARM_UP | {"id": token, "prompt_token_ids": [token] * _WARM_UP_TOKENS} for token in range(10, 18)])
    options.ready.touch()
    for order in sys.stdin:
        file_name, timeout_s = json.loads(order)
        path = Path(file_name)
        requests = [json.loads(line) for line in path.read_bytes().splitlines()]
        reply = timed_answers(peer, requests, timeout_s)
        peer.forget()
        peer.answer([dict(_WARM_UP)])

        # The reply is read as soon as it exists, so write it atomically.
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(reply))
        unfinished.replace(path.with_suffix(f".{options.peer}.json"))


# vLLM's subprocesses import this file under the name "__mp_main__", and AVX-512 must be hidden from them too.
if __name__ in ("__main__", "__mp_main__") and is_held_to_avx2():
    hide_avx512()
if __name__ == "__main__":
    main()
