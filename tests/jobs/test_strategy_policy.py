"""Tests the choice of a strategy on a simulated model, whose bias and whose knowledge of each row are known."""

import zlib

import numpy as np
import pytest

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Answer, Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.strategy.policy import Chooser, sample_size
from batchrun.jobs.strategy.sample import Sample
from batchrun.jobs.strategy.strategies import choose_together

HIDDEN_SIZE = 64


class SimulatedModel:
    """Scores the option that a document names, like "2 row7", above the others, with noise and a strong bias."""

    def __init__(self, num_options, knowledge=3.0, position_effect=0.0, fails_at=()):
        self.num_options = num_options
        self.knowledge = knowledge
        self.position_effect = position_effect  # How far each row's liking for the first position varies.
        self.fails_at = fails_at  # The wordings that give an error.
        self.class_states = np.random.default_rng(0).normal(size=(num_options, HIDDEN_SIZE))

    def __call__(self, queries):
        return [self.answer(query) for query in queries]

    def answer(self, query):
        (view,) = query.scorer.views
        if view.wording in self.fails_at:
            return RowError(ErrorCode.UNSTABLE_LETTERS, "choices", "no letters")
        random = np.random.default_rng(zlib.crc32(f"{view.wording}{view.is_reversed}{query.document}".encode()))
        logits = np.zeros(self.num_options)
        logits[0] = 5 if view.wording == "letters" else 0.5  # Uncorrected, the letters always give the first option.
        state = random.normal(size=HIDDEN_SIZE)
        if " row" in query.document:
            true_class = int(query.document.split()[0])
            logits += random.normal(size=self.num_options)
            logits[true_class] += self.knowledge
            state += self.knowledge / 3 * self.class_states[true_class]
            liking = np.random.default_rng(zlib.crc32(query.document.encode())).normal()
            logits[-1 if view.is_reversed else 0] += self.position_effect * liking
        embedding = state.tolist() if query.scorer.returns_state else None
        return Answer(20, 0, 1, "cached", logits=logits.tolist(), embedding=embedding)


def labelled(model, classes, padding=""):
    """Choose a strategy on rows of these classes. Return it, with each row's answer and the share that are right."""
    choices = [f"option {number}" for number in range(model.num_options)]
    documents = [f"{true_class} row{number}{padding}" for number, true_class in enumerate(classes)]
    sample = Sample([Query(Settings(), document=document, question="?", choices=choices) for document in documents])
    chooser = Chooser(sample, num_questions=1)
    choose_together([chooser], model)
    strategy = chooser.strategy()
    answers = [sample.take_answer(row, strategy.scorer_for(document)) for row, document in enumerate(documents)]
    accuracy = np.mean([answer.choice_index for answer in answers] == np.array(classes))
    return strategy, answers, accuracy


def test_short_texts_get_examples_and_a_probe_that_remove_the_bias():
    strategy, answers, accuracy = labelled(SimulatedModel(4), np.arange(128) % 4)
    assert accuracy > 0.95
    assert strategy.short_scorer.probe
    assert all(text.startswith(str(option)) for text, option in strategy.short_scorer.views[0].examples)
    assert {answer.review_reason for answer in answers} == {None}


@pytest.mark.parametrize(("num_options", "dominant"), [(2, 0), (2, 1), (4, 0), (4, 3), (10, 5)])
def test_a_class_with_most_of_the_rows_keeps_them(num_options, dominant):
    rare = (dominant + 1) % num_options
    classes = [dominant] * 122 + [rare] * 6
    _, answers, accuracy = labelled(SimulatedModel(num_options), classes)
    assert accuracy > 0.9  # Centring the scores would give about one row in `num_options` to each class.
    assert sum(answer.choice_index == rare for answer in answers[-6:]) >= 3


@pytest.mark.parametrize("classes", [[1] * 10, [0, 1, 2, 3, 0, 1, 2, 3, 2, 2], [2, 3], [1]])
def test_a_few_rows_are_enough(classes):
    _, _, accuracy = labelled(SimulatedModel(4, knowledge=5), classes)
    assert accuracy == 1


def test_long_documents_come_first_in_every_prompt():
    strategy, _, accuracy = labelled(SimulatedModel(4), np.arange(64) % 4, padding=" word" * 400)
    assert strategy.short_scorer is None
    assert {view.wording for view in strategy.scorer.views} <= {"letters", "names"}
    assert accuracy > 0.85


def test_more_options_than_letters_are_asked_by_name():
    strategy, _, accuracy = labelled(SimulatedModel(40, knowledge=4), np.arange(200) % 40)
    assert {view.wording for view in strategy.scorer.views} == {"list"}
    assert accuracy > 0.9


def test_many_options_whose_scores_correlate_need_review_if_the_best_one_is_unstable():
    class FamilyModel(SimulatedModel):
        """Knows a row's family of five options, and guesses among them."""

        def answer(self, query):
            answer = super().answer(query)
            if " row" in query.document:
                family = int(query.document.split()[0]) // 5
                answer.logits = (answer.logits + 4.0 * (np.arange(40) // 5 == family)).tolist()
            return answer

    strategy, answers, accuracy = labelled(FamilyModel(40, knowledge=0), np.arange(200) % 40)
    assert strategy.correlation > 0.5
    assert "changes with the order of the options" in answers[0].review_reason
    assert np.mean([max(answer.probabilities) for answer in answers]) < accuracy < 0.4


def test_a_model_that_guesses_is_neither_trusted_nor_confident():
    _, answers, _ = labelled(SimulatedModel(4, knowledge=0), np.arange(128) % 4)
    assert all("little more than by chance" in answer.review_reason for answer in answers)
    assert np.mean([max(answer.probabilities) for answer in answers]) < 0.4


def test_answers_that_follow_the_order_of_the_options_are_named_so():
    _, answers, _ = labelled(SimulatedModel(2, knowledge=0, position_effect=4), np.arange(128) % 2)
    assert "follow the order of the options" in answers[0].review_reason


def test_a_view_that_fails_is_left_out():
    _, answers, accuracy = labelled(SimulatedModel(4, fails_at=["letters"]), np.arange(128) % 4)
    assert accuracy > 0.9
    assert "only one way" in answers[0].review_reason


def test_the_sample_grows_with_the_options_and_shrinks_with_the_documents():
    assert sample_size(["short"] * 1000, num_options=2) == 128
    assert sample_size(["short"] * 1000, num_options=77) == 320
    assert sample_size(["x" * 100_000] * 1000, num_options=2) == 16
