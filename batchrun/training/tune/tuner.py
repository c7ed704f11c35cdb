"""Tunes a task: runs every question's strategies on more and more gold rows, and writes a task with the winners.

A strategy is one way to ask a question, and the task's "own" strategy is the one that it had before tuning. Gold rows
are those whose correct answer is known. A trial runs one strategy, and a contest holds the trials of one question.
User-facing messages call a strategy a "way", and a linear probe a "head".
"""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from batchrun.checkpoints.encoder import EncoderCheckpoint
from batchrun.core.errors import Refusal
from batchrun.core.kinds import EMBEDDING
from batchrun.core.requests import Query
from batchrun.io.identity import Facts
from batchrun.jobs import console
from batchrun.jobs.command_line import job_from
from batchrun.jobs.job import Job
from batchrun.jobs.resume.model_identity import digest_for_probes, facts_for_probes, load_config_for
from batchrun.jobs.session import Session
from batchrun.quality.gold import GoldReader
from batchrun.quality.graded import count_of
from batchrun.quality.labelled import Labelled
from batchrun.quality.pending_gold import refuse_unreadable
from batchrun.quality.tuning import Compared, HeldOut, Tuning
from batchrun.results.review import gold_columns_of
from batchrun.runtime.config import Feature
from batchrun.runtime.engines import spec_of
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.config import read_config
from batchrun.runtime.models.features import supports
from batchrun.training.tune import default_strategy
from batchrun.training.tune.costs import estimate_costs, skip_expensive
from batchrun.training.tune.encoding import embed_gold_rows, find_encoder, suits_an_encoder
from batchrun.training.tune.gold_rows import GoldRows, gold_questions
from batchrun.training.tune.halving import Contest
from batchrun.training.tune.journal import Journal, journal_file
from batchrun.training.tune.probes import Embeddings
from batchrun.training.tune.strategies import prepare_for_tuning, task_of
from batchrun.training.tune.trials import PendingRequest
from batchrun.training.tune.variants import Variant
from batchrun.training.tune.writing import TunedTask

_MIN_GOLD_ROWS = 10
_FIRST_ROUND_ROWS = 32  # Each later round doubles the total number of rows answered.
_MAX_HELD_OUT_ROWS = 10_000
_PROBE_SIXTHS = (2, 3, 4, 5, 6)  # Linear probes are tried after 2/6, 3/6, ... 6/6 of the model's layers.
_MAX_LISTED_CHARACTERS = 200  # An error message truncates its list of field names to this length.


def tune_task(
    job: Job,
    gold: GoldReader,
    target: Path,
    max_cost: float,
    gold_files: Sequence[Path] = (),
    skips_unmatched: bool = False,
    encoder: str | None = None,
) -> Tuning:
    """Write the tuned task to `target`, and return how the strategies compared.

    A strategy that needs more than `max_cost` times as many tokens as the task's own is not tried. A gold value that
    matches no option raises Refusal, unless `skips_unmatched` is true, in which case its row is left out. `encoder`
    is the value of --encoder.
    """
    if job.task is None:
        raise Refusal("give --task FILE, with the questions to tune; `batchrun init` writes one")
    gold.read_as = gold.read_as or job.gold_as
    if gold.read_as:
        # --gold-as says how gold values map to options. Store it in the task, since the task's few-shot examples need
        # it too, both now and whenever the tuned task is run.
        task = task_of(job).with_settings(gold_as=gold.read_as)
        job = job_from({"gold_as": gold.read_as}, job).with_task(task)
    tuned_task = TunedTask(job, target, gold_files)  # This checks the target before any expensive work.
    # This removes existing probes, and moves job-wide strategy settings into the questions.
    job = prepare_for_tuning(job)
    rows_by_question, comparisons = _find_gold_rows(job, gold, skips_unmatched)

    load_config = load_config_for(job, folder=None)
    embeddings = _embeddings_of(job, load_config, encoder, rows_by_question)
    contests = []
    for rows in rows_by_question:
        contests.append(Contest(job, rows, comparisons[rows.question_id], embeddings.get(rows.question_id)))

    with tempfile.TemporaryDirectory() as scratch:
        open_contests = [contest for contest in contests if contest.can_be_won and not load_config.encoder_kind]
        model: Facts = {}
        if open_contests:
            depths, num_layers = _probe_depths_and_layers(job, load_config)
            for number, contest in enumerate(open_contests):
                contest.add_trials(depths, examples_file=Path(scratch, f"{number}.jsonl"))
            session = Session(job, console.warn, replace(load_config, probe_depths=depths))
            model = facts_for_probes(session.identity.model)
            estimate_costs(open_contests, session.engine.renderer)
            journal = Journal(session, journal_file(target), tuned_task.readers_of_rows)
            _run_contests(job, journal, open_contests, num_layers, max_cost)

        winners = {contest.rows.question_id: contest.finish() for contest in contests}
        for question_id, winner in winners.items():
            comparisons[question_id].held_out = _held_out(winner, model)
        tuning = Tuning(job.model, list(comparisons.values()))
        tuned_task.write(job, winners, model, tuning)
    journal_file(target).unlink(missing_ok=True)
    return tuning


