"""Speculation against plain decoding: on outputs that quote, with heads trained here, and at a full batch."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from batchrun.core.settings.table import EngineOptions
from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from batchrun.runtime.device.memory import collect_garbage_rarely, keep_freed_memory
from benchmarks.measure import SMALL_MODEL, print_table, processor, records_of, run_batchrun
from benchmarks.random_models import save_random_model

HELD_OUT = 4  # One in this many of `prompts` is kept from training.

Drafters = dict[str, dict[str, Any]]


def compare(title: str, records: list[dict[str, Any]], drafters: Drafters, max_batch: int | None) -> list[list[str]]:
    """The engines take steps in turn, so that the machine's drift, which exceeds 5%, meets all of them alike."""
    engines, seconds, answers = {}, {}, {}
    for name, options in ({"none": {}} | drafters).items():
        session = Session(Job((), SMALL_MODEL, engine=EngineOptions(max_batch=max_batch, **options)), print)
        engines[name], seconds[name], answers[name] = session.engine, 0.0, []
        for ticket, request in enumerate(session.requests(records)):
            session.engine.submit(ticket, (request.id, None), request.query)
    keep_freed_memory()
    collect_garbage_rarely()
    while busy := [name for name, engine in engines.items() if not engine.is_idle]:
        name, started = min(busy, key=seconds.__getitem__), time.perf_counter()
        answers[name] += [answer for _, answer in engines[name].step()]
        seconds[name] += time.perf_counter() - started

    rows, rates = [], {name: sum(x.generated_tokens for x in answers[name]) / seconds[name] for name in engines}
    for name, rate in rates.items():
        passes = sum(each.forward_passes or each.generated_tokens for each in answers[name])
        figures = f"{rate:.0f}", f"{rate / rates['none']:.2f}", f"{rate * seconds[name] / passes:.2f}"
        rows.append(["" if rows else title, f"`{name}`" if rows else name, *figures])
    return rows


def trained(folder: Path, prompts: list[dict[str, Any]]) -> Drafters:
    """What the folder already holds is used again."""
    seen = [each | {"temperature": 0.5, "n": 5} for number, each in enumerate(prompts) if number % HELD_OUT]
    seen += [{"id": each["id"], "prompt": each["question"]} for each in records_of("choices")[:200]]
    manifest, files = folder / "training.jsonl", {kind: folder / f"{kind}.safetensors" for kind in ("mtp", "medusa")}
    manifest.write_text("".join(json.dumps(record) + "\n" for record in seen))
    run_batchrun("--manifest", manifest, "--model", SMALL_MODEL, "--max-tokens", 128)
    for kind, file in files.items():
        if not file.exists():
            print(kind, run_batchrun("train-heads", "--manifest", manifest, "--kind", kind, "--to", file))
    return {kind: {"speculate": kind, "draft": str(file)} for kind, file in files.items()}


def untrained(folder: Path) -> Drafters:
    """Networks of a real size with random weights: all of their cost, and none of their gain."""
    shape = AutoConfig.from_pretrained(SMALL_MODEL).to_dict() | {"num_hidden_layers": 4}
    del shape["eos_token_id"]
    layer = save_random_model(folder / "draft", shape).model.layers[0]
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder / "draft")
    hidden, eagle = shape["hidden_size"], folder / "eagle3"
    sizes = {f"midlayer.{name}": [*each.shape] for name, each in layer.named_parameters()}
    sizes |= {name: [size[0], 2 * hidden] for name, size in sizes.items() if name[-13:-11] in ("q_", "k_", "v_")}
    sizes |= {"midlayer.hidden_norm.weight": [hidden], "norm.weight": [hidden], "fc.weight": [hidden, 3 * hidden]}
    sizes["lm_head.weight"] = [shape["vocab_size"], hidden]
    eagle.mkdir(exist_ok=True)
    save_file({name: torch.randn(size) / 20 for name, size in sizes.items()}, eagle / "model.safetensors")
    (eagle / "config.json").write_text(json.dumps(shape))
    return {kind: {"speculate": kind, "draft": str(folder / kind)} for kind in ("eagle3", "draft")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the trained heads there, for another run")
    parser.add_argument("--only-ngram", action="store_true", help="train nothing")
    given = parser.parse_args()
    keep, prompts, ngram = given.keep, records_of("prompts"), {"ngram": {"speculate": "ngram"}}
    passages = [" ".join(each["document"].split()[:110]) for each in records_of("evidence")[:16]]
    quoting = [{"prompt": f"Repeat this text word for word.\n\n{text}", "max_tokens": 160} for text in passages]

    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(exist_ok=True)
        heads = {} if given.only_ngram else trained(folder, prompts)
        table = [["Work", "Drafter", "Tokens/s", "Times as fast", "Tokens per pass"]]
        table += compare("Quoting, `--max-batch 4`", quoting, ngram, 4)
        if heads:
            fixed = {"mtp --draft-tokens 8": heads["mtp"] | {"draft_tokens": 8}}
            table += compare("Unseen prompts, `--max-batch 1`", prompts[:: 2 * HELD_OUT], heads | fixed, 1)
        table += compare("`prompts`, all at once", prompts, ngram | heads | (heads and untrained(folder)), None)
    print(f"{processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
