"""Merges the answers for the chunks of a long document into one answer. `long.py` splits the document.

A decision (a probability for each option) is merged according to the `merge` setting:

- "mean" averages the chunks' probabilities.
- "max" takes the most confident chunk.
- "any" prefers a chunk that found what was asked about over the chunks that answered "no", "none" or similar.

The "deciding chunk" is the one that contributed most. Columns that cannot be merged, such as logits, come from it.
"""

from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Decision, Kind
from batchrun.runtime.prompts.renderer import Prompt

# Option names which mean that a chunk does not contain what was asked about.
_NOTHING_FOUND = ("no", "false", "none", "not mentioned", "not stated", "n/a")


def merged_columns(kind: Kind, query: Query, prompts: list[Prompt], results: list[Any]) -> Columns:
    """Return the merged answer's fields, given the prompts from `long.cut_prompts` and the model's result for each."""
    answers = []
    chunks = []
    spans = [prompt.span or (0, 0) for prompt in prompts]
    spans_and_results = zip(spans, results, strict=True)
    for (start, end), chunk_results in groupby(spans_and_results, key=itemgetter(0)):  # A chunk's prompts are adjacent.
        answer = kind.columns(query, [result for _, result in chunk_results])
        answers.append(answer)
        chunks.append({"start": start, "end": end, "probabilities": answer.get("probabilities")})

    if isinstance(kind, Decision):
        merged = _merged_decision(kind, query, answers)
    elif query.settings.long == "head":  # Only the first chunk was run.
        merged = answers[0]
    else:
        merged = _merged_generation(answers)
    return merged | {
        "read_characters": chunks[-1]["end"],  # The number of the document's characters that the model saw.
        "document_characters": len(query.document or ""),
        "chunks": chunks,
    }


def _merged_generation(answers: list[Columns]) -> Columns:
    """Merge the chunks' generated replies by concatenating lists and texts, and summing counts."""
    merged: Columns = {}
    for name, first_value in answers[0].items():
        if type(first_value) is list:
            merged[name] = list(chain.from_iterable(answer[name] for answer in answers))
        elif type(first_value) is int:  # `isinstance` would also match booleans.
            merged[name] = sum(answer[name] for answer in answers)

    texts = [answer["text"] for answer in answers]
    finish_reasons = [answer["finish_reason"] for answer in answers]
    reasonings = [answer["reasoning"] for answer in answers if answer.get("reasoning") is not None]
    return merged | {
        "texts": texts,
        "text": "\n".join(texts),
        "finish_reason": "length" if "length" in finish_reasons else finish_reasons[0],
        "reasoning": "\n\n".join(reasonings) if reasonings else None,
    }


def _merged_decision(kind: Decision, query: Query, answers: list[Columns]) -> Columns:
    """Return the merged probabilities and the choice that follows from them, with the deciding chunk's other fields."""
    chunk_probabilities = np.array([answer["probabilities"] for answer in answers])  # [chunks, choices]
    strategy = query.settings.merge
    if query.question_type == "multi_label":
        merged = _merged_labels(chunk_probabilities, strategy)
        likeliest_label = merged.argmax()
        deciding = int(chunk_probabilities[:, likeliest_label].argmax())
    else:
        deciding = _deciding_chunk(query, chunk_probabilities)
        merged = chunk_probabilities.mean(0) if strategy == "mean" else chunk_probabilities[deciding]
    probabilities = merged.tolist()
    verdict = kind.verdict(query, probabilities)
    return answers[deciding] | verdict | {"probabilities": probabilities, "deciding_chunk": deciding}


def _merged_labels(chunk_probabilities: np.ndarray, strategy: str) -> np.ndarray:
    """Merge a multi-label decision. Each label is a separate yes-or-no question, so each picks its own chunk."""
    if strategy == "mean":
        return chunk_probabilities.mean(0)
    # "any" takes the chunk with the highest probability of yes, and "max" the chunk that is furthest from 0.5.
    certainty = chunk_probabilities if strategy == "any" else abs(chunk_probabilities - 0.5)
    best_chunks = certainty.argmax(0)
    return chunk_probabilities[best_chunks, range(len(best_chunks))]


def _deciding_chunk(query: Query, chunk_probabilities: np.ndarray) -> int:
    """Return the index of the deciding chunk for a single-choice decision, given probabilities [chunks, choices]."""
    strategy = query.settings.merge
    if strategy == "any":
        # The score is 1 if the chunk's top option is not "nothing found" (else 0), minus the probability of "nothing
        # found". So chunks that found something always win, and within each group the lowest such probability wins.
        nothing_index = _nothing_found_index(query)
        found_something = chunk_probabilities.argmax(1) != nothing_index
        scores = found_something - chunk_probabilities[:, nothing_index]
    elif strategy == "max":
        scores = chunk_probabilities.max(1)
    else:
        best_on_average = chunk_probabilities.mean(0).argmax()
        scores = chunk_probabilities[:, best_on_average]
    return int(scores.argmax())


def _nothing_found_index(query: Query) -> int:
    """Return the index of the first option whose name is in _NOTHING_FOUND, or else that of the last option."""
    options = query.described_options
    for index, option in enumerate(options):
        name, _, _ = option.strip().lower().partition(":")  # An option is "name" or "name: description".
        if name in _NOTHING_FOUND:
            return index
    return len(options) - 1
