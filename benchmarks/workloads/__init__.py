"""Generates the benchmarks' default workloads, which are lists of input records, from invented text.

Each workload imitates a sample of a public data set in its number of records, lengths, shared prefixes and kinds of
answer. The text is far more repetitive than real text, so timings are roughly representative but accuracies are not.
docs/internals/performance.md says how to use real data.
"""

import random
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import articles, assistant_requests, contracts, orders, short_questions

Record = dict[str, Any]

GENERATORS: dict[str, Callable[[random.Random], list[Record]]] = {
    "fanout": contracts.fanout_records,
    "contracts": contracts.held_out_records,
    "docqa": articles.docqa_records,
    "evidence": articles.evidence_records,
    "choices": short_questions.choice_records,
    "prompts": short_questions.prompt_records,
    "texts": assistant_requests.request_records,
    "labels": assistant_requests.labelling_records,
    "extract": orders.extraction_records,
}


def generate(workload: str) -> list[Record]:
    """Return a workload's manifest records. Its name is the seed, so they are the same on every call."""
    return GENERATORS[workload](random.Random(workload))
