"""Measures how much KV cache memory is saved by pruning (--kv-budget), and how much it raises perplexity.

Pruning applies only to generated tokens, so each text is fed one token at a time, as if the model had generated it.
"""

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

PROMPT_TOKENS = 8  # The number of tokens at the start of each text that serve as its prompt.
WINDOW = 32  # The number of most recent tokens that are never pruned.
NUM_TEXTS = 8
_STATISTICS_TOKENS = 8000  # The size of the sample from which `kv-stats` gathers the pruner's query statistics.
_NUM_CANDIDATE_TEXTS = 32  # In the real `evidence` data (XQuAD), only the first 32 articles are in English.


class Measurement(NamedTuple):
    """Holds the perplexity of the texts, and the number of KV cache slots (one per token) that a sequence needed."""

    perplexity: float
    num_slots: int


class NewestOnly(Pruner):
    """This baseline keeps only the most recent tokens, regardless of their content."""

    def scores(self, *arguments: object) -> Tensor:
        return super().scores(*arguments).zero_()  # All scores tie, and Pruner breaks ties in favour of newer tokens.


@torch.inference_mode()
def measure(engine: Engine, texts: list[list[int]], pruner: Pruner | None) -> Measurement:
    """Measure the perplexity of texts of equal length, feeding one token of each text per step.

    With a pruner, a sequence is pruned whenever it has filled its KV cache slots.
    """
    text_length = len(texts[0])
    num_predicted = text_length - PROMPT_TOKENS
    num_reserved = num_predicted - 1  # The last token is predicted, but never fed.
    if pruner:
        # A pruned sequence holds at most the tokens that pruning keeps, plus those added before the next pruning.
        num_reserved = min(num_reserved, pruner.num_kept(PROMPT_TOKENS) + pruner.interval)

    scheduler = engine.scheduler.emptied()  # This makes a new scheduler for the same KV cache.
    for text in texts:
        # The scheduler stores its first argument as `sequence.task`, so the loop below can read the whole text there.
        scheduler.add(text, text[:PROMPT_TOKENS], num_reserved)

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
            is_full = scheduler.batch_slots.room[sequence.batch_slot] == 0
            if pruner and is_full:
                pruner.prune(sequence.leaf, PROMPT_TOKENS, pruner.num_kept(PROMPT_TOKENS), engine.cache)
                scheduler.shorten(sequence, pruner.interval)
            # Append the text's real next token, where generation would append a sampled one.
            scheduler.batch_slots.extend(np.array([sequence.batch_slot]), np.array([token_id]))
    return Measurement(math.exp(loss / len(texts) / num_predicted), PROMPT_TOKENS + num_reserved)


def long_texts(engine: Engine, length: int, data: Path | None) -> list[list[int]]:
    """Return the token ids of up to NUM_TEXTS articles, truncated to `length`. Shorter articles are skipped."""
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

    job_without_manifests = Job((), options.model)
    engine = Session(job_without_manifests, print).engine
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
