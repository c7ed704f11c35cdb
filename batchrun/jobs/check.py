"""Finds everything in a manifest that would refuse a run or become an error row."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from batchrun.core.errors import RowError
from batchrun.core.requests import Request
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.jobs.workers.protocol import Work
from batchrun.jobs.workers.units import UnitQueue
from batchrun.manifests.index import ManifestIndex, repeats, scan
from batchrun.runtime.engines import spec_of
from batchrun.runtime.scheduling.tree import common_length


def check_job(job: Job, with_model: bool) -> dict[str, Any]:
    problems: list[dict[str, Any]] = []

    def on_bad(request: Request, error: RowError) -> None:
        key = {"id": request.id, "question_id": request.question_id}
        problems.append(key | {"error_code": error.code.value, "error": error.describe(request.origin)})

    index = scan(open_manifest(job, replace(job.reading, hashes=False)), on_bad)
    entries = index.entries
    report: dict[str, Any] = {
        "records": index.num_records,
        "left_out": index.num_records - len(np.unique(entries["position"])),
        "requests": len(entries),
        "decisions": int((entries["is_decision"] & ~entries["is_bad"]).sum()),
        "generations": int((~entries["is_decision"] & ~entries["is_bad"]).sum()),
    }
    num_repeats, messages = repeats(index)
    if with_model:
        report |= _token_cost(job, index, on_bad)
    return report | {"errors": len(problems), "repeated_ids": num_repeats, "problems": problems, "repeats": messages}


def _token_cost(job: Job, index: ManifestIndex, on_bad: Callable[[Request, RowError], None]) -> dict[str, int]:
    """Takes the requests in the units that one worker would get, so it finds the sharing that a run would."""
    from batchrun.jobs.render import renderer_for  # Imports transformers.
    from batchrun.runtime.kinds import render
    from batchrun.runtime.prompts.marks import marked_ids
    from batchrun.runtime.sampling.constraints import Constraints

    renderer, sound = renderer_for(job), np.flatnonzero(~index.entries["is_bad"])
    constraints, waiting = Constraints(renderer), dict[int, Request]()

    def work() -> Iterator[Work]:
        for at, request in index.requests(sound):
            assert not isinstance(request.query, RowError)
            waiting[at] = request
            yield at, (request.id, request.question_id), request.query

    cost = dict.fromkeys(("prompt_tokens", "computed_tokens", "max_generated_tokens", "longest_prompt"), 0)
    units = UnitQueue(work(), len(sound), num_workers=1)
    previous: list[int] = []
    while unit := units.take():
        prompts, held = list[list[int]](), []  # A picture keeps its mark while a prompt holds it.
        for at, _, query in unit:
            request = waiting.pop(at)
            try:
                if refusal := spec_of(job.engine).refusal_of(query):
                    raise refusal
                rendered = render(renderer, query) * query.settings.n
                constraints.try_out(query.settings)
            except RowError as error:
                on_bad(request, error)
                continue
            prompts += (marked_ids(prompt, None) for prompt in rendered)
            held += rendered
            cost["max_generated_tokens"] += rendered[0].max_tokens * len(rendered) * query.writes
        for ids in sorted(prompts):
            cost["prompt_tokens"] += len(ids)
            cost["computed_tokens"] += len(ids) - common_length(previous[:-1], ids[:-1])
            cost["longest_prompt"] = max(cost["longest_prompt"], len(ids))
            previous = ids
    return cost


def report_lines(report: dict[str, Any]) -> Iterator[str]:
    yield from (problem["error"] for problem in report["problems"])
    yield from report["repeats"]
    yield (
        "{records:,} records hold {requests:,} requests ({decisions:,} decisions, {generations:,} generations): "
        "{errors:,} would be error rows, and {repeated_ids:,} repeat an id"
    ).format(**report)
    if report["left_out"]:
        yield f"the task's 'where' leaves out {report['left_out']:,} of those records"
    if "prompt_tokens" in report:
        yield (
            "{prompt_tokens:,} prompt tokens, or about {computed_tokens:,} with sharing; at most "
            "{max_generated_tokens:,} generated; the longest prompt has {longest_prompt:,}"
        ).format(**report)
