"""Runs all ways on more and more gold rows, and drops those that fall behind."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Answer
from batchrun.jobs import console
from batchrun.jobs.command_line import job_from
from batchrun.jobs.job import Job
from batchrun.jobs.resume.meaning import load_config_for, model_facts
from batchrun.jobs.session import Session
from batchrun.quality import tuning
from batchrun.quality.gold import Gold
from batchrun.quality.graded import count_of
from batchrun.quality.labelled import Labelled
from batchrun.quality.tuning import Compared, Score, Tuning
from batchrun.quality.unread import refuse_unreadable
from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.engines import spec_of
from batchrun.runtime.models.config import read_config
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.training.tune.trials import Trial, Variant, distinct_tokens
from batchrun.training.tune.ways import GoldRows, gold_questions, task_of, without_fits
from batchrun.training.tune.writing import TunedTask

_LEAST_ROWS = 10
_FIRST_ROUND = 32
_LEAST_PACE, _MOST_PACE = 0.5, 8
_SIXTHS = (2, 3, 4, 5, 6)  # Of the layers, where heads are tried.


def tune_task(
    job: Job, gold: Gold, target: Path, max_cost: float, gold_files: Sequence[Path] = (), skips_unmatched: bool = False
) -> Tuning:
    task = job.task_content
    if task is None:
        raise Refusal("give --task FILE, with the questions to tune; `batchrun init` writes one")
    gold.read_as = gold.read_as or job.gold_as
    if gold.read_as:  # The task's own examples need it too, now and whenever the tuned task is run.
        job = job_from({"gold_as": gold.read_as}, job).with_task(task.with_settings(gold_as=gold.read_as))
    tuned, job = TunedTask(job, target, gold_files), without_fits(job)
    rows, compared = _gold_rows(job, gold, skips_unmatched)
    load_config = load_config_for(job, None)
    config = read_config(load_config.checkpoint, spec_of(job.engine).runs_own_networks)
    depths = tuple(sorted({max(config.num_layers * each // 6, 1) for each in _SIXTHS}))
    if not isinstance(config, DecoderConfig):
        engine = spec_of(job.engine)
        if engine.runs_own_networks:
            cause = f"{config.family} takes the general path"
        else:
            cause = f"{engine.title} shows no states"
        console.warn(f"no head is tried, since {cause}")
        depths = ()
    with tempfile.TemporaryDirectory() as scratch:
        races = [
            _Race(job, each, compared[each.name], depths, Path(scratch, f"{at}.jsonl")) for at, each in enumerate(rows)
        ]
        session = Session(job, console.warn, replace(load_config, head_depths=depths))
        _cost(races, session.engine.renderer, max_cost)
        count = _FIRST_ROUND
        while running := [each for each in races if each.is_running]:
            _run_round(session, running, count)
            for race in running:
                race.judge(config.num_layers)
            count *= 2
        found = Tuning(job.model, list(compared.values()))
        winners = {each.rows.name: each.winner() for each in races}
        tuned.write(job, winners, model_facts(session.identity.meaning), found)
    return found


def _gold_rows(job: Job, gold: Gold, skips_unmatched: bool) -> tuple[list[GoldRows], dict[str, Compared]]:
    task, questions, found, compared = task_of(job), gold_questions(job, gold), [], {}
    for name, keys in task.questions.items():
        question, compared[name] = questions.get(name or None, Labelled()), Compared(name or None)
        if not skips_unmatched:
            refuse_unreadable({name: question.question})
        if left := question.question.unmatched + question.question.errors:
            console.warn(f"{left:,} gold rows of '{name}' are left out: they are bad, or their values name no option")
        if not keys.has_choices:
            compared[name].note = "left as it is, since it has no choices"
        elif len(question.decisions) < _LEAST_ROWS:
            compared[
                name
            ].note = f"left as it is, since it has {len(question.decisions)} gold rows of {_LEAST_ROWS} needed"
        else:
            reads_files = task.reads_files or question.decisions[0].row["record"][0].implied
            found.append(GoldRows(name, keys, list(question.decisions), bool(reads_files)))
            if num_reviewed := count_of(question.question.part(is_from_review=True).decisions):
                compared[name].note = f"{num_reviewed:,} rows are from a review, so other rows will do better."
    if not found:
        raise Refusal(
            f"no question with choices has the {_LEAST_ROWS} gold rows that tuning needs; give it a 'gold' in the "
            f"task, or give --gold FIELD (the fields are: {', '.join(gold.seen_fields)[:200] or 'none'})"
        )
    return found, compared


class _Race:
    """Of one question. The task's own way starts first in `live`."""

    def __init__(self, job: Job, rows: GoldRows, compared: Compared, depths: tuple[int, ...], examples: Path) -> None:
        self.rows, self._compared, self._skipped = rows, compared, list[Score]()
        self.live, self._dropped = list[Trial](), list[Trial]()
        for way in rows.ways(job, examples):
            try:
                self.live.append(Trial(job, rows, way, depths))
            except Refusal as error:
                if not self.live:
                    raise
                self._skipped.append(Score(way.name, note=f"not tried: {error}"))
        self.own = self.live[0]

    @property
    def is_running(self) -> bool:
        return any(len(each.answers) < len(self.rows.graded) for each in self.live)

    def rows_for(self, trial: Trial, count: int) -> int:
        """Where the task's own way gets `count`. All get about as many tokens, so a cheap way soon sets the mark."""
        return round(count * min(max(self.own.likely_tokens / trial.likely_tokens, _LEAST_PACE), _MOST_PACE))

    def skip(self, trial: Trial, why: str) -> None:
        if trial is self.own:
            raise Refusal(f"the question '{self.rows.name}' fails on most gold rows: {why}")
        self.live.remove(trial)
        self._skipped.append(Score(trial.way.name, note=f"not tried: {why}"))

    def judge(self, num_layers: int) -> None:
        """A head gains from every further row, so the best one goes on however far behind it is."""
        for trial in self.live:
            trial.judge(num_layers)
        variants = [x for each in self.live for x in each.variants]
        leader, *_ = variants = sorted(variants, key=lambda x: (-(x.score.interval or [0])[0], x.cost))
        kept = [each.trial for each in variants if each.addition == "head"][:1]
        for each in variants:
            is_dear = each.trial is not self.own and each.cost >= 2 * leader.cost
            kept += [] if tuning.is_poor(each.rights, leader.rights, is_dear) else [each.trial]
        if self.is_running:
            self._dropped += [each for each in self.live if each not in kept]
            self.live = [each for each in self.live if each in kept]

    def winner(self) -> Variant:
        """It also fills in the comparison."""
        variants, compared = [x for each in self.live for x in each.variants], self._compared
        chosen = variants[tuning.best([x.rights for x in variants], [x.cost for x in variants], self.own in self.live)]
        for trial in (*self.live, *self._dropped):
            errors = sum(not isinstance(each, Answer) for each in trial.answers)
            notes = ["dropped"] * (trial in self._dropped) + [f"{errors:,} error rows"] * bool(errors)
            for variant in trial.variants:
                variant.score.note = "; ".join(notes)
                compared.ways.append(variant.score)
        compared.ways.sort(key=lambda each: (-each.rows, -(each.accuracy or 0)))
        compared.ways += self._skipped
        compared.chosen, compared.majority = chosen.score.name, self.rows.majority
        if chosen.addition == "head" and not self.rows.is_multi_label:
            known = {int(self.rows.graded[at].gold[0]) for at in chosen.trial.fitted_rows}
            if unknown := [x for at, x in enumerate(self.rows.queries[0].choices or ()) if at not in known]:
                note = f"The head had no gold row of these, so it will not give them: {', '.join(unknown)}"
                compared.note = f"{compared.note} {note}".strip()
        return chosen


