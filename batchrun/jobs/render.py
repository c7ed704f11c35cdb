"""The exact prompts of a job, without its weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from batchrun.errors import RowError
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.manifests.index import scan
from batchrun.manifests.manifest import Manifest
from batchrun.runtime.models.checkpoint import find_checkpoint
from batchrun.runtime.models.config import read_config
from batchrun.runtime.prompts.renderer import Renderer


def render_job(job: Job) -> Iterator[dict[str, Any] | str]:
    """For each request, its prompt, or the message of the error row that it would become."""
    index = scan(Manifest(job.manifest, job.defaults, console.warn))
    has_output = (job.output_path / "_batchrun").is_dir()
    pinned = OutputFolder(job.output_path).pinned_commit(job.model, job.revision) if has_output else None
    checkpoint = find_checkpoint(job.model, pinned or job.revision, with_weights=False)
    renderer = Renderer(checkpoint, read_config(checkpoint), job.engine.max_length)
    for _, request in index.requests(np.arange(len(index.entries))[: job.limit]):
        try:
            if isinstance(request.query, RowError):
                raise request.query
            prompt = renderer.render(request.query)
        except RowError as error:
            yield error.describe(request.origin)
            continue
        yield {
            "id": request.id,
            "question_id": request.question_id,
            "prompt": renderer.decode(prompt.token_ids, keep_special=True) if prompt.text is None else prompt.text,
            "prompt_token_ids": prompt.token_ids,
            "max_tokens": prompt.max_tokens,
            "choice_token_ids": prompt.choice_token_ids,
        }
