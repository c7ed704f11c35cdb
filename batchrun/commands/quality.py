"""`evaluate`, `calibrate` and `report`: from an output folder to the quality package, and back."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchrun.errors import JobError, Refusal, RowError
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import Row
from batchrun.jobs import console, records
from batchrun.jobs.plan import plan_as_last_run
from batchrun.jobs.results import Results, writing
from batchrun.jobs.resume.indexing import Indexer
from batchrun.manifests.hashes import known_hashes
from batchrun.quality import calibration, evaluation
from batchrun.quality.gold import STALE, Gold
from batchrun.requests import Query, key_digest
from batchrun.shards import WHOLE

_COLUMNS = [
    *("id", "question_id", "kind", "status", "error_code", "error", "text", "finish_reason", "type", "choices"),
    *(
        "choice_index",
        "probabilities",
        "normalized_scores",
        "expected_value",
        "metadata",
        "request_hash",
        "fingerprint",
    ),
]


def _current_rows(results: Results, given: Mapping[str, Any]) -> Iterator[Row]:
    """As the manifest has them now: with its metadata, and stale if it no longer asks what they answer."""
    try:
        job = records.last_job(results.folder, given)
        index = Indexer(job).index(WHOLE) if job else None
    except JobError as error:
        console.warn(f"the answers cannot be checked against their manifest, so some may be stale: {error}")
        job = index = None
    if job is None or index is None:
        yield from results.rows(_COLUMNS)
        return
    plan = plan_as_last_run(results.folder, index, results.stored, job.on_mismatch)
    current, count = set(index.entries["key"][~plan.needs_answer].tolist()), 0
    edited = {(x.id, x.question_id): x.metadata for _, x in index.requests(np.flatnonzero(plan.needs_metadata))}
    for row in results.rows(_COLUMNS):
        key = row["id"], row["question_id"]
        is_stale = key_digest(*key).rstrip(b"\0") not in current  # NumPy drops such bytes.
        count += is_stale
        yield row | {"status": STALE} if is_stale else row | {"metadata": edited.get(key, row["metadata"])}
    if count:
        console.warn(f"{count:,} rows of {results.folder.path} are stale, and are not counted; run the job again")


def _graded(rows: Iterable[Row], gold: Gold, folder: OutputFolder) -> evaluation.Questions:
    if questions := gold.questions(rows):
        return questions
    fields = ", ".join(gold.seen_fields)[:200] or "none"
    raise Refusal(f"no row of {folder.path} has a gold value; give --gold FIELD (the fields are: {fields})")


def evaluate_output(
    folder: OutputFolder, given: Mapping[str, Any], gold: Gold, other: OutputFolder | None, by: str | None
) -> dict[str, Any]:
    """`given` has the flags that override the latest run's."""
    rows: Iterable[Row] = _current_rows(Results(folder), given)
    figures: dict[str, Any] = {}
    if other:
        rows, other_rows = list(rows), list(_current_rows(Results(other), {}))
        figures["agreement"] = evaluation.agreement(rows, other_rows)
        if not (by or gold.is_named or gold.questions(rows)):
            return figures
    questions = _graded(rows, gold, folder)
    figures |= evaluation.evaluate(questions)
    if not (figures["decisions"] or figures["texts"] or figures["stale_rows"]):
        examples = ", ".join(figures["unmatched_examples"])[:200]
        cause = f"its gold values, like {examples}, name no option" if examples else "those with gold values are errors"
        raise Refusal(f"no row of {folder.path} can be judged: {cause}")
    if by:
        figures |= {"by": by, "groups": evaluation.breakdown(questions, by)}
    if other and (theirs := gold.questions(other_rows)):
        figures["comparison"] = evaluation.compare(questions, theirs)
    return figures


def calibrate_output(
    folder: OutputFolder, given: Mapping[str, Any], gold: Gold, precision: float, held_out: float
) -> calibration.Calibration:
    results = Results(folder)
    questions = _graded(_current_rows(results, given), gold, folder)
    fitted = calibration.calibrate(questions, precision, held_out)
    if unmatched := sum(len(questions[name].unmatched) for name in fitted.by_question()):
        console.warn(f"{unmatched:,} gold values name no option, and were left out; `batchrun evaluate` shows some")
    results.save_calibration(fitted)
    return fitted


def write_report(folder: OutputFolder, given: Mapping[str, Any], gold: Gold, target: Path, is_calibrated: bool) -> None:
    from batchrun.quality.report import Tally, page  # Imports jinja2.

    results = Results(folder)
    results.check_target(target, None)
    tally = Tally(results.fits() if is_calibrated else {})
    questions = gold.questions(tally.counting(_current_rows(results, given)))
    facts = {"is_complete": results.is_complete, "models": results.model_names(), "identities": folder.identities()}
    html = page(folder.path.absolute().name, tally, questions, _inputs(folder, tally.least_certain), **facts)
    with writing(target) as file:
        file.write(html.encode(errors="replace"))


def _inputs(folder: OutputFolder, rows: Iterable[Row]) -> dict[Any, str]:
    """The results do not hold the texts, so they are shown only while the manifest still has the same requests."""
    hashes = {(row["id"], row["question_id"]): row["request_hash"] for row in rows}
    try:
        if not hashes or (job := records.last_job(folder, {})) is None:
            return {}
        index = Indexer(job).index(WHOLE)
        chosen = np.flatnonzero(np.isin(index.entries["key"], np.array([key_digest(*key) for key in hashes], "S16")))
        requests = [request for _, request in index.requests(chosen)]
    except JobError as error:
        console.warn(f"the report will not show the rows' texts: {error}")
        return {}
    return {
        (each.id, each.question_id): _shown(each.query, bool(job.questions or (job.task and each.query.document)))
        for each in requests
        if not isinstance(each.query, RowError) and hashes[each.id, each.question_id] in known_hashes(each)
    }


def _shown(query: Query, is_same_question: bool) -> str:
    return " · ".join(
        filter(None, [None if is_same_question else query.question, (query.document or query.prompt or "")[:400]])
    )
