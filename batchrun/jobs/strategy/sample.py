"""Holds the rows on which a question's strategy is chosen, and what each view of the question gave on them.

A view is one wording of the question. A content-free input is a text like "N/A", whose scores show the model's bias.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from batchrun.core.requests import Answer, Outcome, Query
from batchrun.core.strategy import Scorer, View
from batchrun.core.verdicts import columns_by, verdict_of
from batchrun.quality.bias import ViewScores

_CONTENT_FREE_TEXTS = ("", "N/A", "...", "-", "[MASK]", "text", "Lorem ipsum dolor sit amet", "(no text)")
_NUM_FIRST_WORDS = 8  # A row's first word is nearly content-free too, and is in the table's own language and style.
_MAX_WORD_CHARACTERS = 12


class Trial(NamedTuple):
    """One view of one input, which has to be answered."""

    query: Query
    outcomes: dict[int, Outcome]  # The caller stores the query's outcome here, under `input_index`.
    input_index: int


def with_scorer(query: Query, scorer: Scorer) -> Query:
    """Return the query as an engine must be given it."""
    query = replace(query, scorer=scorer)
    if scorer.views[0].wording == "list":  # This tells the batching which requests share the start of their prompts.
        return query.with_settings(layout="question-first")
    return query


class Sample:
    """Distinct rows of one question. Its inputs are those rows, followed by the content-free ones."""

    def __init__(self, queries: list[Query]) -> None:
        self.queries = queries
        self.documents = [query.document or "" for query in queries]
        first_words = ["".join(document.split()[:1])[:_MAX_WORD_CHARACTERS] for document in self.documents]
        texts = [*_CONTENT_FREE_TEXTS, *first_words[:_NUM_FIRST_WORDS]]
        # The question may differ from row to row, so the content-free inputs take those of several.
        content_free = [replace(queries[index % len(queries)], document=text) for index, text in enumerate(texts)]
        self._inputs = queries + content_free
        self._outcomes: dict[View, dict[int, Outcome]] = {}

    @property
    def num_options(self) -> int:
        return len(self.queries[0].option_names)

    def trials(self, view: View, rows: np.ndarray) -> Iterator[Trial]:
        """Yield what must be answered to know the view's scores for these rows."""
        scorer = Scorer(view.wording, (view,), returns_state=bool(view.examples))
        outcomes = self._outcomes.setdefault(view, {})
        for index in [*rows.tolist(), *range(len(self.queries), len(self._inputs))]:
            query = with_scorer(self._inputs[index], scorer)
            if query.settings.long == "chunks":  # The bias is the same in every chunk, so the first is enough.
                query = query.with_settings(long="head")
            yield Trial(query, outcomes, index)

    def answered_rows(self, view: View) -> np.ndarray:
        """Return the rows that the view has answered. It is of no use without a content-free answer too."""
        if not self._content_free_answers(view):
            return np.zeros(0, int)
        return np.array([row for row in range(len(self.queries)) if self._answer(view, row)], int)

    def scores(self, view: View, rows: np.ndarray) -> ViewScores:
        """Return the view's scores for these of its `answered_rows`."""
        content_free = np.mean([answer.logits or [] for answer in self._content_free_answers(view)], axis=0)
        if view.wording != "letters":
            # A name's own probability is a fair guide too, whereas a letter's mostly shows its position. So for
            # names, the estimate of the bias lies half way between none and what the content-free inputs show.
            content_free /= 2
        return ViewScores.of(np.array([answer.logits for answer in self._answers(view, rows)]), content_free)

    def states(self, view: View, rows: np.ndarray) -> np.ndarray | None:
        """Return the hidden states [rows, hidden] of a view with examples, or None if the engine shows none."""
        states = [answer.embedding for answer in self._answers(view, rows)]
        return None if None in states else np.array(states)

    def tokens_of(self, view: View, rows: np.ndarray) -> float:
        """Return the mean number of tokens that the view added for a row, beyond what other prompts had computed."""
        return float(np.mean([answer.prompt_tokens - answer.reused_tokens for answer in self._answers(view, rows)]))

    def take_answer(self, row: int, scorer: Scorer) -> Answer | None:
        """Return the scorer's answer for a row, if its views have read the whole row. Its tokens then leave the sample.

        It equals the answer that an engine would give, so the row need not be computed twice.
        """
        answers = [answer for view in scorer.views if (answer := self._answer(view, row))]
        are_whole = all(answer.read_characters == answer.document_characters for answer in answers)
        if len(answers) < len(scorer.views) or not are_whole:
            return None
        first = answers[0]
        if scorer.probe and not first.embedding:
            return None
        state = np.array(first.embedding) if first.embedding else None
        columns = columns_by(scorer, [answer.logits or [] for answer in answers], state)
        columns |= verdict_of(self.queries[row], columns["probabilities"])
        if first.chunks:
            columns["chunks"] = [first.chunks[0] | {"probabilities": columns["probabilities"]}]
        spent = [outcome for outcomes in self._outcomes.values() if type(outcome := outcomes.pop(row, None)) is Answer]
        return replace(
            first,
            embedding=None,
            prompt_tokens=sum(answer.prompt_tokens for answer in spent),
            reused_tokens=sum(answer.reused_tokens for answer in spent),
            **columns,
        )

    def remaining_answers(self) -> Iterator[Answer]:
        """Yield the answers whose tokens no stored row accounts for."""
        for outcomes in self._outcomes.values():
            yield from (outcome for outcome in outcomes.values() if isinstance(outcome, Answer))

    def _answer(self, view: View, input_index: int) -> Answer | None:
        outcome = self._outcomes.get(view, {}).get(input_index)
        is_usable = isinstance(outcome, Answer) and outcome.logits and np.isfinite(outcome.logits).all()
        return outcome if is_usable and isinstance(outcome, Answer) else None

    def _answers(self, view: View, input_indices: np.ndarray) -> list[Answer]:
        return [answer for index in input_indices.tolist() if (answer := self._answer(view, index))]

    def _content_free_answers(self, view: View) -> list[Answer]:
        return self._answers(view, np.arange(len(self.queries), len(self._inputs)))
