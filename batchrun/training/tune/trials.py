"""Runs one strategy on a question's gold rows, and scores it unchanged, with a batch prior, and with a linear probe.

A strategy is one way to ask a question, and gold rows are those whose correct answer is known. A batch prior divides
each option's probability by its mean over the rows. A linear probe predicts the option from a hidden state.

In array shapes, `parts` is the number of choices made for each row. It is 1, except that a multi-label question makes
one yes/no choice for each label.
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

# These are the values of `Variant.addition`. They appear in the variant's name, as in "letters, prior".
PLAIN = ""
WITH_PRIOR = "prior"
WITH_PROBE = "head"

_ROWS_FOR_COST = 128  # A strategy's token cost is estimated from the prompts of the first 128 rows.
_PROBABILITIES_SCHEMA = pa.schema([SCHEMA.field(name) for name in ("question_id", "type", "probabilities")])

Predictions = dict[int, np.ndarray]  # This maps a row's index to its predicted options, of shape [parts].


class TrialProbe(NamedTuple):
    """A linear probe that a trial has fitted."""

    fitted: ridge.LinearProbe
    depth: int  # The number of model layers that run before the probe.
    row_indices: list[int]  # The indices of the gold rows that it was fitted on.


class Variant(NamedTuple):
    """One way to turn a trial's model outputs into predictions, with its score. A trial's variants share one run."""

    trial: "Trial"
    addition: str  # PLAIN, WITH_PRIOR or WITH_PROBE.
    is_correct: np.ndarray  # One boolean for each answered row that is not a few-shot example.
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
    outcomes: list[Outcome]  # The caller appends the request's outcome to this list, which belongs to the trial.


class _TrainingSet(NamedTuple):
    """A probe's training data. Each row is one case, except that a multi-label row has one yes/no case per label."""

    row_indices: list[int]
    states: np.ndarray  # [cases, depths, hidden]
    gold: np.ndarray  # [cases]
    num_options: int
    groups: np.ndarray  # [cases]. Cases about the same document have the same value, and share a fold.


class Trial:
    """One strategy, and the answers that it has given so far. It works through the gold rows in order."""

    def __init__(self, job: Job, rows: GoldRows, strategy: Strategy, depths: tuple[int, ...]) -> None:
        """Parse the gold rows into requests. Raise Refusal if the question cannot be asked with this strategy.

        A linear probe is tried after each number of layers in `depths`.
        """
        self.rows = rows
        self.strategy = strategy
        self.job = job.with_task(task_of(job).asking_only(rows.question_id, strategy.question))
        parser = RecordParser(replace(self.job.reading, hashes=False), lambda warning: None, needs_ids=False)
        self._requests = [parser.parse(*rows.record(index)).requests[0] for index in range(len(rows))]
        self._queries = [request.query for request in self._requests if isinstance(request.query, Query)]
        can_have_probe = rows.has_fixed_options and all(map(_can_have_probe, self._queries))
        self._depths = depths if can_have_probe else ()
        self.answers: list[Outcome] = []
        self._hidden_states: list[Outcome] = []  # If probes are tried, this has one entry for each answer.
        self.variants: list[Variant] = []
        self.prompt_tokens = 0.0  # The prompt tokens that each additional row costs. `costs.py` sets this.

    @property
    def likely_tokens(self) -> float:
        """The estimated number of tokens per row. It is at least 1, since callers divide by it."""
        max_reasoning_tokens = self._queries[0].settings.reason
        # Reasoning tokens count twice: they are generated, and then read again as part of a prompt.
        return max(self.prompt_tokens + 2 * max_reasoning_tokens, 1)

    @property
    def shares_documents(self) -> bool:
        """Whether every prompt starts with the document, so that other trials can share that prefix."""
        return all(not query.examples and query.settings.layout == "document-first" for query in self._queries)

    def sample_prompts(self, renderer: Renderer) -> list[list[bytes]]:
        """Render the first rows, and return each row's prompts as the bytes of their int32 token ids.

        If at least half of the rows fail, raise the first RowError.
        """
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
        """Yield the requests that are still needed to have answers for the first `num_rows` rows."""
        for index in range(len(self.answers), min(num_rows, len(self._requests))):
            request = self._requests[index]
            yield PendingRequest(index, request, self.answers)
            if self._depths:
                yield PendingRequest(index, self._for_hidden_states(request), self._hidden_states)

    def _for_hidden_states(self, request: Request) -> Request:
        """Return a copy of the request that asks for hidden states. A `Probe` without a file makes the engine do so."""
        if not isinstance(request.query, Query):
            return request
        query = msgspec.structs.replace(request.query, head=Probe(None, self._depths))
        return msgspec.structs.replace(request, query=query)

    def judge(self, num_layers: int) -> None:
        """Score the variants on the rows answered so far, except few-shot examples. An error counts as wrong."""
        answers = {index: outcome for index, outcome in enumerate(self.answers) if isinstance(outcome, Answer)}
        generated_tokens = sum(answer.generated_tokens for answer in answers.values())
        # The generated tokens are reasoning, which counts twice, as in `likely_tokens`.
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
        """Return the predictions, keyed by `Variant.addition`: PLAIN, and WITH_PRIOR where a prior applies."""
        question = self.strategy.question
        rows = [{"type": answer.type, "probabilities": answer.probabilities} for answer in answers.values()]
        table = pa.Table.from_pylist(rows, _PROBABILITIES_SCHEMA)
        plain = _predictions_in(table, list(answers))
        # The prior corrects a bias towards an option's position. That is meaningful only if all rows have the same
        # options, or if the model answers with a letter.
        is_scored_by_letter = question.settings.get("scoring", "letter") == "letter"
        can_use_prior = self.rows.has_fixed_options or is_scored_by_letter
        if not can_use_prior:
            return {PLAIN: plain}
        corrected = _predictions_in(Priors([table]).apply(table), list(answers))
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
            # The prompt of a row that is itself a few-shot example contains its answer, so do not train on it.
            is_in_own_prompt = shows_examples and rows.is_example[index]
            if not isinstance(outcome, Answer) or not outcome.taps or is_in_own_prompt:
                continue
            row_indices.append(index)
            for part in outcome.taps.values():  # `taps` holds each part's hidden states as float32 bytes.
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
        """Return a probe fitted on all the rows, and each row's cross-validated prediction."""
        row_indices, states, gold, num_options, groups = training_set
        held_out = ridge.cross_validated(states, gold, num_options, groups).reshape(len(row_indices), -1)
        fitted = ridge.fit(states, gold, num_options, groups)
        probe = TrialProbe(fitted, depth=self._depths[fitted.layer], row_indices=row_indices)
        predictions = dict(zip(row_indices, held_out, strict=True))
        return probe, predictions


def _predictions_in(table: pa.Table, row_indices: list[int]) -> Predictions:
    """Return the likeliest options in a table of probabilities. Row i of the table is gold row `row_indices[i]`."""
    predictions = {}
    for positions, block in decisions.probabilities_in(table):
        for position, options in zip(positions, block.predictions(), strict=True):
            predictions[row_indices[position]] = options
    return predictions


def _can_have_probe(query: Query) -> bool:
    """Return whether a probe can be used: the query must be one prompt, run through all layers, with no reasoning."""
    settings = query.settings
    is_one_prompt = settings.rotations == 1 and settings.scoring != "text" and settings.long != "chunks"
    runs_all_layers = settings.effort == "high"
    return is_one_prompt and not settings.reason and runs_all_layers
