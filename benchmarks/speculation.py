"""Compares the speed of speculative decoding with that of plain decoding.

A "drafter" proposes tokens for the model to verify. There are three cases: n-gram drafting on answers that quote their
prompt, MTP (multi-token prediction) and Medusa heads that this script trains, and every drafter at a full batch.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from batchrun.core.settings.table import EngineOptions
from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from batchrun.runtime.device.memory import collect_garbage_rarely, keep_freed_memory
from benchmarks.measure import (
    SMALL_MODEL,
    add_data_option,
    print_table,
    processor,
    records_of,
    run_batchrun,
    write_jsonl,
)
from benchmarks.random_models import save_random_model
from benchmarks.workloads import Record

HOLD_OUT_EVERY = 4  # Every fourth record of the `prompts` workload is held out when training the heads.
_TRAINING_QUESTIONS = 200
_QUOTED_PASSAGES = 16
_PASSAGE_WORDS = 110

Drafters = dict[str, dict[str, Any]]  # This maps a drafter's name in the table to its EngineOptions arguments.


@dataclass
class TimedEngine:
    """Wraps an engine to collect its answers and add up the time of its steps."""

    engine: Any
    seconds: float = 0.0
    answers: list[Any] = field(default_factory=list)

    def step(self) -> None:
        started = time.perf_counter()
        self.answers += [answer for _, answer in self.engine.step()]
        self.seconds += time.perf_counter() - started

    @property
    def generated_tokens(self) -> int:
        return sum(answer.generated_tokens for answer in self.answers)

    @property
    def tokens_per_s(self) -> float:
        return self.generated_tokens / self.seconds

    @property
    def tokens_per_pass(self) -> float:
        # Without speculation, `forward_passes` is not recorded, and each token takes one forward pass.
        num_passes = sum(answer.forward_passes or answer.generated_tokens for answer in self.answers)
        return self.generated_tokens / num_passes


def engine_with_requests(records: list[Record], options: EngineOptions) -> TimedEngine:
    """Load an engine in this process, and submit the records to it without running any step."""
    session = Session(Job((), SMALL_MODEL, engine=options), print)
    for request_id, request in enumerate(session.requests(records)):
        session.engine.submit(request_id, (request.id, None), request.query)
    return TimedEngine(session.engine)


def compare(title: str, records: list[Record], drafters: Drafters, max_batch: int | None) -> list[list[str]]:
    """Answer the records without a drafter and with each one, and return the table's rows.

    The machine's speed varies by more than 5% over time. The engines' steps are interleaved so that this affects all of
    them equally.
    """
    plain = engine_with_requests(records, EngineOptions(max_batch=max_batch, speculate="none"))
    speculating = {
        name: engine_with_requests(records, EngineOptions(max_batch=max_batch, **options))
        for name, options in drafters.items()
    }
    keep_freed_memory()
    collect_garbage_rarely()

    busy = [plain, *speculating.values()]
    while busy:
        least_time_used = min(busy, key=lambda timed: timed.seconds)
        least_time_used.step()
        busy = [timed for timed in busy if not timed.engine.is_idle]

    def cells(timed: TimedEngine) -> list[str]:
        speedup = timed.tokens_per_s / plain.tokens_per_s
        return [f"{timed.tokens_per_s:.0f}", f"{speedup:.2f}", f"{timed.tokens_per_pass:.2f}"]

    rows = [[title, "none", *cells(plain)]]
    rows += [["", f"`{name}`", *cells(timed)] for name, timed in speculating.items()]
    return rows


def train_heads(folder: Path, data: Path | None) -> Drafters:
    """Train MTP and Medusa heads on the model's own answers, reusing any answers and heads already in `folder`."""
    records = []
    for number, record in enumerate(records_of("prompts", data)):
        if number % HOLD_OUT_EVERY != 0:
            records.append(record | {"temperature": 0.5, "n": 5})
    for record in records_of("choices", data)[:_TRAINING_QUESTIONS]:
        records.append({"id": record["id"], "prompt": record["question"]})
    manifest = write_jsonl(folder / "training.jsonl", records)
    run_batchrun("--manifest", manifest, "--model", SMALL_MODEL, "--max-tokens", 128)

    drafters = {}
    for kind in ("mtp", "medusa"):
        heads_file = folder / f"{kind}.safetensors"
        if not heads_file.exists():
            print(kind, run_batchrun("train-heads", "--manifest", manifest, "--kind", kind, "--to", heads_file))
        drafters[kind] = {"speculate": kind, "draft": str(heads_file)}
    return drafters