def _cost(races: list[_Race], renderer: Renderer, max_cost: float) -> None:
    """Finds each way's tokens a row, and skips the dear ones. Questions asked in one way split what they share."""
    by_way: dict[str, list[tuple[_Race, Trial]]] = defaultdict(list)
    for race in races:
        for trial in race.live:
            by_way[trial.way.name].append((race, trial))
    for pairs in by_way.values():
        prompts, totals = {}, {}
        for race, trial in pairs:
            try:
                prompts[trial] = trial.prompts(renderer)
            except RowError as error:
                race.skip(trial, error.problem)
                continue
            totals[trial] = distinct_tokens(chain(*prompts[trial]))
        share = distinct_tokens(x for each in prompts.values() for x in chain(*each)) / max(sum(totals.values()), 1)
        for trial, own in prompts.items():  # The first row pays for what all rows share.
            trial.tokens = share * (totals[trial] - distinct_tokens(own[0])) / max(len(own) - 1, 1)
    for race in races:
        for trial in [*race.live]:
            if (tokens := trial.likely_tokens) > max_cost * race.own.likely_tokens:
                race.skip(trial, f"{tokens:,.0f} tokens a row is more than --max-cost allows")


def _run_round(session: Session, races: list[_Race], count: int) -> None:
    """Requests that start alike go together, so that their start is computed once."""
    trials, started = [(trial, race.rows_for(trial, count)) for race in races for trial in race.live], time.monotonic()
    work = [
        ((-1, trial.rows.groups[at]) if trial.shares_documents else (number, ""), request, outcomes)
        for number, (trial, rows) in enumerate(trials)
        for at, request, outcomes in trial.work(rows)
    ]
    work.sort(key=lambda each: each[0])
    console.say(f"trying {len(trials)} ways, with {len(work):,} requests")
    for (_, _, outcomes), outcome in zip(work, session.outcomes([each[1] for each in work]), strict=True):
        outcomes.append(outcome)
    console.say(f"that took {time.monotonic() - started:.0f} s")
