"""Finds the sentences of a document that best support an answer, by their words and by the model's hidden states."""

import math
import re
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.prompts.renderer import Prompt

# A sentence ends at a line break, at a stop of some other scripts, or at a Latin one before a space and no lower case.
_BREAK = re.compile(
    r"""\n|[\u3002\uff01\uff1f\u0964\u061f]|(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|No|vs))(?<!\bMrs)[.!?]+["'\u201d\u2019)\]]*(?=\s+[^\sa-z])"""
)
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|((?:[^\W{_UNSPACED}]|[\u0900-\u0963])+)")
_STEM_LETTERS = 5


def sentence_spans(text: str) -> list[tuple[int, int]]:
    spans, start = [], 0
    for end in [*(match.end() for match in _BREAK.finditer(text)), len(text)]:
        piece = text[start:end]
        if any(map(str.isalnum, piece)):
            spans.append((end - len(piece.lstrip()), start + len(piece.rstrip())))
        start = end
    return spans


def words(text: str) -> set[str]:
    """Pairs of characters stand for the words of a script without spaces."""
    return {pair or word for pair, word in _WORD.findall(text.casefold())}


def _stems(text: str) -> set[str]:
    return {word if word.isdigit() else word[:_STEM_LETTERS] for word in words(text)}


@lru_cache(maxsize=16)
def _sentences(document: str) -> tuple[list[tuple[int, int]], list[set[str]], dict[str, float]]:
    spans = sentence_spans(document)
    stems = [_stems(document[start:end]) for start, end in spans]
    counts = Counter(stem for each in stems for stem in each)
    return spans, stems, {stem: math.log(1 + len(spans) / count) for stem, count in counts.items()}


def word_scores(document: str, wanted: str) -> np.ndarray:
    """For each sentence, the words that it shares with `wanted`, each counting more the rarer it is."""
    _, stems, rarity = _sentences(document)
    shared = _stems(wanted)
    return np.array([math.fsum(rarity[stem] for stem in each & shared) for each in stems])


def state_scores(document: str, question: str, prompt: Prompt, states: Tensor) -> np.ndarray:
    """For each sentence, how alike its most similar token is to each token of the question, summed.

    `states` has a row for each token of the prompt.
    """
    source, ends = prompt.source, np.array(prompt.token_ends)
    sentence_of = np.full(len(ends), -1)
    spans = _sentences(document)[0]
    cursor = max(source.find(document), 0)
    for index, (start, end) in enumerate(spans):
        if (found := source.find(document[start:end], cursor)) >= 0:  # Not if an image stands within it.
            cursor = found + end - start
            sentence_of[slice(*ends.searchsorted([found, cursor], "right"))] = index
    after = source.find(question, cursor)
    found = after if after >= 0 else source.find(question)  # Nowhere if it was escaped as JSON.
    asked = slice(*ends.searchsorted([found, found + len(question)] if found >= 0 else [cursor, len(source)], "right"))

    # A few dimensions are huge in every token, and would make all of them alike.
    states = F.normalize((states - states.mean(0)) / (states.std(0) + 1e-6), dim=-1)
    similarity = (states[asked] @ states.T).cpu()
    groups = torch.from_numpy(sentence_of + 1).expand_as(similarity)
    return (
        torch.zeros(len(similarity), len(spans) + 1)
        .scatter_reduce_(1, groups, similarity, "amax")[:, 1:]
        .sum(0)
        .numpy()
    )


def best_sentences(document: str, scores: list[np.ndarray], count: int) -> list[dict[str, Any]]:
    """By the mean of the kinds of score, each in standard deviations from the document's mean."""
    spans = _sentences(document)[0]
    if not spans:
        return []
    blend = np.mean([(each - each.mean()) / (each.std() + 1e-9) for each in scores], 0)
    return [
        {"start": spans[i][0], "end": spans[i][1], "text": document[slice(*spans[i])], "score": float(blend[i])}
        for i in np.argsort(-blend, kind="stable")[:count]
    ]
