"""`evaluate`, `calibrate` and `report`: from an output folder to the quality package, and back."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from batchrun.commands.results import Results, writing
from batchrun.errors import JobError, Refusal, RowError
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import Row
from batchrun.jobs import console, records
from batchrun.jobs.resume.indexing import Indexer
from batchrun.manifests.hashes import known_hashes
from batchrun.quality import calibration, evaluation
from batchrun.quality.gold import Gold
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


def _graded(results: Results, gold: Gold) -> evaluation.Questions:
    if questions := gold.questions(results.rows(_COLUMNS)):
        return questions
    fields = ", ".join(gold.seen_fields)[:200] or "none"
    raise Refusal(f"no row of {results.folder.path} has a gold value; give --gold FIELD (the fields are: {fields})")


def evaluate_output(folder: OutputFolder, gold: Gold, other: OutputFolder | None) -> dict[str, Any]:
    questions = _graded(Results(folder), gold)
    figures = evaluation.evaluate(questions)
    if not (figures["decisions"] or figures["texts"]):
        examples = ", ".join(figures["unmatched_examples"])[:200]
        cause = f"its gold values, like {examples}, name no option" if examples else "those with gold values are errors"
        raise Refusal(f"no row of {folder.path} can be judged: {cause}")
    return figures | ({"comparison": evaluation.compare(questions, _graded(Results(other), gold))} if other else {})


def calibrate_output(folder: OutputFolder, gold: Gold, precision: float, held_out: float) -> calibration.Calibration:
    results = Results(folder)
    questions = _graded(results, gold)
    fitted = calibration.calibrate(questions, precision, held_out)
    if unmatched := sum(len(questions[name].unmatched) for name in fitted.by_question()):
        console.warn(f"{unmatched:,} gold values name no option, and were left out; `batchrun evaluate` shows some")
    results.save_calibration(fitted)
    return fitted


def write_report(folder: OutputFolder, gold: Gold, target: Path, is_calibrated: bool) -> None:
    from batchrun.quality.report import Tally, page  # Imports jinja2.

    results = Results(folder)
    results.check_target(target, None)
    tally = Tally(results.fits() if is_calibrated else {})
    questions = gold.questions(tally.counting(results.rows(_COLUMNS)))
    facts = {"is_complete": results.is_complete, "models": results.model_names(), "identities": folder.identities()}
    html = page(folder.path.absolute().name, tally, questions, _inputs(folder, tally.least_certain), **facts)
    with writing(target) as file:
        file.write(html.encode(errors="replace"))


def _inputs(folder: OutputFolder, rows: Iterable[Row]) -> dict[Any, str]:
    """The results do not hold the texts, so they are shown only while the manifest still has the same requests."""
    hashes, record = {(row["id"], row["question_id"]): row["request_hash"] for row in rows}, records.latest(folder)
    if record is None or not hashes:
        return {}
    try:
        index = Indexer(replace(record.job, output=folder.path)).index(WHOLE)
        chosen = np.flatnonzero(np.isin(index.entries["key"], np.array([key_digest(*key) for key in hashes], "S16")))
        requests = [request for _, request in index.requests(chosen)]
    except JobError as error:
        console.warn(f"the report will not show the rows' texts: {error}")
        return {}
    return {
        (each.id, each.question_id): _shown(each.query, bool(record.job.questions))
        for each in requests
        if not isinstance(each.query, RowError) and hashes[each.id, each.question_id] in known_hashes(each)
    }


def _shown(query: Query, is_same_question: bool) -> str:
    return " · ".join(filter(None, [None if is_same_question else query.question, (query.document or "")[:400]]))
