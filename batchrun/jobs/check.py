"""Implements `batchrun check`, which finds the problems in a manifest that would stop a run or become error rows.

A manifest is a job's input file. Each of its records holds one or more requests, such as decisions (which pick among
options) or generations (which write text).
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from batchrun.core.errors import RowError
from batchrun.core.requests import Request
from batchrun.jobs.garbage import rare_collections
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.manifests.entries import IS_GENERATION
from batchrun.manifests.scanning import repeated_keys, scan


@rare_collections()
def check_job(job: Job, with_model: bool) -> dict[str, Any]:
    """Return the report that --json prints. `with_model` also renders each prompt, and counts the tokens."""
    problems: list[dict[str, Any]] = []

    def add_problem(request: Request, error: RowError) -> None:
        problem = {
            "id": request.id,
            "question_id": request.question_id,
            "error_code": error.code.value,
            "error": error.describe(request.origin),
        }
        problems.append(problem)

    read_options = replace(job.reading, hashes=False)  # Request hashes are needed only to run the job.
    index = scan(open_manifest(job, read_options), add_problem)
    is_valid = ~index.entries["is_bad"]
    is_decision = index.entries["is_decision"]
    is_generation = index.has_flag(IS_GENERATION)
    report: dict[str, Any] = {
        "records": index.num_records,
        "left_out": index.num_left_out,
        "requests": len(index.entries),
        "decisions": int((is_valid & is_decision).sum()),
        "generations": int((is_valid & is_generation).sum()),
        "embeddings": int((is_valid & ~is_decision & ~is_generation).sum()),
    }
    num_repeats, repeat_messages = repeated_keys(index)
    if with_model:
        from batchrun.jobs.token_cost import token_cost  # Imported late, because it loads transformers.

        report |= token_cost(job, index, add_problem)
    report |= {"errors": len(problems), "repeated_ids": num_repeats, "problems": problems, "repeats": repeat_messages}
    return report


def report_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield the report of `check_job` as human-readable lines."""
    for problem in report["problems"]:
        yield problem["error"]
    yield from report["repeats"]
    kinds = "{decisions:,} decisions, {generations:,} generations".format(**report)
    if report["embeddings"]:
        kinds += f", {report['embeddings']:,} embeddings"
    yield (
        "{records:,} records hold {requests:,} requests ({kinds}): "
        "{errors:,} would be error rows, and {repeated_ids:,} repeat an id"
    ).format(kinds=kinds, **report)
    if report["left_out"]:
        yield f"the task's 'where' leaves out {report['left_out']:,} of those records"
    if "prompt_tokens" in report:
        yield (
            "{prompt_tokens:,} prompt tokens, or about {computed_tokens:,} with sharing; at most "
            "{max_generated_tokens:,} generated; the longest prompt has {longest_prompt:,}"
        ).format(**report)
