"""The benchmarks' default workloads, which a seeded generator makes from invented text.

Each has the counts, lengths, prefix sharing and kinds of answer of a sample of public data. The text is far more
regular than real text, so timings carry over roughly, and accuracies do not. docs/internals/performance.md says how
to use real data.
"""

import random
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import articles, assistant_requests, contracts, short_questions

Record = dict[str, Any]

GENERATORS: dict[str, Callable[[random.Random], list[Record]]] = {
    "fanout": contracts.fanout_records,
    "contracts": contracts.held_out_records,
    "docqa": articles.docqa_records,
    "evidence": articles.evidence_records,
    "choices": short_questions.choice_records,
    "prompts": short_questions.prompt_records,
    "texts": assistant_requests.request_records,
}


def generate(workload: str) -> list[Record]:
    """Return a workload's manifest records. Its name is the seed, so they are the same on every call."""
    return GENERATORS[workload](random.Random(workload))
