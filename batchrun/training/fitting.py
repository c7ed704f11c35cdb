"""Implements two commands that run a model over a job's own texts, and save what they compute to a file.

`train-heads` trains draft heads for speculative decoding on the job's generated texts. `kv-stats` collects the
attention query statistics that KV cache pruning needs, from the job's prompts.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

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
from batchrun.runtime.config import Feature
from batchrun.runtime.engine import Engine
from batchrun.runtime.kinds import render
from batchrun.runtime.models.decoder import decoder_supporting
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.training import draft_heads

# Overrides of a job's engine options: batchrun's own engine, with no speculation and no KV pruning.
_PLAIN_ENGINE: dict[str, Any] = {
    "engine": "batchrun",
    "engine_option": (),
    "speculate": None,
    "draft": None,
    "draft_tokens": None,
    "speculation_trace": None,
    "kv_stats": None,
    "kv_budget": None,
    "kv_window": None,
}


class _Generated(NamedTuple):
    """The generation that an output folder stores for one request."""

    request_hash: Any  # The request's hash at the time of generation, which reveals a later change to the request.
    texts: list[list[int]]  # The token ids of each sample.


_Generations = dict[tuple[str, str | None], _Generated]  # The key is (row id, question id).


def train_heads(job: Job, target: Path, kind: str, num_heads: int, epochs: int, most_tokens: int) -> dict[str, Any]:
    """Train draft heads on about `most_tokens` tokens of a job's output, write them, and return a summary."""
    results = Results(OutputFolder(job.output_path))
    results.check_target(target, job)
    if target.suffix != ".safetensors":
        raise Refusal(f"name a .safetensors file, not {target}")
    generations = _stored_generations(results, most_tokens)
    if not generations:
        raise Refusal(f"{job.output_path} holds no generations to learn from")

    requests = (request for request in _requests(job) if _has_generation(request, generations))
    engine = _builtin_engine(job)
    prompts_with_texts = (
        (prompt, generations[request.id, request.question_id].texts)
        for request, prompt in _with_prompts(requests, engine.renderer)
    )
    examples = draft_heads.collect(engine, prompts_with_texts, num_heads)
    decoder = draft_heads.trainable_decoder(engine)
    tensors, accuracies = draft_heads.fit(decoder, examples, kind=kind, epochs=epochs, say=console.say)
    # The heads could leak their training data, so only users who can read the manifest and results may read the file.
    with writing(target, readers_of([job], [job.output_path])) as file:
        file.write(save(tensors, {"kind": kind}))
    return {"file": str(target), "tokens": len(examples.states), "held_out_accuracy": accuracies}


def _stored_generations(results: Results, max_tokens: int) -> _Generations:
    """Read generations from the start of the results, until they add up to at least `max_tokens` tokens."""
    generations = {}
    num_tokens = 0
    for row in results.rows(["id", "question_id", "request_hash", "token_ids", "samples"]):
        if row["token_ids"] and num_tokens < max_tokens:
            samples = row["samples"] or [row]  # A row with a single sample holds its token ids directly.
            texts = [sample["token_ids"] for sample in samples]
            generations[row["id"], row["question_id"]] = _Generated(row["request_hash"], texts)
            num_tokens += sum(map(len, texts))
    return generations


def _has_generation(request: Request, generations: _Generations) -> bool:
    """Return whether a generation is stored for a request, and the request has not changed since."""
    generated = generations.get((request.id, request.question_id))
    return generated is not None and generated.request_hash in known_hashes(request)


def write_kv_statistics(job: Job, target: Path, most_tokens: int) -> dict[str, Any]:
    """Write the statistics for KV pruning, over about `most_tokens` tokens of a job's prompts. Return a summary."""
    check_target(target, [job])
    requests = _requests(job)
    first_request = next(requests)  # A bad manifest is refused here, before the model is loaded.
    engine = _builtin_engine(job)
    pruning.prunable(engine.renderer.config)  # This raises Refusal if the model does not support pruning.
    decoder = decoder_supporting(engine.network, Feature.KV_PRUNING)
    assert decoder is not None

    scheduler: Any = engine.scheduler.emptied()  # This is a new scheduler for the engine's KV cache.
    for _, prompt in _with_prompts(chain([first_request], requests), engine.renderer):
        token_ids = engine.branches.marked(prompt, [])  # These are the prompt's ids, with adapter and image flags set.
        scheduler.add(None, token_ids[: scheduler.cache.slots.capacity])
        if scheduler.num_waiting_tokens >= most_tokens:
            break
    if scheduler.is_idle:
        raise Refusal("the manifest has no request that this model can read; `batchrun check` says why")

    statistics = pruning.query_statistics(decoder, scheduler, engine.cache)
    with writing(target) as file:
        torch.save(statistics, file)
    return {"file": str(target), "tokens": statistics["metadata"]["tokens"]}


def _builtin_engine(job: Job) -> Engine:
    """Load batchrun's built-in engine even if the job names another, since only it exposes hidden states."""
    plain_job = replace(job, engine=replace(job.engine, **_PLAIN_ENGINE))
    engine = Session(plain_job, console.say).engine
    assert isinstance(engine, Engine)
    return engine


def _requests(job: Job) -> Iterator[Request]:
    """Index the job's whole manifest, and return its requests."""
    index = Indexer(job).index(WHOLE)
    return (request for _, request in index.requests(np.arange(len(index.entries))))


def _with_prompts(requests: Iterator[Request], renderer: Renderer) -> Iterator[tuple[Request, Prompt]]:
    """Yield each request with its first rendered prompt. Skip requests that are invalid or cannot be rendered."""
    for request in requests:
        if isinstance(request.query, RowError):
            continue
        try:
            prompts = render(renderer, request.query)
        except RowError:
            continue
        yield request, prompts[0]
