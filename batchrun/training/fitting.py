"""`train-heads` and `kv-stats`: files that are fitted to a model, from a job's own texts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Request
from batchrun.core.shards import WHOLE
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.session import Session
from batchrun.jobs.sources import readers_of
from batchrun.jobs.targets import check_target, writing
from batchrun.manifests.hashes import known_hashes
from batchrun.results.results import Results
from batchrun.runtime import pruning
from batchrun.runtime.engine import Engine
from batchrun.runtime.kinds import render
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.training import draft_heads as training

_PLAIN: dict[str, Any] = dict.fromkeys(
    ("speculate", "draft", "draft_tokens", "speculation_trace", "kv_stats", "kv_budget", "kv_window")
) | {"engine": "batchrun", "engine_option": ()}


def train_heads(job: Job, target: Path, kind: str, num_heads: int, epochs: int, most_tokens: int) -> dict[str, Any]:
    results = Results(OutputFolder(job.output_path))
    results.check_target(target, job)
    if target.suffix != ".safetensors":
        raise Refusal(f"name a .safetensors file, not {target}")
    written, count = {}, 0
    for row in results.rows(["id", "question_id", "request_hash", "token_ids", "samples"]):
        if row["token_ids"] and count < most_tokens:
            texts = [each["token_ids"] for each in row["samples"] or [row]]
            written[row["id"], row["question_id"]] = row["request_hash"], texts
            count += sum(map(len, texts))
    if not written:
        raise Refusal(f"{job.output_path} holds no generations to learn from")
    requests = (
        each for each in _requests(job) if written.get((each.id, each.question_id), [""])[0] in known_hashes(each)
    )
    engine = _own_engine(job)
    rendered = _rendered(requests, engine.renderer)
    pairs = ((prompt, written[each.id, each.question_id][1]) for each, prompt in rendered)
    examples = training.collect(engine, pairs, num_heads)
    assert isinstance(engine.network, Decoder)
    tensors, accuracies = training.fit(engine.network, examples, kind, epochs, console.say)
    with writing(target, readers_of([job], [job.output_path])) as file:  # Heads can repeat what they were fitted on.
        file.write(save(tensors, {"kind": kind}))
    return {"file": str(target), "tokens": len(examples.states), "held_out_accuracy": accuracies}


def write_kv_statistics(job: Job, target: Path, most_tokens: int) -> dict[str, Any]:
    check_target(target, [job])
    requests = _requests(job)
    requests, engine = chain([next(requests)], requests), _own_engine(job)  # A bad manifest is refused first.
    pruning.prunable(engine.renderer.config)
    assert isinstance(engine.network, Decoder)
    scheduler = engine.scheduler.emptied()
    for _, prompt in _rendered(requests, engine.renderer):
        scheduler.add(None, engine.branches.marked(prompt, [])[: scheduler.cache.slots.capacity])  # type: ignore[arg-type]
        if scheduler.num_waiting_tokens >= most_tokens:
            break
    if scheduler.is_idle:
        raise Refusal("the manifest has no request that this model can read; `batchrun check` says why")
    statistics = pruning.query_statistics(engine.network, scheduler, engine.cache)
    with writing(target) as file:
        torch.save(statistics, file)
    return {"file": str(target), "tokens": statistics["metadata"]["tokens"]}


def _own_engine(job: Job) -> Engine:
    """Whichever the job names, since only ours shows its states."""
    engine = Session(replace(job, engine=replace(job.engine, **_PLAIN)), console.say).engine
    assert isinstance(engine, Engine)
    return engine


def _requests(job: Job) -> Iterator[Request]:
    index = Indexer(job).index(WHOLE)
    return (request for _, request in index.requests(np.arange(len(index.entries))))


def _rendered(requests: Iterator[Request], renderer: Renderer) -> Iterator[tuple[Request, Prompt]]:
    for request in requests:
        if not isinstance(request.query, RowError):
            try:
                yield request, render(renderer, request.query)[0]
            except RowError:
                continue
