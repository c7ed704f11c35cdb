"""Gives a run the strategies of its task's questions: those that the output holds, and new ones for the others.

A strategy is pinned in the output under its question's key and the model. Shards that start together each choose one
from the same sample of the whole manifest, and all follow the first that was pinned.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import msgspec
import numpy as np

from batchrun.core.errors import Refusal
from batchrun.core.requests import Answer, Outcome, Query, Request, content_hash
from batchrun.core.strategy import Strategy
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts
from batchrun.jobs.resume.model_identity import digest_for_probes
from batchrun.jobs.strategy.policy import MAX_SAMPLE_ROWS, Chooser, sample_size
from batchrun.jobs.strategy.sample import Sample, Trial, with_scorer
from batchrun.jobs.workers.protocol import WorkBatch
from batchrun.manifests.index import ManifestIndex

SAMPLE_SEED = -1
_RECORDS_PER_SAMPLE_ROW = 2  # More records are drawn than are needed, since some are repeats or errors.

Ask = Callable[[list[Query]], list[Outcome]]


def choose_together(choosers: Iterable[Chooser], ask: Ask) -> None:
    """Answer the trials of several questions at once, so that they share each document's prefill."""
    choosers = list(choosers)
    _answer(chain.from_iterable(chooser.first_trials() for chooser in choosers), ask)
    _answer(chain.from_iterable(chooser.second_trials() for chooser in choosers), ask)


def _answer(trials: Iterable[Trial], ask: Ask) -> None:
    trials = list(trials)
    outcomes = ask([trial.query for trial in trials]) if trials else []
    for trial, outcome in zip(trials, outcomes, strict=True):
        trial.outcomes[trial.input_index] = outcome


