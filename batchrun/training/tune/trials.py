"""Runs one strategy on a question's gold rows, and scores it unchanged, with a batch prior, and with a linear probe.

A strategy is one way to ask a question, and gold rows are those whose correct answer is known. A batch prior divides
each option's probability by its mean over the rows. A linear probe predicts the option from a hidden state.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.errors import RowError
from batchrun.core.requests import Answer, Outcome, Probe, Query, Request
from batchrun.io.schema import SCHEMA
from batchrun.jobs.job import Job
from batchrun.manifests.parser import RecordParser
from batchrun.quality.priors import Priors
from batchrun.runtime.kinds import render
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.probes import Embeddings, HiddenStates, can_cross_validate, probe_on_states
from batchrun.training.tune.strategies import Strategy
from batchrun.training.tune.variants import (
    PLAIN,
    WITH_JOINED_PROBE,
    WITH_PRIOR,
    WITH_PROBE,
    Entrant,
    RowProbabilities,
    Variant,
    scored_variant,
)

_ROWS_FOR_COST = 128  # A strategy's token cost is estimated from the prompts of the first 128 rows.
_PROBABILITIES_SCHEMA = pa.schema([SCHEMA.field(name) for name in ("question_id", "type", "probabilities")])


class PendingRequest(NamedTuple):
    """A request that a trial wants answered."""

    row_index: int
    request: Request
    outcomes: list[Outcome]  # The caller appends the request's outcome to this list, which belongs to the trial.


class Trial(Entrant):
    """One strategy, and the answers that it has given so far. It works through the gold rows in order."""

    def __init__(
        self, job: Job, rows: GoldRows, strategy: Strategy, depths: tuple[int, ...], embeddings: Embeddings | None
    ) -> None:
        """Parse the gold rows into requests. Raise Refusal if the question cannot be asked with this strategy.

        A linear probe is tried after each number of layers in `depths`, alone and joined with any `embeddings`.
        """
        super().__init__(job, rows, strategy)
        self._embeddings = embeddings
        parser = RecordParser(replace(self.job.reading, hashes=False), lambda warning: None, needs_ids=False)
        self._requests = [parser.parse(*rows.record(index)).requests[0] for index in range(len(rows))]
        self._queries = [request.query for request in self._requests if isinstance(request.query, Query)]
        can_have_probe = rows.has_fixed_options and all(map(_can_have_probe, self._queries))
        self._depths = depths if can_have_probe else ()
        self.answers: list[Outcome] = []
        self._hidden_states: list[Outcome] = []  # If probes are tried, this has one entry for each answer.
        self.variants: list[Variant] = []
        self._num_judged = 0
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
        """Score the variants on the rows answered so far."""
        if len(self.answers) == self._num_judged:
            return
        self._num_judged = len(self.answers)
        answers = {index: outcome for index, outcome in enumerate(self.answers) if isinstance(outcome, Answer)}
        generated_tokens = sum(answer.generated_tokens for answer in answers.values())
        # The generated tokens are reasoning, which counts twice, as in `likely_tokens`.
        tokens = self.prompt_tokens + 2 * generated_tokens / len(self.answers)
        score = partial(scored_variant, self, num_rows=len(self.answers), tokens=tokens)
        self.variants = [
            score(addition, probabilities, layers=num_layers)
            for addition, probabilities in self._probabilities_of(answers).items()
        ]
        hidden_states = self._training_states()
        if hidden_states is None:
            return
        probe, probabilities = probe_on_states(self.rows, hidden_states)
        self.variants.append(score(WITH_PROBE, probabilities, layers=probe.depth, probe=probe))
        if self._embeddings:
            probe, probabilities = probe_on_states(self.rows, hidden_states, self._embeddings)
            self.variants.append(score(WITH_JOINED_PROBE, probabilities, layers=probe.depth, probe=probe))

    def _probabilities_of(self, answers: dict[int, Answer]) -> dict[str, RowProbabilities]:
        """Return the probabilities, keyed by `Variant.addition`: PLAIN, and WITH_PRIOR where a prior applies."""
        question = self.strategy.question
        plain = {index: np.array(answer.probabilities) for index, answer in answers.items()}
        # The prior corrects a bias towards an option's position. That is meaningful only if all rows have the same
        # options, or if the model answers with a letter.
        is_scored_by_letter = question.settings.get("scoring", "letter") == "letter"
        can_use_prior = self.rows.has_fixed_options or is_scored_by_letter
        if not can_use_prior:
            return {PLAIN: plain}
        rows = [{"type": answer.type, "probabilities": answer.probabilities} for answer in answers.values()]
        table = pa.Table.from_pylist(rows, _PROBABILITIES_SCHEMA)
        corrected_rows = Priors([table]).apply(table)["probabilities"].to_pylist()
        corrected = dict(zip(answers, map(np.array, corrected_rows), strict=True))
        if question.prior == "batch":  # The prior is part of the strategy itself.
            return {PLAIN: corrected}
        return {PLAIN: plain, WITH_PRIOR: corrected}

    def _training_states(self) -> HiddenStates | None:
        """Return the hidden states so far, or None if they are too few to cross-validate."""
        shows_examples = self.strategy.question.examples is not None
        row_indices = []
        states = []
        for index, outcome in enumerate(self._hidden_states):
            # The prompt of a row that is itself a few-shot example contains its answer, so do not train on it.
            is_in_own_prompt = shows_examples and self.rows.is_example[index]
            if not isinstance(outcome, Answer) or not outcome.taps or is_in_own_prompt:
                continue
            row_indices.append(index)
            for part in outcome.taps.values():  # `taps` holds each part's hidden states as float32 bytes.
                states.append(np.frombuffer(part or b"", np.float32).reshape(len(self._depths), -1))
        if not can_cross_validate(self.rows, row_indices):
            return None
        return HiddenStates(row_indices, np.array(states), self._depths)


def _can_have_probe(query: Query) -> bool:
    """Return whether a probe can be used: the query must be one prompt, run through all layers, with no reasoning."""
    settings = query.settings
    is_one_prompt = settings.rotations == 1 and settings.scoring != "text" and settings.long != "chunks"
    runs_all_layers = settings.effort == "high"
    return is_one_prompt and not settings.reason and runs_all_layers
