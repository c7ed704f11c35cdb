"""Merges the answers to the chunks of a long document, which `long.py` has cut, into one answer."""

from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Decision, Kind
from batchrun.runtime.prompts.renderer import Prompt

# The names of an option which says that a chunk does not have what is asked about.
_NOTHING_FOUND = ("no", "false", "none", "not mentioned", "not stated", "n/a")


def merged_columns(kind: Kind, query: Query, prompts: list[Prompt], results: list[Any]) -> Columns:
    """Return the answer's fields, given the prompts of `cut_prompts` and the generation or reading of each."""
    answers = []
    chunks = []
    spans = [prompt.span or (0, 0) for prompt in prompts]
    branches = zip(spans, results, strict=True)
    for (start, end), chunk_branches in groupby(branches, key=itemgetter(0)):  # A chunk's prompts are adjacent.
        answer = kind.columns(query, [result for _, result in chunk_branches])
        answers.append(answer)
        chunks.append({"start": start, "end": end, "probabilities": answer.get("probabilities")})

    if isinstance(kind, Decision):
        merged = _merged_decision(kind, query, answers)
    elif query.settings.long == "head":
        merged = answers[0]
    else:
        merged = _merged_generation(answers)
    return merged | {
        "read_characters": chunks[-1]["end"],
        "document_characters": len(query.document or ""),
        "chunks": chunks,
    }


def _merged_generation(answers: list[Columns]) -> Columns:
    """Return the chunks' replies as one: lists and texts are joined, and counts are added up."""
    merged: Columns = {}
    for name, first_value in answers[0].items():
        if type(first_value) is list:
            merged[name] = list(chain.from_iterable(answer[name] for answer in answers))
        elif type(first_value) is int:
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
    """Return the probabilities that the setting `merge` asks for, with the other columns of the deciding chunk."""
    by_chunk = np.array([answer["probabilities"] for answer in answers])  # [chunks, choices]
    strategy = query.settings.merge
    if query.question_type == "multi_label":
        merged = _merged_labels(by_chunk, strategy)
        likeliest_label = merged.argmax()
        deciding = int(by_chunk[:, likeliest_label].argmax())
    else:
        deciding = _deciding_chunk(query, by_chunk)
        merged = by_chunk.mean(0) if strategy == "mean" else by_chunk[deciding]
    probabilities = merged.tolist()
    verdict = kind.verdict(query, probabilities)
    return answers[deciding] | verdict | {"probabilities": probabilities, "deciding_chunk": deciding}


def _merged_labels(by_chunk: np.ndarray, strategy: str) -> np.ndarray:
    """Return each label's probability. Each is a question of its own, and so may come from another chunk."""
    if strategy == "mean":
        return by_chunk.mean(0)
    # "any" takes the chunk that is surest of yes, and "max" the one that is surest either way.
    certainty = by_chunk if strategy == "any" else abs(by_chunk - 0.5)
    best_chunks = certainty.argmax(0)
    return by_chunk[best_chunks, range(len(best_chunks))]


def _deciding_chunk(query: Query, by_chunk: np.ndarray) -> int:
    """Return the chunk that counts most in a decision for one option."""
    strategy = query.settings.merge
    if strategy == "any":
        # A chunk that chose another option beats all that did not. Among equals, the least sure of "nothing" wins.
        nothing = _option_for_nothing(query)
        found_something = by_chunk.argmax(1) != nothing
        merits = found_something - by_chunk[:, nothing]
    elif strategy == "max":
        merits = by_chunk.max(1)
    else:
        best_on_average = by_chunk.mean(0).argmax()
        merits = by_chunk[:, best_on_average]
    return int(merits.argmax())


def _option_for_nothing(query: Query) -> int:
    """Return the index of the option which says that nothing was found. If none is named so, it is the last."""
    options = query.described_options
    for index, option in enumerate(options):
        name, _, _ = option.strip().lower().partition(":")
        if name in _NOTHING_FOUND:
            return index
    return len(options) - 1
