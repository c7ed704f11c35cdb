"""`evaluate`, `calibrate` and `report`: from an output folder to the quality package, and back."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.shards import WHOLE
from batchrun.io.folder import OutputFolder
from batchrun.io.keys import keys_for, look_up
from batchrun.jobs import console, records
from batchrun.jobs.resume.indexing import Indexer
from batchrun.manifests.hashes import known_hashes
from batchrun.quality import calibration, evaluation
from batchrun.quality.gold import Gold
from batchrun.quality.graded import Questions
from batchrun.quality.tally import Tally
from batchrun.quality.tuning import Tuning, digest_of_task, tuning_file
from batchrun.quality.unread import refuse_unreadable
from batchrun.results.current import current_tables
from batchrun.results.overwrites import exporting
from batchrun.results.pairing import pairing_of
from batchrun.results.results import Results
from batchrun.results.review import gold_columns_of


def _judged(results: Results, given: Mapping[str, Any], with_priors: bool = True) -> Iterator[pa.Table]:
    tables = current_tables(results, given)
    return map(results.priors.applied, tables) if with_priors else tables


def _noting_answers(tables: Iterable[pa.Table], answers: list[pa.Table]) -> Iterator[pa.Table]:
    for table in tables:
        answers.append(evaluation.answers_in(table))
        yield table


def _opened(folder: OutputFolder, given: Mapping[str, Any]) -> Results:
    return Results(folder, task=given.get("task"))


def _graded(gold: Gold, tables: Iterable[pa.Table], skips_unmatched: bool) -> Questions:
    questions = gold.questions(tables)
    if not skips_unmatched:
        refuse_unreadable(questions)
    return questions


def _follow_job(gold: Gold, folder: OutputFolder, given: Mapping[str, Any]) -> None:
    """Have gold values found and read as the job or its task says, where no flag says otherwise."""
    task = records.last_task(folder, given.get("task"))
    record = records.latest(folder)
    of_run = record.job.gold_as if record and "gold_as" in record.job.given else None
    of_task = task.settings.get("gold_as") if task else None
    gold.read_as = gold.read_as or of_run or of_task
    gold.claimed_columns = gold_columns_of(task)


def _needing_gold(questions: Questions, gold: Gold, folder: OutputFolder) -> Questions:
    if questions:
        if gold.unknown_ids:
            console.warn(
                f"{len(gold.unknown_ids):,} ids of --gold-file have no row with an answer, and are not used, like "
                f"{min(gold.unknown_ids)}"
            )
        return questions
    fields = ", ".join(gold.seen_fields)[:200] or "none"
    raise Refusal(f"no row of {folder.path} has a gold value; give --gold FIELD (the fields are: {fields})")


def evaluate_output(
    folder: OutputFolder,
    given: Mapping[str, Any],
    gold: Gold,
    other: OutputFolder | None,
    by: str | None,
    skips_unmatched: bool = False,
) -> dict[str, Any]:
    """`given` has the flags that override the latest run's."""
    results = _opened(folder, given)
    _follow_job(gold, folder, given)
    tables, answers = _judged(results, given), (list[pa.Table](), list[pa.Table]())
    tables = (evaluation.with_groups(each, by) for each in tables) if by else tables
    questions = _graded(gold, _noting_answers(tables, answers[0]) if other else tables, skips_unmatched)
    theirs = Questions()
    figures: dict[str, Any] = {}
    if other:
        their_results = Results(other)
        their_tables = _judged(their_results, {})
        pairing = pairing_of(results, their_results, given)
        if pairing is not None:
            their_tables = map(pairing.renamed, their_tables)
        theirs = _graded(gold, _noting_answers(their_tables, answers[1]), skips_unmatched)
        figures["agreement"] = evaluation.agreement(*answers)
        if not (by or gold.is_named or questions):
            return figures
    figures |= evaluation.evaluate(_needing_gold(questions, gold, folder))
    if not (figures["decisions"] or figures["texts"] or figures["stale_rows"]):
        examples = ", ".join(figures["unmatched_examples"])[:200]
        cause = f"its gold values, like {examples}, name no option" if examples else "those with gold values are errors"
        if figures["seen_rows"]:
            cause = "those with gold values are examples, or a head was fitted on them; label some others"
        raise Refusal(f"no row of {folder.path} can be judged: {cause}")
    if by:
        figures |= {"by": by, "groups": evaluation.breakdown(questions, by)}
    if theirs:
        figures["comparison"] = evaluation.compare(questions, theirs)
    return figures


def calibrate_output(
    folder: OutputFolder,
    given: Mapping[str, Any],
    gold: Gold,
    precision: float,
    held_out: float,
    confidence: float,
    skips_unmatched: bool = False,
) -> calibration.Calibration:
    results = _opened(folder, given)
    _follow_job(gold, folder, given)
    questions = _needing_gold(_graded(gold, _judged(results, given), skips_unmatched), gold, folder)
    fitted = calibration.calibrate(questions, precision, held_out, confidence)
    if unmatched := sum(questions[name].unmatched for name in fitted.by_question()):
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
    skips_unmatched: bool = False,
) -> None:
    from batchrun.quality.report import page, sections_of  # Imports jinja2.

    results = _opened(folder, given)
    results.check_target(target, None)
    tally = Tally(results.corrections(is_calibrated))
    _follow_job(gold, folder, given)
    questions = _graded(gold, tally.counting(_judged(results, given, is_calibrated)), skips_unmatched)
    facts = {"is_complete": results.is_complete, "models": results.model_names(), "identities": folder.identities()}
    facts["tuning"], lists = (
        _tuning(results),
        {"doubts": tally.doubts(questions), "disputes": tally.disputes(questions)},
    )
    keys = [each.key for rows in lists.values() for each in rows]
    hashes = {key: origin[0] for key, origin in zip(keys, results.origins(keys), strict=True)}
    del results  # This and the questions take much of the memory.
    facts["sections"] = sections_of(tally, questions)
    del questions
    facts["versus"] = None
    if other:
        comparison = evaluate_output(folder, given, gold, other, None, skips_unmatched)
        facts["versus"] = comparison | {"name": other.path.absolute().name}
    html = page(folder.path.absolute().name, tally, lists, _inputs(folder, hashes), **facts)
    with exporting(target, [folder]) as file:
        file.write(html.encode(errors="replace"))


def _tuning(results: Results) -> Tuning | None:
    """What `tune` wrote beside the task, if it wrote the task."""
    from batchrun.tasks.syntax import read_file  # Imports yaml.

    task = results.runs[-1].job.task if results.runs else None
    if task is None or not (path := tuning_file(task)).exists():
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


def _inputs(folder: OutputFolder, hashes: dict[tuple[str, str | None], str]) -> dict[Any, str]:
    """The results do not hold the texts, so they are shown only while the manifest still has the same requests."""
    try:
        if not hashes or (job := records.last_job(folder, {})) is None:
            return {}
        index = Indexer(job).index(WHOLE)
        chosen = look_up(np.sort(keys_for(hashes)), index.entries["key"]) >= 0
        requests = [request for _, request in index.requests(chosen)]
    except JobError as error:
        console.warn(f"the report will not show the rows' texts: {error}")
        return {}
    return {
        (each.id, each.question_id): _shown(each.query, bool(job.questions or (job.task and each.query.document)))
        for each in requests
        if not isinstance(each.query, RowError)
        and any(x.startswith(hashes[each.id, each.question_id]) for x in known_hashes(each))
    }


def _shown(query: Query, is_same_question: bool) -> str:
    return " · ".join(
        filter(None, [None if is_same_question else query.question, (query.document or query.prompt or "")[:400]])
    )
