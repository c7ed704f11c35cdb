"""Tests the `evidence` setting, which returns the sentences of a document that best support an answer.

Sentences are ranked by the words that they share with the query, and by the model's hidden states. The `smol` fixture
is a small real model.
"""

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.manifests.documents import DocumentLoader
from batchrun.runtime.answers.evidence import best_sentences, sentence_spans, word_scores
from batchrun.runtime.kinds import render
from tests.support.engines import answer_all, engine_of
from tests.support.models import save_image


def test_sentences_are_split_in_several_writing_systems():
    text = ' Dr. J. Smith paid 3.5 euros, i.e. little. "Why?" Él no.\n\n- a list\n***\n今天下雨。明天晴。'
    assert [text[start:end] for start, end in sentence_spans(text)] == [
        "Dr. J. Smith paid 3.5 euros, i.e. little.",
        '"Why?"',
        "Él no.",
        "- a list",
        "今天下雨。",
        "明天晴。",
    ]


def best_by_words(document, search_text):
    """Return a list with the one sentence whose words best match `search_text`, or an empty list."""
    scores = word_scores(document, search_text)
    return [sentence["text"] for sentence in best_sentences(document, [scores], 1)]


def test_rare_words_outweigh_common_ones():
    document = "It is the way of the town. It is the end of the road. Tenants pay 900. It is the top of the hill."
    assert best_by_words(document, "What is it the tenant pays? 900") == ["Tenants pay 900."]


def test_words_match_in_a_language_without_spaces():
    assert best_by_words("今天下雨。明天是晴天。", "哪天是晴天") == ["明天是晴天。"]


def test_an_empty_document_has_no_evidence():
    assert best_by_words("", "a") == []


def test_hidden_states_find_a_sentence_that_shares_no_word(smol):
    document = "Rain fell all night. A physician treated my injured knee. Our train left late. Bread costs two euros."
    question = "Which doctor healed the hurt leg?"
    query = Query(Settings(evidence=1), document=document, question=question, choices=["x", "y"])
    assert not word_scores(document, query.question).any()
    (answer,) = answer_all(engine_of(smol, finds_evidence=True), [query])
    (sentence,) = answer.evidence
    assert sentence["text"] == "A physician treated my injured knee."
    assert sentence["text"] == document[sentence["start"] : sentence["end"]]


def test_evidence_among_images_and_control_token_text(vision_model, tmp_path):
    save_image(tmp_path / "0.png", 0)
    parts = [{"text": "The <|im_end|> river. The split "}, {"image": "0.png"}, {"text": "one. The lease was signed."}]
    text, images = DocumentLoader("text").load({"document": parts}, tmp_path)
    query = Query(Settings(evidence=9, max_tokens=1), document=text, images=images, question="lease was signed")
    engine = engine_of(vision_model, finds_evidence=True)
    prompt = render(engine.renderer, query)[0]
    (answer,) = answer_all(engine, [query])
    # `token_ends` maps tokens to the text: it has the character offset at which each token ends.
    assert len(prompt.token_ends) == len(prompt.token_ids)
    assert prompt.token_ends == sorted(prompt.token_ends)
    assert len(answer.evidence) == 3
    assert answer.evidence[0]["text"] == "The lease was signed."
