"""Finds the sentences of a document that best support an answer, for the `evidence` setting.

`word_scores` rates the sentences by their words, and `state_scores` by the model's hidden states. `assembly.py` calls
both, and then `best_sentences`, which blends them.
"""

import math
import re
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.prompts.renderer import Prompt

_NON_LATIN_STOP = r"[\u3002\uff01\uff1f\u0964\u061f]"  # Chinese, Japanese, Devanagari and Arabic sentence endings.
_NOT_AFTER_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|No|vs))(?<!\bMrs)"
_LATIN_STOP = r"""[.!?]+["'\u201d\u2019)\]]*"""  # This includes any closing quotes and brackets.
_BEFORE_NEW_SENTENCE = r"(?=\s+[^\sa-z])"  # White space must follow, and then anything but a lower-case letter.
_SENTENCE_END = re.compile(rf"\n|{_NON_LATIN_STOP}|{_NOT_AFTER_ABBREVIATION}{_LATIN_STOP}{_BEFORE_NEW_SENTENCE}")

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Chinese characters.
_DEVANAGARI = r"\u0900-\u0963"  # This range is listed explicitly because \w does not match its vowel signs.
# In scripts written without spaces, group 1 matches each overlapping pair of characters. Group 2 matches other words.
_WORD = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|((?:[^\W{_UNSPACED}]|[{_DEVANAGARI}])+)")
_STEM_LETTERS = 5
_NO_SENTENCE = -1


class _Sentences(NamedTuple):
    """A document, split into sentences."""

    spans: list[tuple[int, int]]
    stems: list[set[str]]  # The word stems of each sentence.
    rarity: dict[str, float]  # Each stem's inverse document frequency, over the sentences.


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Return where each sentence starts and ends, without the white space around it."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    ends.append(len(text))
    spans = []
    start = 0
    for end in ends:
        unstripped = text[start:end]
        if any(map(str.isalnum, unstripped)):
            stripped_start = end - len(unstripped.lstrip())
            stripped_end = start + len(unstripped.rstrip())
            spans.append((stripped_start, stripped_end))
        start = end
    return spans


def words(text: str) -> set[str]:
    """Return a text's words in lower case. For scripts without spaces, return pairs of adjacent characters."""
    return {pair or word for pair, word in _WORD.findall(text.casefold())}


def _stems(text: str) -> set[str]:
    """Return each word cut to its first few letters, so that inflected forms match. Numbers are not cut."""
    return {word if word.isdigit() else word[:_STEM_LETTERS] for word in words(text)}


@lru_cache(maxsize=16)
def _sentences(document: str) -> _Sentences:
    spans = sentence_spans(document)
    stems = [_stems(document[start:end]) for start, end in spans]
    counts = Counter(stem for sentence_stems in stems for stem in sentence_stems)
    rarity = {stem: math.log(1 + len(spans) / count) for stem, count in counts.items()}
    return _Sentences(spans, stems, rarity)


def word_scores(document: str, wanted: str) -> np.ndarray:
    """Score each sentence by the words that it shares with `wanted`. A word counts more the rarer it is."""
    sentences = _sentences(document)
    wanted_stems = _stems(wanted)
    scores = []
    for stems in sentences.stems:
        shared_stems = stems & wanted_stems
        scores.append(math.fsum(sentences.rarity[stem] for stem in shared_stems))
    return np.array(scores)


def state_scores(document: str, question: str, prompt: Prompt, states: Tensor) -> np.ndarray:
    """Score each sentence by the similarity of its hidden states to those of the question.

    For each question token, take the highest cosine similarity to any token of the sentence, or 0 if that is negative.
    The score is the sum over the question's tokens. `states` has the shape [prompt tokens, hidden].
    """
    token_ends = np.array(prompt.token_ends)
    sentence_of_token, document_end = _locate_sentences(document, prompt.source, token_ends)
    question_start, question_end = _locate_question(question, prompt.source, document_end)
    question_tokens = _tokens_between(token_ends, question_start, question_end)

    # Standardise each dimension. A few are huge in every token, and would otherwise make all tokens look alike.
    states = (states - states.mean(0)) / (states.std(0) + 1e-6)
    states = F.normalize(states, dim=-1)
    similarity = (states[question_tokens] @ states.T).cpu()  # [question tokens, prompt tokens]
    # Shift by one, so that sentence i uses column i + 1. Column 0 collects the tokens outside any sentence.
    columns = torch.from_numpy(sentence_of_token - _NO_SENTENCE).expand_as(similarity)
    best_similarity = torch.zeros(len(similarity), len(_sentences(document).spans) + 1)
    best_similarity.scatter_reduce_(1, columns, similarity, "amax")
    return best_similarity[:, 1:].sum(0).numpy()


def _locate_sentences(document: str, source: str, token_ends: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each token's sentence index, and the offset in `source` (the prompt's text) where the document ends."""
    sentence_of_token = np.full(len(token_ends), _NO_SENTENCE)
    cursor = max(source.find(document), 0)  # If the document does not appear verbatim, search from the start.
    for index, (start, end) in enumerate(_sentences(document).spans):
        source_start = source.find(document[start:end], cursor)
        if source_start >= 0:  # A sentence is not found if an image interrupts it.
            cursor = source_start + end - start
            sentence_of_token[_tokens_between(token_ends, source_start, cursor)] = index
    return sentence_of_token, cursor


def _locate_question(question: str, source: str, document_end: int) -> tuple[int, int]:
    """Return where the question starts and ends in the prompt's text."""
    start = source.find(question, document_end)
    if start < 0:
        start = source.find(question)
    if start < 0:  # The question was escaped as JSON, so use all the text after the document instead.
        return document_end, len(source)
    return start, start + len(question)


def _tokens_between(token_ends: np.ndarray, start: int, end: int) -> slice:
    """Return the tokens that end within a range of characters."""
    return slice(*token_ends.searchsorted([start, end], "right"))


def best_sentences(document: str, scores: list[np.ndarray], count: int) -> list[dict[str, Any]]:
    """Return the `count` best sentences, best first.

    `scores` has one array per scoring method. Each is converted to z-scores, and sentences are ranked by their mean.
    """
    spans = _sentences(document).spans
    if not spans:
        return []
    standardised = [(values - values.mean()) / (values.std() + 1e-9) for values in scores]
    blend = np.mean(standardised, 0)
    evidence = []
    best_first = np.argsort(-blend, kind="stable")
    for index in best_first[:count]:
        start, end = spans[index]
        evidence.append({"start": start, "end": end, "text": document[start:end], "score": float(blend[index])})
    return evidence
