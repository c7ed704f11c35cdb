"""`evaluate`, `calibrate` and `report`: from an output folder to the quality package, and back."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchrun.errors import JobError, Refusal, RowError
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import Row
from batchrun.jobs import console, records
from batchrun.jobs.current import current_rows
from batchrun.jobs.results import Results, writing
from batchrun.jobs.resume.indexing import Indexer
from batchrun.manifests.hashes import known_hashes
from batchrun.quality import calibration, evaluation
from batchrun.quality.gold import Gold
from batchrun.quality.tuning import Tuning, tuning_file
from batchrun.requests import Query, key_digest
from batchrun.shards import WHOLE


def _judged_rows(results: Results, given: Mapping[str, Any], with_priors: bool = True) -> Iterator[Row]:
    rows = current_rows(results, given)
    return map(results.priors.applied, rows) if with_priors else rows


def _opened(folder: OutputFolder, given: Mapping[str, Any]) -> Results:
    return Results(folder, task=given.get("task"))


def _graded(rows: Iterable[Row], gold: Gold, folder: OutputFolder) -> evaluation.Questions:
    if questions := gold.questions(rows):
        if gold.unknown_ids:
            console.warn(f"{len(gold.unknown_ids):,} ids of --gold-file have no row, like {min(gold.unknown_ids)}")
        return questions
    fields = ", ".join(gold.seen_fields)[:200] or "none"
    raise Refusal(f"no row of {folder.path} has a gold value; give --gold FIELD (the fields are: {fields})")


def evaluate_output(
    folder: OutputFolder, given: Mapping[str, Any], gold: Gold, other: OutputFolder | None, by: str | None
) -> dict[str, Any]:
    """`given` has the flags that override the latest run's."""
    rows: Iterable[Row] = _judged_rows(_opened(folder, given), given)
    figures: dict[str, Any] = {}
    if other:
        rows, other_rows = list(rows), list(_judged_rows(Results(other), {}))
        figures["agreement"] = evaluation.agreement(rows, other_rows)
        if not (by or gold.is_named or gold.questions(rows)):
            return figures
    questions = _graded(rows, gold, folder)
    figures |= evaluation.evaluate(questions)
    if not (figures["decisions"] or figures["texts"] or figures["stale_rows"]):
        examples = ", ".join(figures["unmatched_examples"])[:200]
        cause = f"its gold values, like {examples}, name no option" if examples else "those with gold values are errors"
        if figures["seen_rows"]:
            cause = "those with gold values are examples, or a head was fitted on them; label some others"
        raise Refusal(f"no row of {folder.path} can be judged: {cause}")
    if by:
        figures |= {"by": by, "groups": evaluation.breakdown(questions, by)}
    if other and (theirs := gold.questions(other_rows)):
        figures["comparison"] = evaluation.compare(questions, theirs)
    return figures


def calibrate_output(
    folder: OutputFolder, given: Mapping[str, Any], gold: Gold, precision: float, held_out: float, confidence: float
) -> calibration.Calibration:
    results = _opened(folder, given)
    questions = _graded(_judged_rows(results, given), gold, folder)
    fitted = calibration.calibrate(questions, precision, held_out, confidence)
    if unmatched := sum(len(questions[name].unmatched) for name in fitted.by_question()):
        console.warn(f"{unmatched:,} gold values name no option, and were left out; `batchrun evaluate` shows some")
    results.save_calibration(fitted)
    return fitted


def write_report(
    folder: OutputFolder,
    given: Mapping[str, Any],
    gold: Gold,
    other: OutputFolder | None,
    target: Path,
    is_calibrated: bool,
) -> None:
    from batchrun.quality.report import Tally, disputed, page  # Imports jinja2.

    results = _opened(folder, given)
    results.check_target(target, None)
    tally = Tally(results.corrections(is_calibrated).fits)
    questions = gold.questions(tally.counting(_judged_rows(results, given, is_calibrated)))
    facts = {"is_complete": results.is_complete, "models": results.model_names(), "identities": folder.identities()}
    facts["versus"] = other and evaluate_output(folder, given, gold, other, None) | {"name": other.path.absolute().name}
    facts["tuning"] = _tuning(results)
    texts = _inputs(folder, [*tally.least_certain, *(each.row for each in disputed(questions, tally))])
    html = page(folder.path.absolute().name, tally, questions, texts, **facts)
    with writing(target) as file:
        file.write(html.encode(errors="replace"))


def _tuning(results: Results) -> Tuning | None:
    """What `tune` wrote beside the task, if it wrote the task."""
    task = results.runs[-1].job.task if results.runs else None
    if task is None or not (path := tuning_file(task)).exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=Tuning)
    except (OSError, msgspec.DecodeError) as error:
        console.warn(f"the report will not show {path}: {error}")
        return None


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
