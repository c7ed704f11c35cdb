"""Finds the sentences of a document that best support an answer. No torch."""

import math
import re
from collections import Counter
from functools import lru_cache
from typing import Any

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


def best_sentences(document: str, question: str, answer: str, count: int) -> list[dict[str, Any]]:
    """By the words that they share with question and answer, the more the rarer those are in the document."""
    spans, stems, rarity = _sentences(document)
    wanted = _stems(f"{question} {answer}")
    scores = [math.fsum(rarity[stem] for stem in each & wanted) for each in stems]
    best = sorted(range(len(spans)), key=lambda index: -scores[index])[:count]
    return [
        {"start": spans[i][0], "end": spans[i][1], "text": document[slice(*spans[i])], "score": scores[i]} for i in best
    ]
