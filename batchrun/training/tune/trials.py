"""Runs one strategy on a question's gold rows, and scores it as it is, with a batch prior, and with a linear probe.

A strategy is one way to ask a question, and gold rows are those whose right answer is known. A batch prior divides each
option's probability by its mean over the rows. A linear probe predicts the option from a hidden state. A question has
one part in which an option is chosen, or one for each label if it is multi-label.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.errors import RowError
from batchrun.core.requests import Answer, Outcome, Probe, Query, Request
from batchrun.io.schema import SCHEMA
from batchrun.jobs.job import Job
from batchrun.manifests.parser import RecordParser
from batchrun.quality import decisions
from batchrun.quality.priors import Priors
from batchrun.quality.tuning import Score, score_of
from batchrun.runtime.kinds import render
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.training import ridge
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.strategies import Strategy, task_of

# What a variant adds to its strategy. These words end up in its name.
PLAIN = ""
WITH_PRIOR = "prior"
WITH_PROBE = "head"

_ROWS_FOR_COST = 128
_PROBABILITIES_SCHEMA = pa.schema([SCHEMA.field(name) for name in ("question_id", "type", "probabilities")])

Predictions = dict[int, np.ndarray]  # By row index: the chosen option of each part, [parts].


class TrialProbe(NamedTuple):
    """A linear probe that a trial has fitted."""

    fitted: ridge.LinearProbe
    depth: int  # How many layers run before it.
    row_indices: list[int]  # The gold rows that it was fitted on.


class Variant(NamedTuple):
    """A strategy with one of the additions that need no further run of the model, and how well it does."""

    trial: "Trial"
    addition: str
    is_correct: np.ndarray  # [judged rows]
    score: Score
    probe: TrialProbe | None = None

    @property
    def cost(self) -> float:
        """The work for one row, as tokens times layers."""
        return (self.score.tokens or 0) * (self.score.layers or 0)


class PendingRequest(NamedTuple):
    """A request that a trial wants answered."""

    row_index: int
    request: Request
    outcomes: list[Outcome]  # The trial's list to which its outcome is to be appended.


class _TrainingSet(NamedTuple):
    """What a probe is fitted on. A case is a row, or one label of a multi-label row with the options yes and no."""

    row_indices: list[int]
    states: np.ndarray  # [cases, depths, hidden]
    gold: np.ndarray  # [cases]
    num_options: int
    groups: np.ndarray  # [cases]


class Trial:
    """One strategy, and its answers to the first gold rows so far."""

    def __init__(self, job: Job, rows: GoldRows, strategy: Strategy, depths: tuple[int, ...]) -> None:
        """Probes are tried after these numbers of layers. Raise Refusal if the question cannot be asked in this way."""
        self.rows = rows
        self.strategy = strategy
        self.job = job.with_task(task_of(job).asking_only(rows.question_id, strategy.question))
        parser = RecordParser(replace(self.job.reading, hashes=False), lambda warning: None, needs_ids=False)
        self._requests = [parser.parse(*rows.record(index)).requests[0] for index in range(len(rows))]
        self._queries = [request.query for request in self._requests if isinstance(request.query, Query)]
        can_have_probe = rows.has_fixed_options and all(map(_can_have_probe, self._queries))
        self._depths = depths if can_have_probe else ()
        self.answers: list[Outcome] = []
        self._hidden_states: list[Outcome] = []  # For the same rows as the answers, if probes are tried.
        self.variants: list[Variant] = []
        self.prompt_tokens = 0.0  # Computed for each further row. `costs` fills it in.

    @property
    def likely_tokens(self) -> float:
        """The tokens that a row is likely to take. Reasoning is written, and then read again."""
        return max(self.prompt_tokens + 2 * self._queries[0].settings.reason, 1)

    @property
    def shares_documents(self) -> bool:
        """Whether its prompts start with the document, as those of other strategies and other questions can."""
        return all(not query.examples and query.settings.layout == "document-first" for query in self._queries)

    def sample_prompts(self, renderer: Renderer) -> list[list[bytes]]:
        """Return the prompts of each of the first rows, as int32 token ids. Raise the error if most rows fail."""
        prompts_by_row = []
        errors = []
        for request in self._requests[:_ROWS_FOR_COST]:
            if isinstance(request.query, RowError):
                errors.append(request.query)
                continue
            try:
                prompts = render(renderer, request.query)
                prompts_by_row.append([np.array(prompt.token_ids, np.int32).tobytes() for prompt in prompts])
            except RowError as error:
                errors.append(error)
        if len(errors) >= len(prompts_by_row):
            raise errors[0]
        return prompts_by_row

    def pending_requests(self, num_rows: int) -> Iterator[PendingRequest]:
        """Yield the requests that it takes to have answered so many rows."""
        for index in range(len(self.answers), min(num_rows, len(self._requests))):
            request = self._requests[index]
            yield PendingRequest(index, request, self.answers)
            if self._depths:
                yield PendingRequest(index, self._for_hidden_states(request), self._hidden_states)

    def _for_hidden_states(self, request: Request) -> Request:
        """Return the request whose outcome has the hidden states at the probe's depths."""
        if not isinstance(request.query, Query):
            return request
        query = msgspec.structs.replace(request.query, head=Probe(None, self._depths))
        return msgspec.structs.replace(request, query=query)

    def judge(self, num_layers: int) -> None:
        """Score the variants on the rows answered so far, but for the examples. An error counts as a wrong answer."""
        answers = {index: outcome for index, outcome in enumerate(self.answers) if isinstance(outcome, Answer)}
        generated_tokens = sum(answer.generated_tokens for answer in answers.values())
        # Reasoning counts twice, since it is written and then read again.
        tokens = self.prompt_tokens + 2 * generated_tokens / len(self.answers)
        self.variants = [
            self._variant(addition, predictions, tokens, num_layers)
            for addition, predictions in self._predictions_of(answers).items()
        ]
        training_set = self._training_set()
        if training_set is not None:
            probe, predictions = self._fit_probe(training_set)
            variant = self._variant(WITH_PROBE, predictions, tokens, probe.depth)
            self.variants.append(variant._replace(probe=probe))

    def _predictions_of(self, answers: dict[int, Answer]) -> dict[str, Predictions]:
        """Return what the answers predict, by addition: as they are, and with a batch prior where one can apply."""
        question = self.strategy.question
        rows = [{"type": answer.type, "probabilities": answer.probabilities} for answer in answers.values()]
        table = pa.Table.from_pylist(rows, _PROBABILITIES_SCHEMA)
        plain = _predictions_in(table, list(answers))
        # A prior is of an option's place, which means something only if the options are fixed, or go by letters.
        if not self.rows.has_fixed_options and "scoring" in question.settings:
            return {PLAIN: plain}
        corrected = _predictions_in(Priors([table]).applied(table), list(answers))
        if question.prior == "batch":  # The prior is part of the strategy itself.
            return {PLAIN: corrected}
        return {PLAIN: plain, WITH_PRIOR: corrected}

    def _variant(self, addition: str, predictions: Predictions, tokens: float, num_layers: int) -> Variant:
        """Score the predictions on the answered rows that are not few-shot examples."""
        graded = self.rows.graded
        judged = np.flatnonzero(~self.rows.is_example[: len(self.answers)]).tolist()
        verdicts = []
        for index in judged:
            has_prediction = index in predictions
            verdicts.append(has_prediction and (predictions[index] == graded[index].gold).all())
        is_correct = np.array(verdicts)
        name = f"{self.strategy.name}, {addition}" if addition else self.strategy.name
        return Variant(self, addition, is_correct, score_of(name, is_correct, tokens, num_layers))

    def _training_set(self) -> _TrainingSet | None:
        """Return the hidden states and the gold options so far, or None if they are too few to cross-validate."""
        rows = self.rows
        shows_examples = self.strategy.question.examples is not None
        row_indices = []
        states = []
        for index, outcome in enumerate(self._hidden_states):
            is_in_own_prompt = shows_examples and rows.is_example[index]
            if not isinstance(outcome, Answer) or not outcome.taps or is_in_own_prompt:
                continue
            row_indices.append(index)
            for part in outcome.taps.values():
                states.append(np.frombuffer(part or b"", np.float32).reshape(len(self._depths), -1))
        groups = rows.groups[row_indices]
        if len(set(groups)) < ridge.FOLDS:
            return None
        gold = np.array([rows.graded[index].gold for index in row_indices])  # [rows, parts]
        num_options = 2 if rows.is_multi_label else len(rows.queries[0].choices or ())
        num_parts = gold.shape[1]
        return _TrainingSet(
            row_indices=row_indices,
            states=np.array(states),
            gold=gold.ravel(),
            num_options=num_options,
            groups=groups.repeat(num_parts),
        )

    def _fit_probe(self, training_set: _TrainingSet) -> tuple[TrialProbe, Predictions]:
        """Return the probe that all the rows give, and each row's prediction by one that was fitted without it."""
        row_indices, states, gold, num_options, groups = training_set
        held_out = ridge.cross_validated(states, gold, num_options, groups).reshape(len(row_indices), -1)
        fitted = ridge.fit(states, gold, num_options, groups)
        probe = TrialProbe(fitted, depth=self._depths[fitted.layer], row_indices=row_indices)
        predictions = dict(zip(row_indices, held_out, strict=True))
        return probe, predictions


def _predictions_in(table: pa.Table, row_indices: list[int]) -> Predictions:
    """Return the likeliest options in a table of probabilities, whose rows are the gold rows of these indices."""
    predictions = {}
    for positions, block in decisions.probabilities_in(table):
        for position, options in zip(positions, block.predictions(), strict=True):
            predictions[row_indices[position]] = options
    return predictions


def _can_have_probe(query: Query) -> bool:
    """Return whether the query is one prompt that runs through all layers, with nothing written before its answer."""
    settings = query.settings
    is_one_prompt = settings.rotations == 1 and settings.scoring != "text" and settings.long != "chunks"
    return is_one_prompt and not settings.reason and settings.effort == "high"
