"""The exact prompts of a job, without its weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from batchrun.core.errors import Refusal, RowError
from batchrun.io.folder import OutputFolder
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.jobs.plan import PIN
from batchrun.jobs.resume.meaning import load_config_for
from batchrun.manifests.scanning import scan_unique
from batchrun.runtime.engines import spec_of
from batchrun.runtime.kinds import render
from batchrun.runtime.models.config import read_config
from batchrun.runtime.prompts.renderer import Prompt, Renderer


def renderer_for(job: Job) -> Renderer:
    """With the model's commit and the date that the job's output has pinned, if it has an output."""
    try:
        folder = OutputFolder(job.output_path)
    except Refusal:
        folder = None
    pinned = (folder.pinned(PIN) if folder else None) or {}
    load_config = replace(load_config_for(job, folder, with_weights=False), date=pinned.get("date"))
    return Renderer(load_config, read_config(load_config.checkpoint, spec_of(job.engine).runs_own_networks))


def render_job(job: Job) -> Iterator[dict[str, Any] | str]:
    """For each request, its prompt, or the message of the error row that it would become."""
    index = scan_unique(open_manifest(job))
    renderer = renderer_for(job)
    sampled = index.sampled_positions(job.sample, job.defaults.get("seed", 0)) if job.sample else None
    wanted = index.within(job.limit) if sampled is None else np.isin(index.entries["position"], sampled)
    for _, request in index.requests(np.flatnonzero(wanted)):
        try:
            if isinstance(request.query, RowError):
                raise request.query
            prompts = [
                _described(prompt, renderer, request.query.settings.window)
                for prompt in render(renderer, request.query)
            ]
        except RowError as error:
            yield error.describe(request.origin)
            continue
        branches = {"branches": prompts} if len(prompts) > 1 else {}
        yield {"id": request.id, "question_id": request.question_id, **prompts[0], **branches}


def _described(prompt: Prompt, renderer: Renderer, window: int | None) -> dict[str, Any]:
    if window and len(prompt.token_ids) > window:
        prompt = replace(prompt, text=None, token_ids=prompt.token_ids[-window:])
    return {
        "prompt": renderer.decode(prompt.token_ids, keep_special=True) if prompt.text is None else prompt.text,
        "prompt_token_ids": prompt.token_ids + prompt.scored_ids[-1:],
        "max_tokens": prompt.max_tokens,
        "choice_token_ids": prompt.choice_token_ids,
    } | ({"scored_token_ids": prompt.scored_ids} if prompt.scored_ids else {})
