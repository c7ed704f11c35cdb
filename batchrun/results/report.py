"""Implements `batchrun report`: gathers statistics and examples from a job's results, and writes an HTML page.

An "output" is a job's results folder, and the manifest is its input file. A gold label is a row's known right answer.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchrun.core.errors import JobError, RowError
from batchrun.core.requests import Query
from batchrun.core.shards import WHOLE
from batchrun.io.folder import OutputFolder
from batchrun.io.keys import keys_for, look_up
from batchrun.jobs import console, records
from batchrun.jobs.cohorts import read_register, standing_of
from batchrun.jobs.promises import promises_of
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.student_accounts import Account, accounts_of
from batchrun.manifests.hashes import known_hashes
from batchrun.quality.gold import GoldReader
from batchrun.quality.tally import Tally
from batchrun.quality.without_gold import UngradedMetrics
from batchrun.results.grading import configure_gold, evaluate_output, grade, tables_to_grade
from batchrun.results.overwrites import exporting
from batchrun.results.results import Results, RowKey
from batchrun.results.tuned import tuning_of

_EXCERPT_CHARACTERS = 400


def write_report(
    folder: OutputFolder,
    given: Mapping[str, Any],
    gold: GoldReader,
    other: OutputFolder | None,
    target: Path,
    is_calibrated: bool,
    skips_unmatched: bool = False,
    extract: str | None = None,
) -> None:
    """Write the report of the output `folder` to `target`, including a comparison with `other` if that is given.

    `given` holds the command-line settings that override those of the latest run. `skips_unmatched` says to leave out
    the rows whose gold label names none of the options, rather than raising an error.
    """
    from batchrun.quality.report import page, sections_of  # Imported late, because it loads jinja2.

    results = Results(folder, task=given.get("task"), extract=extract)
    results.check_target(target, job=None)
    tally = Tally(results.corrections(is_calibrated))
    configure_gold(gold, results, given)
    # The tally counts the rows as `grade` iterates over them, so they are read only once.
    tables = tally.count_while_iterating(tables_to_grade(results, given, with_priors=is_calibrated))
    ungraded = UngradedMetrics()
    questions = grade(gold, ungraded.count_while_iterating(tables), skips_unmatched)

    page_values: dict[str, Any] = {
        "is_complete": results.is_complete,
        "models": results.model_names(),
        "identities": folder.identities(),
        "tuning": tuning_of(results),
        "ungraded": ungraded.metrics(),
        "students": _student_accounts(folder, tally),
    }
    # Doubts are the least confident rows. Disputes are those that most confidently disagree with the gold label.
    listed_rows = {"doubts": tally.doubts(questions), "disputes": tally.disputes(questions)}
    keys = [row.key for rows in listed_rows.values() for row in rows]
    # Keep the start of each listed row's request hash, to check later that its input has not changed.
    hash_prefixes = {key: origin.hash_prefix for key, origin in zip(keys, results.origins(keys), strict=True)}

    # Free the results' index and the graded rows, which are large, before the steps below read the output again.
    del results, tables
    page_values["sections"] = sections_of(tally, questions)
    del questions

    page_values["versus"] = None
    if other:
        comparison = evaluate_output(folder, given, gold, other, None, skips_unmatched, extract)
        page_values["versus"] = comparison | {"name": other.path.absolute().name}
    excerpts = _input_excerpts(folder, hash_prefixes)
    html = page(folder.path.absolute().name, tally, listed_rows, excerpts, **page_values)
    outputs_shown = [folder, other] if other else [folder]
    with exporting(target, outputs_shown) as file:
        file.write(html.encode(errors="replace"))


def _student_accounts(folder: OutputFolder, tally: Tally) -> dict[str, Account]:
    """Return the account of each question that the latest run promised something about."""
    register = read_register(folder)
    try:
        job = records.last_job(folder, {}) if register else None
        if job is None or register is None:
            return {}
        index = Indexer(job).index(WHOLE)
    except JobError as error:
        console.warn(f"the report will not show what was promised of the students: {error}")
        return {}
    standing = standing_of(folder, register, job, index, register.model)
    student_rows = Counter[str]()
    for identity in folder.identities_of(tally.fingerprints):
        if identity.student and identity.student["cohort"] in standing.members:
            student_rows[identity.student["question"] or ""] += tally.fingerprints[identity.fingerprint]
    rows = {question_id or "": count for question_id, count in tally.decision_counts.items()}
    return accounts_of(promises_of(job, index.questions), job.confidence, standing, rows, student_rows)


def _input_excerpts(folder: OutputFolder, hash_prefixes: dict[RowKey, str]) -> dict[RowKey, str]:
    """Return the start of the input of each of these rows.

    Results do not store inputs, so read them from the manifest, and skip the rows whose request hash has changed.
    """
    if not hash_prefixes:
        return {}
    try:
        job = records.last_job(folder, {})
        if job is None:
            return {}
        index = Indexer(job).index(WHOLE)
        listed_keys = np.sort(keys_for(hash_prefixes))
        # `look_up` gives -1 for the manifest's requests that are not among the listed keys.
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
            # A question from --questions, or one that a task asks about each document, is not worth repeating per row.
            is_shared_question = bool(job.questions or (job.task and request.query.document))
            excerpts[key] = _excerpt(request.query, with_question=not is_shared_question)
    return excerpts


def _excerpt(query: Query, with_question: bool) -> str:
    """Return the start of a query's document or prompt. `with_question` puts its question in front."""
    parts = []
    if with_question and query.question:
        parts.append(query.question)
    text = query.document or query.prompt
    if text:
        parts.append(text[:_EXCERPT_CHARACTERS])
    return " · ".join(parts)
