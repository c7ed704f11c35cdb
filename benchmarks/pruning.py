"""What KV pruning saves and loses: perplexity on real text that is fed as if the model had generated it."""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from batchrun.runtime.engine import Engine
from batchrun.runtime.pruning import Pruner
from benchmarks.measure import SMALL_MODEL, WORKLOAD_FOLDER, print_table, processor, records_of, run_batchrun

PROMPT, WINDOW = 8, 32


class NewestOnly(Pruner):
    def scores(self, *arguments: object) -> Tensor:
        return super().scores(*arguments).zero_()  # Among equals, the newest win.


@torch.inference_mode()
def perplexity(engine: Engine, texts: list[list[int]], pruner: Pruner | None) -> tuple[float, int]:
    """With the slots that one sequence needs."""
    scheduler, fed, loss = engine.scheduler.emptied(), len(texts[0]) - PROMPT - 1, 0.0
    reserved = min(fed, pruner.num_kept(PROMPT) + pruner.interval) if pruner else fed
    for text in texts:
        scheduler.add(text, text[:PROMPT], reserved)
    for position in range(PROMPT, len(texts[0])):
        scheduler.reserve()
        step, ready = scheduler.schedule()
        logprobs = engine.network.logits(engine.network.forward(step, engine.cache)).float().log_softmax(-1)
        for sequence, row in zip(ready, logprobs, strict=True):
            loss -= row[sequence.task[position]].item()
            if position + 1 < len(sequence.task):
                if pruner and not scheduler.lanes.room[sequence.lane]:
                    pruner.prune(sequence.leaf, PROMPT, pruner.num_kept(PROMPT), engine.cache)
                    scheduler.shorten(sequence, pruner.interval)
                scheduler.lanes.extend(np.array([sequence.lane]), np.array([sequence.task[position]]))
    return math.exp(loss / len(texts) / (fed + 1)), PROMPT + reserved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--length", type=int, default=768)
    parser.add_argument("--budgets", type=int, nargs="+", default=[384, 192, 96])
    given = parser.parse_args()
    engine = Session(Job((), given.model), print).engine
    encoded = (engine.renderer.tokenizer.encode(each["document"]).ids for each in records_of("evidence")[:32])
    texts = [ids[: given.length] for ids in encoded if len(ids) >= given.length][:8]
    whole, all_slots = perplexity(engine, texts, None)
    table = [["`--kv-budget`", "Cache for a sequence", "Perplexity", "Keeping only the newest"]]
    table.append(["none", f"{all_slots} tokens", f"{whole:.2f}", ""])

    with tempfile.TemporaryDirectory() as scratch:
        statistics, network = Path(scratch) / "stats.pt", engine.network
        sample = "--manifest", WORKLOAD_FOLDER / "fanout.jsonl", "--tokens", 8000
        run_batchrun("kv-stats", *sample, "--model", given.model, "--to", statistics)
        for budget in given.budgets:
            arguments = network.config, statistics, budget, WINDOW, [layer.kernels.device for layer in network.layers]
            (ours, slots), (newest, _) = (perplexity(engine, texts, kind(*arguments)) for kind in (Pruner, NewestOnly))
            table.append([str(budget), f"{slots} tokens, {slots / all_slots:.0%}", f"{ours:.2f}", f"{newest:.2f}"])
    print(f"{given.model}, {len(texts)} texts, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