class Strategies:
    """The strategies of one run, by the `strategy_key` of their questions' queries."""

    def __init__(self, folder: OutputFolder, model_identity: Facts) -> None:
        self._folder = folder
        self._model = digest_for_probes(model_identity)
        self._by_key: dict[str, Strategy] = {}
        self._samples: dict[str, Sample] = {}  # By key, for the strategies that this run has chosen.
        self._sampled_rows: dict[str, tuple[str, int]] = {}  # The key and the row in its sample, by request hash.

    def load(self, index: ManifestIndex, is_wanted: np.ndarray) -> set[str]:
        """Read the pinned strategies that the wanted requests need, and return the keys of those that are missing."""
        is_asked = np.zeros(len(index.questions.numbers) + 1, bool)
        is_asked[index.entries["question"][is_wanted & ~index.entries["is_bad"]]] = True
        missing = set()
        for number, (_, forms) in enumerate(index.questions.forms()):
            for key in {form.strategy_key for form in forms if form.strategy_key and is_asked[number]}:
                stored = self._folder.pinned(self._pin_name(key))
                if stored is None:
                    missing.add(key)
                else:
                    self._by_key[key] = self._decoded(stored)
        return missing

    @property
    def need_hidden_states(self) -> bool:
        return any(strategy.short_scorer and strategy.short_scorer.probe for strategy in self._by_key.values())

    def are_outgrown(self, index: ManifestIndex) -> bool:
        """Return whether an earlier run chose a strategy on a handful of rows, and the table is now far larger."""
        rows_per_question = index.num_requests / max(len(index.questions.numbers), 1)
        earlier = (strategy for key, strategy in self._by_key.items() if key not in self._samples)
        return rows_per_question > MAX_SAMPLE_ROWS and any(strategy.is_from_small_table for strategy in earlier)

    def choose(self, keys: set[str], whole_index: ManifestIndex, ask: Ask) -> None:
        """Choose and pin the strategies with these keys, on a sample of the whole manifest."""
        choosers = {}
        for key, requests in _sampled_requests(whole_index, keys).items():
            queries = [request.query for request in requests if isinstance(request.query, Query)]
            size = sample_size([query.document or "" for query in queries], len(queries[0].option_names))
            self._samples[key] = Sample(queries[:size])
            self._sampled_rows |= {request.request_hash: (key, row) for row, request in enumerate(requests[:size])}
            choosers[key] = Chooser(self._samples[key], num_questions=len(whole_index.questions.numbers))
        choose_together(choosers.values(), ask)
        for key, chooser in choosers.items():
            strategy = chooser.strategy()
            if strategy.sample_rows:  # Otherwise a later run tries again, once the cause of the errors is gone.
                strategy = self._decoded(self._folder.pin(self._pin_name(key), msgspec.to_builtins(strategy)))
            self._by_key[key] = strategy

    def applied(self, query: Query) -> Query:
        """Return the query with its scorer, if its question has a strategy."""
        strategy = self._by_key.get(query.strategy_key or "")
        return with_scorer(query, strategy.scorer_for(query.document or "")) if strategy else query

    def applied_to_batch(self, work: WorkBatch) -> WorkBatch:
        """Return the batch with scorers in its templates. Requests that shared a template and a scorer still share."""
        if not self._by_key:
            return work
        applied: dict[tuple[int, int], Query] = {}
        templates = []
        for template, document in zip(work.templates, work.documents, strict=True):
            strategy = self._by_key.get(template.strategy_key or "")
            if strategy:
                scorer = strategy.scorer_for(document or "")
                pair = (id(template), id(scorer))
                if pair not in applied:
                    applied[pair] = with_scorer(template, scorer)
                template = applied[pair]
            templates.append(template)
        return WorkBatch(work.numbers, work.ids, work.question_ids, templates, work.documents)

    @property
    def sampled_hashes(self) -> list[str]:
        """The hashes of the requests on which this run has chosen."""
        return list(self._sampled_rows)

    def take_answer(self, request_hash: str) -> Answer | None:
        """Return the answer to a sampled request, if choosing has computed all that it needs."""
        if request_hash not in self._sampled_rows:
            return None
        key, row = self._sampled_rows[request_hash]
        sample = self._samples[key]
        return sample.take_answer(row, self._by_key[key].scorer_for(sample.documents[row]))

    def remaining_answers(self) -> Iterator[Answer]:
        """Yield the answers that choosing has cost, apart from those that `take_answer` has turned into rows."""
        for sample in self._samples.values():
            yield from sample.remaining_answers()

    def _pin_name(self, key: str) -> str:
        return f"strategy-{content_hash([key, self._model])[:16]}"

    def _decoded(self, stored: object) -> Strategy:
        try:
            return msgspec.convert(stored, Strategy)
        except msgspec.ValidationError as error:
            problem = f"a strategy in {self._folder.state / 'pins'} is damaged ({error})"
            raise Refusal(f"{problem}; restore it, or give another --output") from error


def _sampled_requests(index: ManifestIndex, keys: set[str]) -> dict[str, list[Request]]:
    """Return distinct requests with each key, in a random order that is the same in every shard."""
    has_key = np.zeros(len(index.questions.numbers) + 1, bool)
    for number, (_, forms) in enumerate(index.questions.forms()):
        has_key[number] = any(form.strategy_key in keys for form in forms)
    is_candidate = has_key[index.entries["question"]] & ~index.entries["is_bad"]
    positions = index.sampled_positions(_RECORDS_PER_SAMPLE_ROW * MAX_SAMPLE_ROWS, SAMPLE_SEED, is_candidate)
    rank_of_position = {position: rank for rank, position in enumerate(positions.tolist())}

    sampled = index.requests(is_candidate & np.isin(index.entries["position"], positions))
    by_key: dict[str, dict[str, Request]] = defaultdict(dict)
    for _, request in sorted(sampled, key=lambda item: rank_of_position[int(index.entries["position"][item[0]])]):
        if isinstance(request.query, Query) and request.query.strategy_key in keys:
            by_key[request.query.strategy_key or ""].setdefault(request.request_hash, request)
    return {key: list(requests.values()) for key, requests in by_key.items()}
