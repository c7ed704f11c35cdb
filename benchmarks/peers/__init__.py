"""The engines that batchrun is compared with (the "peers"), and what they have in common.

A request is either a generation, or a "decision": a multiple-choice question that is answered with one option's letter.
Every peer decodes greedily. A peer may run in a Python environment of its own, so `serve.py` and the peers' own files
do not import batchrun.
"""

import math
import os
import time
from collections import defaultdict
from typing import Any, Protocol

# A request as `batchrun render` prints it. Its "choice_token_ids" are the tokens of a decision's letters, or None for
# a generation. It may have a "json_schema". Some peers store their result in it, under "answer".
Rendered = dict[str, Any]
CORES = len(os.sched_getaffinity(0))
CACHE_GIB = int(os.environ.get("VLLM_CPU_KVCACHE_SPACE", 4))  # Every engine gets vLLM's size of KV cache.
NO_DEADLINE = math.inf


class CutOff(Exception):
    """A peer's deadline has passed. It has dropped its unfinished requests, and can be given others."""


class Peer(Protocol):
    """Another engine, with its model loaded."""

    version: str

    def answer(self, requests: list[Rendered], deadline: float = NO_DEADLINE) -> list[list[int]]:
        """Return the token ids of each request's answer, or raise CutOff. A decision's answer is one token."""

    def forget(self) -> None:
        """Empty the KV cache, so that requests which are given again are computed again."""


def is_past(deadline: float) -> bool:
    """Return whether a time of `time.perf_counter` has passed."""
    return time.perf_counter() > deadline


def is_held_to_avx2() -> bool:
    """Return whether the environment restricts PyTorch to AVX2, even on a processor with newer instructions."""
    return os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"


def group_by_record(requests: list[Rendered]) -> list[list[Rendered]]:
    """Group the requests by the input record that they came from, such as a document with several questions."""
    groups = defaultdict(list)
    for request in requests:
        groups[request["id"]].append(request)
    return list(groups.values())