def save_untrained_drafters(folder: Path) -> Drafters:
    """Save an EAGLE-3 network and a draft model that have realistic sizes but random weights.

    Their drafts are of no use, so they show the full cost of drafting with none of its gain.
    """
    shape = AutoConfig.from_pretrained(SMALL_MODEL).to_dict() | {"num_hidden_layers": 4}
    del shape["eos_token_id"]  # `save_random_model` sets this itself.
    draft_model = save_random_model(folder / "draft", shape)
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder / "draft")
    _save_random_eagle3(folder / "eagle3", shape, draft_model.model.layers[0])
    return {kind: {"speculate": kind, "draft": str(folder / kind)} for kind in ("eagle3", "draft")}


def _save_random_eagle3(folder: Path, shape: dict[str, Any], layer: torch.nn.Module) -> None:
    """Save an EAGLE-3 checkpoint whose one layer is shaped like `layer`."""
    hidden_size = shape["hidden_size"]
    tensor_shapes = {}
    for name, parameter in layer.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            # EAGLE-3's attention takes a token's embedding concatenated with a hidden state, so its input is doubled.
            tensor_shapes[f"midlayer.{name}"] = [parameter.shape[0], 2 * hidden_size]
        else:
            tensor_shapes[f"midlayer.{name}"] = list(parameter.shape)
    tensor_shapes["midlayer.hidden_norm.weight"] = [hidden_size]
    tensor_shapes["norm.weight"] = [hidden_size]
    # `fc` combines the hidden states of three layers of the main model.
    tensor_shapes["fc.weight"] = [hidden_size, 3 * hidden_size]
    tensor_shapes["lm_head.weight"] = [shape["vocab_size"], hidden_size]

    folder.mkdir(exist_ok=True)
    save_file({name: torch.randn(size) / 20 for name, size in tensor_shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(shape))


def quoting_records(data: Path | None) -> list[Record]:
    """Return prompts whose answers repeat a passage, which is the n-gram drafter's best case."""
    records = []
    for article in records_of("evidence", data)[:_QUOTED_PASSAGES]:
        passage = " ".join(article["document"].split()[:_PASSAGE_WORDS])
        records.append({"prompt": f"Repeat this text word for word.\n\n{passage}", "max_tokens": 160})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the trained heads there, for another run")
    parser.add_argument("--only-ngram", action="store_true", help="train nothing")
    add_data_option(parser)
    options = parser.parse_args()

    prompts = records_of("prompts", options.data)
    drafters: Drafters = {"ngram": {"speculate": "ngram"}}
    table = [["Work", "Drafter", "Tokens/s", "Times as fast", "Tokens per pass"]]
    table += compare("Quoting, `--max-batch 4`", quoting_records(options.data), drafters, max_batch=4)

    with tempfile.TemporaryDirectory() as scratch:
        if not options.only_ngram:
            folder = options.keep or Path(scratch)
            folder.mkdir(exist_ok=True)
            heads = train_heads(folder, options.data)
            fixed_length = {"mtp --draft-tokens 8": heads["mtp"] | {"draft_tokens": 8}}
            unseen_prompts = prompts[:: 2 * HOLD_OUT_EVERY]  # This takes half of the held-out prompts.
            table += compare("Unseen prompts, `--max-batch 1`", unseen_prompts, heads | fixed_length, max_batch=1)
            drafters |= heads | save_untrained_drafters(folder)
        table += compare("`prompts`, all at once", prompts, drafters, max_batch=None)
    print(f"{processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