def _embeddings_of(
    job: Job, load_config: LoadConfig, encoder: str | None, questions: list[GoldRows]
) -> dict[str, Embeddings]:
    """Return the embeddings of the questions that suit an encoder, by question id."""
    suitable = [rows for rows in questions if suits_an_encoder(rows)]
    model = load_config.checkpoint
    if not isinstance(model, EncoderCheckpoint):
        checkpoint = find_encoder(encoder) if suitable else None
        return embed_gold_rows(job, checkpoint, suitable) if checkpoint else {}
    if model.kind != EMBEDDING or encoder is not None:
        raise model.refusal("it is an encoder; give a language model as --model, and an embedding model as --encoder")
    console.say(f"only a head on {model.name} is tried, since it is an embedding model; --model names another")
    embeddings = embed_gold_rows(job, model, suitable)
    for rows in questions:
        if rows.question_id not in embeddings:
            raise model.refusal(f"the question '{rows.question_id}' needs a language model; give one as --model")
    return embeddings


def _held_out(winner: Variant, model: Facts) -> HeldOut | None:
    """Return the winner's predictions for `batchrun calibrate`, or None if they would mislead it."""
    rows = winner.trial.rows
    # A run chooses its strategy anew, and unweighted rows from a review are no random sample.
    if winner.trial.strategy.name == default_strategy.NAME or rows.has_reviewed_rows:
        return None
    shows_examples = winner.trial.strategy.question.examples is not None
    indices = [index for index in winner.probabilities if not (shows_examples and rows.is_example[index])]
    indices = indices[:_MAX_HELD_OUT_ROWS]
    needs_language_model = winner.probe is None or winner.probe.depth > 0
    return HeldOut(
        probabilities=[winner.probabilities[index].tolist() for index in indices],
        gold=[rows.graded[index].gold.tolist() for index in indices],
        is_multi_label=rows.is_multi_label,
        is_of_probe=winner.probe is not None,
        model=digest_for_probes(model) if needs_language_model else None,
        weights=rows.sampling_weights[indices].tolist() if (rows.sampling_weights != 1).any() else None,
    )


def _probe_depths_and_layers(job: Job, load_config: LoadConfig) -> tuple[tuple[int, ...], int]:
    """Return the depths at which the language model can be probed, and its number of layers."""
    engine = spec_of(job.engine)
    config = read_config(load_config.checkpoint, engine.runs_own_networks)
    if supports(config, Feature.HIDDEN_STATES):
        return _probe_depths(config.num_layers), config.num_layers
    if engine.runs_own_networks:
        console.warn(f"no head is tried on the model, since {config.family} takes the general path")
    else:
        console.warn(f"no head is tried on the model, since {engine.title} shows no states")
    return (), config.num_layers


