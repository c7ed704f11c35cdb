"""A decision by the options' names, read only at the tokens where they part."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Reading, right_options, softmax
from batchrun.runtime.kinds.letters import Letters
from batchrun.runtime.prompts.control_tokens import Tokenize
from batchrun.runtime.prompts.renderer import Prompt, Renderer, Shown


class _Fork(NamedTuple):
    """A place where names part."""

    path: list[int]
    tokens: list[int]
    leads_to: list[tuple[int, ...]]


class Names(Letters):
    """A name's probability is that of writing it when only the names can be written."""

    def asks(self, query: Query, renderer: Renderer) -> list[Prompt]:
        shown = [Shown(each.query, each.query.option_names[right_options(each)[0]]) for each in query.examples]
        prompt = renderer.text_prompt(query, shown=shown)
        prompt.options = tuple(query.option_names)
        return [prompt]

    def readings(self, asked: Prompt, renderer: Renderer) -> list[Prompt]:
        ends = tuple(sorted(renderer.eos_token_ids | asked.more_ends))
        for lead in asked.leads:
            if asked.ending and (forks := _forks(*asked.ending, asked.token_ids[-1], lead, asked.options, ends)):
                return [_at(fork, asked) for fork in forks]
        problem = "this tokenizer joins a name with the end of the prompt; use scoring letter or text"
        raise RowError(ErrorCode.UNSUPPORTED, "choices", problem)

    def interpreted(self, prompt: Prompt, reading: Reading) -> Reading:
        """With a term of each name's log-probability."""
        ways, terms = dict[tuple[int, ...], float](), np.zeros(len(prompt.options))
        with np.errstate(invalid="ignore"):
            for names, logit in zip(prompt.leads_to, reading.logits, strict=True):
                ways[names] = np.logaddexp(ways.get(names, -math.inf), logit)
            total = np.logaddexp.reduce(reading.logits)
            for names, logit in ways.items():
                terms[list(names)] = logit - total
        return reading._replace(logits=terms.tolist())

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        copies = Counter(query.option_names)
        sums = np.sum([each.logits for each in readings], 0) - np.log([copies[x] for x in query.option_names])
        first = {"mass": readings[0].mass, "top_is_letter": readings[0].top_is_letter}
        return {"logits": sums.tolist(), "scores": sums.tolist(), "probabilities": softmax(sums.tolist())} | first


def _at(fork: _Fork, asked: Prompt) -> Prompt:
    return replace(
        asked,
        text=None if fork.path else asked.text,
        token_ids=asked.token_ids + fork.path,
        choice_token_ids=fork.tokens,
        leads_to=fork.leads_to,
    )


@lru_cache(maxsize=256)
def _forks(
    tokenize: Tokenize, ending: str, last: int, lead: str, names: tuple[str, ...], ends: tuple[int, ...]
) -> list[_Fork]:
    """The reply's start, and each later place where names part. Empty if a name would alter the prompt's tokens."""
    before = tokenize(ending)[0]
    spelt = [tokenize(ending + lead + name)[0] for name in names]
    if before[-1:] != [last] or any(ids[: len(before)] != before or ids == before for ids in spelt):
        return []
    line_break = tokenize("a\n")[0][-1]  # It ends the reply where there is no chat template.
    onward: dict[tuple[int, ...], dict[int | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for option, ids in enumerate(each[len(before) :] for each in spelt):
        for at, token in enumerate([*ids, None]):
            onward[tuple(ids[:at])][token].append(option)
    forks = []
    for path, ways in onward.items():
        if len(ways) > 1 or not path:
            by_token = dict.fromkeys((*ends, line_break), ways[None]) if None in ways else {}
            by_token |= {token: options for token, options in ways.items() if token is not None}
            forks.append(_Fork(list(path), list(by_token), list(map(tuple, by_token.values()))))
    return forks
