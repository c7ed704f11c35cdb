"""Carries out `batchrun report`: gathers what the HTML page shows of an output, and writes the page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.shards import WHOLE
from batchrun.io.folder import OutputFolder
from batchrun.io.keys import keys_for, look_up
from batchrun.jobs import console, records
from batchrun.jobs.resume.indexing import Indexer
from batchrun.manifests.hashes import known_hashes
from batchrun.quality.gold import Gold
from batchrun.quality.tally import Tally
from batchrun.quality.tuning import Tuning, digest_of_task, tuning_file
from batchrun.results.judging import configure_gold, evaluate_output, grade, tables_to_grade
from batchrun.results.overwrites import exporting
from batchrun.results.results import Results, RowKey

_EXCERPT_CHARACTERS = 400


def write_report(
    folder: OutputFolder,
    given: Mapping[str, Any],
    gold: Gold,
    other: OutputFolder | None,
    target: Path,
    is_calibrated: bool,
    skips_unmatched: bool = False,
) -> None:
    """Write the report of an output to `target`, with a comparison if there is another output.

    `given` has the flags that override the latest run's.
    """
    from batchrun.quality.report import page, sections_of  # Imports jinja2.

    results = Results(folder, task=given.get("task"))
    results.check_target(target, job=None)
    tally = Tally(results.corrections(is_calibrated))
    configure_gold(gold, folder, given)
    tables = tally.counting(tables_to_grade(results, given, with_priors=is_calibrated))
    questions = grade(gold, tables, skips_unmatched)

    page_values: dict[str, Any] = {
        "is_complete": results.is_complete,
        "models": results.model_names(),
        "identities": folder.identities(),
        "tuning": _tuning(results),
    }
    # Doubts are the least confident rows. Disputes are those where the model is surest of another answer than the gold.
    listed_rows = {"doubts": tally.doubts(questions), "disputes": tally.disputes(questions)}
    keys = [row.key for rows in listed_rows.values() for row in rows]
    hash_prefixes = {key: origin.hash_prefix for key, origin in zip(keys, results.origins(keys), strict=True)}

    # The results' index and the questions take much of the memory, and the steps below read the output again.
    del results, tables
    page_values["sections"] = sections_of(tally, questions)
    del questions

    page_values["versus"] = None
    if other:
        comparison = evaluate_output(folder, given, gold, other, by=None, skips_unmatched=skips_unmatched)
        page_values["versus"] = comparison | {"name": other.path.absolute().name}
    excerpts = _input_excerpts(folder, hash_prefixes)
    html = page(folder.path.absolute().name, tally, listed_rows, excerpts, **page_values)
    with exporting(target, [folder]) as file:
        file.write(html.encode(errors="replace"))


def _tuning(results: Results) -> Tuning | None:
    """Return what `batchrun tune` wrote beside the job's task, or None if there is nothing that fits the task."""
    from batchrun.tasks.syntax import read_file  # Imports yaml.

    task = results.runs[-1].job.task if results.runs else None
    if task is None:
        return None
    path = tuning_file(task)
    if not path.exists():
        return None
    try:
        tuning = msgspec.json.decode(path.read_bytes(), type=Tuning)
        if tuning.task_digest in (None, digest_of_task(read_file(task))):
            return tuning
        cause = "it is of other questions than the task now has"
    except (OSError, msgspec.DecodeError, Refusal) as error:
        cause = str(error)
    console.warn(f"the report will not show {path}: {cause}")
    return None


def _input_excerpts(folder: OutputFolder, hash_prefixes: dict[RowKey, str]) -> dict[RowKey, str]:
    """Return the start of the input of each of these rows.

    The results do not hold the texts, so a row's is shown only while the manifest has a request with the same hash.
    """
    if not hash_prefixes:
        return {}
    try:
        job = records.last_job(folder, {})
        if job is None:
            return {}
        index = Indexer(job).index(WHOLE)
        listed_keys = np.sort(keys_for(hash_prefixes))
        is_listed = look_up(listed_keys, index.entries["key"]) >= 0
        requests = [request for _, request in index.requests(is_listed)]
    except JobError as error:
        console.warn(f"the report will not show the rows' texts: {error}")
        return {}

    excerpts = {}
    for request in requests:
        if isinstance(request.query, RowError):
            continue
        key = (request.id, request.question_id)
        if any(request_hash.startswith(hash_prefixes[key]) for request_hash in known_hashes(request)):
            is_shared_question = bool(job.questions or (job.task and request.query.document))
            excerpts[key] = _excerpt(request.query, with_question=not is_shared_question)
    return excerpts


def _excerpt(query: Query, with_question: bool) -> str:
    """Return the start of a query's document or prompt, after its question if that is wanted."""
    parts = []
    if with_question and query.question:
        parts.append(query.question)
    text = query.document or query.prompt
    if text:
        parts.append(text[:_EXCERPT_CHARACTERS])
    return " · ".join(parts)
