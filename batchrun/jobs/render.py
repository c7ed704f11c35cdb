"""Shows the exact prompts that a job would give its model, without loading the weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Query, Request
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.jobs.plan import MODEL_IDENTITY_PIN
from batchrun.jobs.resume.model_identity import load_config_for
from batchrun.jobs.strategy.strategies import Strategies
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.scanning import scan_unique
from batchrun.runtime.engines import spec_of
from batchrun.runtime.kinds import render
from batchrun.runtime.models.config import read_config
from batchrun.runtime.prompts.renderer import Prompt, Renderer


def renderer_for(job: Job) -> Renderer:
    """Return the job's prompt renderer.

    If the job has run before, use the model commit and the chat template's date that its output folder recorded.
    """
    try:
        folder = OutputFolder(job.output_path)
    except Refusal:  # Prompts can be rendered without a usable output folder.
        folder = None
    pinned = folder.pinned(MODEL_IDENTITY_PIN) if folder else None
    date = pinned.get("date") if pinned else None
    load_config = replace(load_config_for(job, folder, with_weights=False), date=date)
    if load_config.encoder_kind:
        problem = "it is an encoder, which has no prompts to show or count; `batchrun check` needs no --model"
        raise load_config.checkpoint.refusal(problem)
    model_config = read_config(load_config.checkpoint, spec_of(job.engine).runs_own_networks)
    return Renderer(load_config, model_config)


def stored_strategies(job: Job, index: ManifestIndex) -> Strategies | None:
    """Return the strategies that the job's latest run followed, and say so if some have yet to be chosen."""
    if not any(form.strategy_key for _, forms in index.questions.forms() for form in forms):
        return None
    strategies = None
    with contextlib.suppress(Refusal):  # Prompts can be rendered without a usable output folder.
        folder = OutputFolder(job.output_path)
        strategies = Strategies(folder, folder.pinned(MODEL_IDENTITY_PIN) or {})
        if not strategies.load(index, is_wanted=np.ones(len(index.entries), bool)):
            return strategies
    console.say("a run chooses how to ask the questions with fixed choices; until then, this is its first wording")
    return strategies


def render_job(job: Job) -> Iterator[dict[str, Any] | str]:
    """Yield each request's prompt, or the message of the error row that the request would become."""
    index = scan_unique(open_manifest(job))
    renderer = renderer_for(job)
    if job.sample:
        sampled_positions = index.sampled_positions(job.sample, job.defaults.get("seed", 0))
        is_wanted = np.isin(index.entries["position"], sampled_positions)
    else:
        is_wanted = index.within(job.limit)
    strategies = stored_strategies(job, index)
    for _, request in index.requests(np.flatnonzero(is_wanted)):
        if strategies and isinstance(request.query, Query):
            request.query = strategies.applied(request.query)
        try:
            description = _describe_request(request, renderer)
        except RowError as error:
            yield error.describe(request.origin)
        else:
            yield description


def _describe_request(request: Request, renderer: Renderer) -> dict[str, Any]:
    """Return a request's ids and its first prompt. If it has several prompts, list them all under "branches"."""
    query = request.query
    if isinstance(query, RowError):
        raise query
    prompts = [_describe_prompt(prompt, renderer, query.settings.window) for prompt in render(renderer, query)]
    description = {"id": request.id, "question_id": request.question_id, **prompts[0]}
    if query.settings.json_schema:
        description["json_schema"] = query.settings.json_schema
    if len(prompts) > 1:
        description["branches"] = prompts
    return description


def _describe_prompt(prompt: Prompt, renderer: Renderer, window: int | None) -> dict[str, Any]:
    """Return a prompt's text and tokens, cut to the last `window` tokens if the request has a window."""
    if window and len(prompt.token_ids) > window:
        prompt = replace(prompt, text=None, token_ids=prompt.token_ids[-window:])
    text = prompt.text
    if text is None:
        text = renderer.decode(prompt.token_ids, keep_special=True)
    # To score an option's text, the model is fed all of its tokens but the last. Add that last token for display.
    all_token_ids = prompt.token_ids + prompt.scored_ids[-1:]
    description: dict[str, Any] = {
        "prompt": text,
        "prompt_token_ids": all_token_ids,
        "max_tokens": prompt.max_tokens,
        "choice_token_ids": prompt.choice_token_ids,
    }
    if prompt.scored_ids:
        description["scored_token_ids"] = prompt.scored_ids
    return description