def _probe_depths(num_layers: int) -> tuple[int, ...]:
    """Return the distinct numbers of layers after which a linear probe is tried, in rising order."""
    depths = {max(num_layers * sixths // 6, 1) for sixths in _PROBE_SIXTHS}
    return tuple(sorted(depths))


def _find_gold_rows(job: Job, gold: GoldReader, skips_unmatched: bool) -> tuple[list[GoldRows], dict[str, Compared]]:
    """Return the gold rows of each tunable question, and a report entry (`Compared`) for every question, by id."""
    task = task_of(job)
    gold.task_columns = gold_columns_of(task)
    labelled_by_question = gold_questions(job, gold)
    tunable = []
    comparisons = {}
    for question_id, question in task.questions.items():
        labelled = labelled_by_question.get(question_id or None, Labelled())
        compared = Compared(question_id or None)
        comparisons[question_id] = compared
        # `labelled.question` holds the counts of unusable rows, and `labelled.decisions` holds the usable gold rows.
        if not skips_unmatched:
            refuse_unreadable({question_id: labelled.question})
        num_unusable = labelled.question.unmatched + labelled.question.errors
        if num_unusable:
            console.warn(
                f"{num_unusable:,} gold rows of '{question_id}' are left out: they are bad, or their values name no "
                "option"
            )
        num_rows = len(labelled.decisions)
        if question.encoder_kind:
            compared.note = "left as it is, since it is for an encoder"
        elif not question.has_choices:
            compared.note = "left as it is, since it has no choices"
        elif num_rows < _MIN_GOLD_ROWS:
            compared.note = f"left as it is, since it has {num_rows} gold rows of {_MIN_GOLD_ROWS} needed"
        else:
            first_source, _, _, _ = labelled.decisions[0].row["record"]
            is_folder_of_documents = bool(first_source.implied)  # Only that kind of source adds fields of its own.
            reads_files = task.reads_files or is_folder_of_documents
            tunable.append(GoldRows(question_id, question, list(labelled.decisions), reads_files))
            num_reviewed = count_of(labelled.question.part(is_from_review=True).decisions)
            if num_reviewed:
                tunable[-1].has_reviewed_rows = True
                compared.note = f"{num_reviewed:,} rows are from a review, so other rows will do better."
    if not tunable:
        fields = ", ".join(gold.seen_fields)[:_MAX_LISTED_CHARACTERS] or "none"
        raise Refusal(
            f"no question with choices has the {_MIN_GOLD_ROWS} gold rows that tuning needs; give it a 'gold' in the "
            f"task, or give --gold FIELD (the fields are: {fields})"
        )
    return tunable, comparisons


def _run_contests(job: Job, journal: Journal, contests: list[Contest], num_layers: int, max_cost: float) -> None:
    """Run rounds until every strategy has been dropped or has answered all of its gold rows."""
    for contest in contests:
        skip_expensive(contest, max_cost)
        default = default_strategy.default_variant(job, contest.rows, journal.outcomes, num_layers)
        if default:
            contest.add_default(default)
    num_own_rows = _FIRST_ROUND_ROWS
    while running := [contest for contest in contests if contest.is_running]:
        _run_round(journal, running, num_own_rows)
        for contest in running:
            contest.judge(num_layers)
        num_own_rows *= 2


def _run_round(journal: Journal, contests: list[Contest], num_own_rows: int) -> None:
    """Answer each trial's next rows. Requests about one document run together, so that its prefix is computed once."""
    started = time.monotonic()
    live_trials = [(contest, trial) for contest in contests for trial in contest.live]
    by_document: list[tuple[str, PendingRequest]] = []
    by_trial: list[PendingRequest] = []
    for contest, trial in live_trials:
        pending_requests = trial.pending_requests(contest.num_rows_for(trial, num_own_rows))
        if trial.shares_documents:
            by_document += [(trial.rows.groups[pending.row_index], pending) for pending in pending_requests]
        else:
            by_trial += pending_requests
    # Sort by the document's hash. Each trial's rows are already in that order and the sort is stable, so every trial
    # still receives its outcomes in row order.
    by_document.sort(key=lambda entry: entry[0])
    work = [pending for _, pending in by_document] + by_trial

    console.say(f"trying {len(live_trials)} ways, with {len(work):,} requests")
    outcomes = iter(
        journal.outcomes([pending.request.query for pending in work if isinstance(pending.request.query, Query)])
    )
    for pending in work:
        query = pending.request.query
        pending.outcomes.append(next(outcomes) if isinstance(query, Query) else query)
    console.say(f"that took {time.monotonic() - started:.0f} s")
