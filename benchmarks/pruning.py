"""Measures what KV pruning saves and loses: perplexity on text that is fed as if the model had generated it."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from batchrun.runtime.engine import Engine
from batchrun.runtime.pruning import Pruner
from benchmarks.measure import (
    SMALL_MODEL,
    add_data_option,
    manifest_of,
    print_table,
    processor,
    records_of,
    run_batchrun,
)

PROMPT_TOKENS = 8
WINDOW = 32
NUM_TEXTS = 8
_STATISTICS_TOKENS = 8000
_NUM_CANDIDATE_TEXTS = 32  # In the published data, the articles after these are not in English.


class Measurement(NamedTuple):
    """The perplexity of the texts, and the KV cache slots that one sequence needed."""

    perplexity: float
    num_slots: int


class NewestOnly(Pruner):
    """The baseline, which keeps the newest keys whatever they hold."""

    def scores(self, *arguments: object) -> Tensor:
        return super().scores(*arguments).zero_()  # Among equals, the newest win.


@torch.inference_mode()
def measure(engine: Engine, texts: list[list[int]], pruner: Pruner | None) -> Measurement:
    """Feed texts of equal length, one token of each in a step, and prune a sequence whenever its slots are full."""
    text_length = len(texts[0])
    num_predicted = text_length - PROMPT_TOKENS
    num_reserved = num_predicted - 1  # The last token is predicted, but never fed.
    if pruner:
        num_reserved = min(num_reserved, pruner.num_kept(PROMPT_TOKENS) + pruner.interval)

    scheduler = engine.scheduler.emptied()
    for text in texts:
        scheduler.add(text, text[:PROMPT_TOKENS], num_reserved)  # The whole text comes back as `sequence.task`.

    loss = 0.0
    for position in range(PROMPT_TOKENS, text_length):
        scheduler.reserve()
        step, sequences = scheduler.schedule()
        hidden_states = engine.network.forward(step, engine.cache)
        logprobs = engine.network.logits(hidden_states).float().log_softmax(-1)  # [texts, vocabulary]
        for sequence, sequence_logprobs in zip(sequences, logprobs, strict=True):
            token_id = sequence.task[position]
            loss -= sequence_logprobs[token_id].item()
            if position + 1 == text_length:
                continue
            if pruner and not scheduler.batch_slots.room[sequence.batch_slot]:
                pruner.prune(sequence.leaf, PROMPT_TOKENS, pruner.num_kept(PROMPT_TOKENS), engine.cache)
                scheduler.shorten(sequence, pruner.interval)
            scheduler.batch_slots.extend(np.array([sequence.batch_slot]), np.array([token_id]))
    return Measurement(math.exp(loss / len(texts) / num_predicted), PROMPT_TOKENS + num_reserved)


def long_texts(engine: Engine, length: int, data: Path | None) -> list[list[int]]:
    """Return the first `length` token ids of the first articles that have so many."""
    texts = []
    for article in records_of("evidence", data)[:_NUM_CANDIDATE_TEXTS]:
        token_ids = engine.renderer.tokenizer.encode(article["document"]).ids
        if len(token_ids) >= length:
            texts.append(token_ids[:length])
    if not texts:
        raise SystemExit(f"No article has {length} tokens. Give a smaller --length.")
    return texts[:NUM_TEXTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--length", type=int, default=768)
    parser.add_argument("--budgets", type=int, nargs="+", default=[384, 192, 96])
    add_data_option(parser)
    options = parser.parse_args()

    engine = Session(Job((), options.model), print).engine
    texts = long_texts(engine, options.length, options.data)
    unpruned = measure(engine, texts, None)
    table = [["`--kv-budget`", "Cache for a sequence", "Perplexity", "Keeping only the newest"]]
    table.append(["none", f"{unpruned.num_slots} tokens", f"{unpruned.perplexity:.2f}", ""])

    with tempfile.TemporaryDirectory() as scratch:
        statistics_file = Path(scratch, "stats.pt")
        sample = ["--manifest", manifest_of("fanout", options.data, Path(scratch)), "--tokens", _STATISTICS_TOKENS]
        run_batchrun("kv-stats", *sample, "--model", options.model, "--to", statistics_file)
        devices = [layer.kernels.device for layer in engine.network.layers]
        for budget in options.budgets:
            pruner_arguments = (engine.network.config, statistics_file, budget, WINDOW, devices)
            pruned = measure(engine, texts, Pruner(*pruner_arguments))
            baseline = measure(engine, texts, NewestOnly(*pruner_arguments))
            size = f"{pruned.num_slots} tokens, {pruned.num_slots / unpruned.num_slots:.0%}"
            table.append([str(budget), size, f"{pruned.perplexity:.2f}", f"{baseline.perplexity:.2f}"])
    print(f"{options.model}, {len(texts)} texts, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
