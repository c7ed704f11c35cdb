"""Decides how to ask a question, from what the model gives on a sample of its rows.

1. Two views, which are wordings of the question, answer the sample. They list the options in opposite orders.
2. If their scores do not move together, the model cannot do the task, and the rows will need review.
3. Their sum is corrected for the model's bias, in a way that allows for unequal classes (`quality/bias.py`).
4. If the texts are short, the surest rows of each class become few-shot examples, in a third view. A linear probe on
   that view then learns what all three say (`quality/self_training.py`), and answers the table at a third of the cost.

`docs/guides/decisions.md` has the measurements behind this.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from batchrun.core.requests import content_hash
from batchrun.core.strategy import Scorer, Strategy, View
from batchrun.core.values import LETTERS
from batchrun.jobs.strategy.sample import Sample, Trial
from batchrun.quality import bias
from batchrun.quality.bias import LinearMap, ViewScores
from batchrun.quality.self_training import self_trained

MAX_SAMPLE_ROWS = 320
_MIN_SAMPLE_ROWS = 128
_ROWS_PER_OPTION = 32
_MAX_SAMPLE_CHARACTERS = 400_000  # Long documents get a smaller sample, since nothing is stored while it is answered.
_MIN_LONG_ROWS = 16

_MIN_CORRELATION = 0.3
_MIN_CERTAINTY = 0.02  # Even without any correlation, the probabilities keep their order.
# The rows of a dominant class vary among themselves in ways that look like other classes. A lower trust discounts that.
_TRUST_UNDER_DOMINANCE = 0.5
_MAX_COST_OF_TWO_VIEWS = 1.35  # Times the tokens of the first alone.

_MAX_SHORT_CHARACTERS = 1000
_QUESTION_CHARACTERS = 240  # About what a question and its options add to a document that is computed already.
_MIN_SHORT_SHARE = 0.7
_MIN_ROWS_FOR_EXAMPLES = 48
_MAX_EXAMPLE_CHARACTERS = 6000  # Of all examples together.

_TITLES = {"letters": "letters", "names": "names", "list": "names before the text"}
_REMEDY = "try a larger --model, describe each option, or label 200 rows and run `batchrun tune`"


class _Teacher(NamedTuple):
    """The views of the first round, and what they say together."""

    rows: np.ndarray
    views: list[View]
    scores: list[ViewScores]
    linear_map: LinearMap
    is_dominated: bool

    @property
    def logits(self) -> np.ndarray:
        return self.linear_map.logits(self.scores)


def wanted_sample_rows(num_options: int) -> int:
    return min(max(_ROWS_PER_OPTION * num_options, _MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)


def sample_size(documents: list[str], num_options: int) -> int:
    """Return how many of these randomly ordered documents the sample takes."""
    num_affordable = int(np.searchsorted(np.cumsum([len(document) for document in documents]), _MAX_SAMPLE_CHARACTERS))
    return min(wanted_sample_rows(num_options), max(num_affordable, _MIN_LONG_ROWS))


class Chooser:
    """Chooses one question's strategy. Answer `first_trials`, then `second_trials`, and then call `strategy`."""

    def __init__(self, sample: Sample, num_questions: int) -> None:
        """Start on a sample. `num_questions` is the number of questions that the task asks about each document."""
        self.sample = sample
        self._max_short_characters = _max_short_characters(num_questions)
        lengths = np.array([len(document) for document in sample.documents])
        self._is_short = lengths <= self._max_short_characters
        self._is_small_table = len(lengths) < _MIN_ROWS_FOR_EXAMPLES and bool(self._is_short.all())
        # The question can come first only if it is the same for every row.
        is_one_question = len({query.question for query in sample.queries}) == 1
        self._suits_lists = is_one_question and self._is_short.mean() >= _MIN_SHORT_SHARE

        if sample.num_options <= len(LETTERS):
            self._first_views = [View("letters"), View("names", is_reversed=True)]
        elif self._suits_lists:  # So many options would cost more than the text, if each row had to read them.
            self._first_views = [View("list"), View("list", is_reversed=True)]
        else:
            self._first_views = [View("names"), View("names", is_reversed=True)]
        self._teacher: _Teacher | None = None
        self._correlation: float | None = None
        self._order_agreement = 1.0  # It is measured only if the first views differ in nothing but the options' order.
        self._example_view: View | None = None

    def first_trials(self) -> Iterator[Trial]:
        for view in self._first_views:
            yield from self.sample.trials(view, np.arange(len(self.sample.queries)))

    def second_trials(self) -> Iterator[Trial]:
        self._teacher = self._teacher_of_first_round()
        if self._teacher is None or self._teacher.is_dominated or not self._suits_lists:
            return  # Where one class dominates, the surest rows of the others would mostly be wrong.
        is_short = self._is_short[self._teacher.rows]
        short_rows = self._teacher.rows[is_short]
        if len(short_rows) >= _MIN_ROWS_FOR_EXAMPLES:
            documents = [self.sample.documents[row] for row in short_rows]
            self._example_view = View("list", examples=_surest_examples(documents, self._teacher.logits[is_short]))
            yield from self.sample.trials(self._example_view, short_rows)

    def strategy(self) -> Strategy:
        """Return the strategy. If the model answered no row of the sample, its `sample_rows` is 0."""
        if self._teacher is None:
            view = self._first_views[0]
            reason = "the model answered no row of the sample, so its bias is not corrected; see the error rows"
            return Strategy(Scorer(_TITLES[view.wording], (view,), review_reason=reason))
        return Strategy(
            scorer=self._general_scorer(self._teacher),
            short_scorer=self._short_scorer(self._teacher),
            max_short_characters=self._max_short_characters,
            sample_rows=len(self._teacher.rows),
            correlation=self._correlation,
            is_from_small_table=self._is_small_table,
        )

    def _teacher_of_first_round(self) -> _Teacher | None:
        answered = {view: self.sample.answered_rows(view) for view in self._first_views}
        # A view can fail as a whole, as when the tokenizer has no token for a letter.
        most_answered = max(map(len, answered.values()))
        views = [view for view, rows in answered.items() if 2 * len(rows) > most_answered]
        if not views:
            return None
        rows = reduce(np.intersect1d, [answered[view] for view in views])
        scores = [self.sample.scores(view, rows) for view in views]
        if len(views) == 2:
            self._correlation = bias.correlation(*scores)
            if views[0].wording == views[1].wording:
                self._order_agreement = bias.top_agreement(*scores)
        is_dominated = self._review_reason is None and _is_dominated(scores)
        linear_map = bias.corrected(scores, _TRUST_UNDER_DOMINANCE if is_dominated else 1.0)
        return _Teacher(rows, views, scores, linear_map, is_dominated)

    @property
    def _review_reason(self) -> str | None:
        if self._correlation is None:
            return f"the model can be asked in only one way, so nothing confirms its answers; {_REMEDY}"
        if self._correlation <= -_MIN_CORRELATION:
            return f"the model's answers follow the order of the options; {_REMEDY}"
        if self._correlation < _MIN_CORRELATION:
            return f"two wordings of the question agree little more than by chance; {_REMEDY}"
        if self._certainty < _MIN_CORRELATION:
            share = 1 - self._order_agreement
            return f"the model's answer changes with the order of the options in {share:.0%} of the rows; {_REMEDY}"
        return None

    @property
    def _certainty(self) -> float:
        """How far the views' agreement supports the answers, from 0 to 1.

        Two orders of one wording share many of their errors, and among dozens of options their scores can correlate
        while the best option is wrong. The square of their agreement was below the accuracy for each model measured.
        """
        return min(self._correlation or 0, self._order_agreement**2)

    def _softening(self, logits: np.ndarray) -> float:
        """Return a factor for the logits that keeps the mean confidence within what the views' agreement supports."""
        chance = 1 / self.sample.num_options
        certainty = max(self._certainty, _MIN_CERTAINTY)
        return bias.softening(logits, max_confidence=chance + (1 - chance) * certainty)

    def _general_scorer(self, teacher: _Teacher) -> Scorer:
        """Return the scorer for any document: both views if the second adds little, and otherwise the better one."""
        tokens = [self.sample.tokens_of(view, teacher.rows) for view in teacher.views]
        # Whichever view ran first paid for the document, so the dearer one stands for the cost of either alone.
        is_second_cheap = sum(tokens) <= _MAX_COST_OF_TWO_VIEWS * max(tokens)
        if is_second_cheap or self._is_small_table:
            return self._scorer(teacher.views, teacher.scores, teacher.linear_map)
        # A weak model fails at letters long before it fails at names.
        candidates = [-1] if self._review_reason else range(len(teacher.views))
        maps = {index: bias.imitating([teacher.scores[index]], teacher.logits) for index in candidates}

        def agreement(index: int) -> float:
            probabilities = bias.softmax(maps[index].logits([teacher.scores[index]]))
            return float((probabilities * bias.softmax(teacher.logits)).sum())

        best = max(candidates, key=agreement)
        return self._scorer([teacher.views[best]], [teacher.scores[best]], maps[best])

    def _short_scorer(self, teacher: _Teacher) -> Scorer | None:
        """Return the scorer of the view with examples, or None if that was not asked or mostly failed."""
        view = self._example_view
        if view is None:
            return None
        rows = self.sample.answered_rows(view)
        if len(rows) < self._is_short[teacher.rows].sum():  # The examples leave too little room for some texts.
            return None
        scores = self.sample.scores(view, rows)
        all_scores = [first.take(np.searchsorted(teacher.rows, rows)) for first in teacher.scores] + [scores]
        logits = bias.corrected(all_scores).logits(all_scores)
        states = self.sample.states(view, rows)
        if states is None:
            return self._scorer([view], [scores], bias.imitating([scores], logits))
        probe = self_trained(states, logits)
        factor = self._softening(probe.logits(states))
        return Scorer(
            name=f"names with {len(view.examples)} of the table's rows as examples, and a self-trained probe",
            views=(view,),
            bias=tuple((factor * probe.bias).tolist()),
            probe=(factor * probe.weight).astype(np.float32).tobytes(),
            review_reason=self._review_reason,
        )

    def _scorer(self, views: list[View], scores: list[ViewScores], linear_map: LinearMap) -> Scorer:
        linear_map = linear_map.scaled(self._softening(linear_map.logits(scores)))
        titles = " and ".join(dict.fromkeys(_TITLES[view.wording] for view in views))
        if views[0].examples:
            titles = f"names with {len(views[0].examples)} of the table's rows as examples"
        return Scorer(
            name=f"{titles}, corrected for bias",
            views=tuple(views),
            weights=tuple(map(tuple, linear_map.weights.tolist())),
            bias=tuple(linear_map.bias.tolist()),
            review_reason=self._review_reason,
        )


def _max_short_characters(num_questions: int) -> int:
    """Return the length up to which reading a text again for each question costs less than sharing it among them."""
    if num_questions == 1:
        return _MAX_SHORT_CHARACTERS
    return _QUESTION_CHARACTERS * num_questions // (num_questions - 1)


def _is_dominated(views: list[ViewScores]) -> bool:
    """Return whether the share of one class among three or more is half way from an equal share to all rows.

    With two classes, a low trust would make almost any table look dominated, and the full trust copes well enough.
    """
    shares = bias.shares_of(bias.corrected(views, _TRUST_UNDER_DOMINANCE).logits(views))
    return len(shares) > 2 and shares.max() >= (1 + 1 / len(shares)) / 2


def _surest_examples(documents: list[str], logits: np.ndarray) -> tuple[tuple[str, int], ...]:
    """Return the rows of each class that lead the next class by the most, each with its class, in a mixed order."""
    num_options = logits.shape[1]
    per_option = 6 if num_options == 2 else 4 if num_options <= 6 else 3 if num_options <= 12 else 1
    runner_up, best = np.sort(logits, axis=1)[:, -2:].T
    classes = logits.argmax(axis=1)
    by_class: list[list[int]] = [[] for _ in range(num_options)]
    for row in np.argsort(runner_up - best, kind="stable").tolist():
        by_class[classes[row]].append(row)

    examples = []
    num_characters = 0
    for rank in range(per_option):  # Every class gets its first example before any gets a second.
        for option, rows in enumerate(by_class):
            if rank < len(rows) and num_characters + len(documents[rows[rank]]) <= _MAX_EXAMPLE_CHARACTERS:
                examples.append((documents[rows[rank]], option))
                num_characters += len(documents[rows[rank]])
    return tuple(sorted(examples, key=content_hash))
