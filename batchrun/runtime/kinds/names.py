"""Decisions by the options' names, for any number of options.

The names' tokens form a trie. Only where it forks does the model have a choice, so only there is it read.
"""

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
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer

# The indices of the names that go on with each token. The key None has those that end here.
_NamesByNextToken = dict[int | None, list[int]]


class _Fork(NamedTuple):
    """A place where names part."""

    path: list[int]  # The tokens of the reply up to here.
    tokens: list[int]  # Those that may come next.
    leads_to: list[tuple[int, ...]]  # For each of these, the indices of the names that go on with it.


class Names(Letters):
    """A name's probability is that of writing it when only the names can be written."""

    def question_prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        examples = []
        for example in query.examples:
            right_index = right_options(example)[0]
            right_name = example.query.option_names[right_index]
            examples.append(FewShotExample(example.query, right_name))
        prompt = renderer.text_prompt(query, shown=examples)
        prompt.options = tuple(query.option_names)
        return [prompt]

    def reading_prompts(self, question: Prompt, renderer: Renderer) -> list[Prompt]:
        """Return a prompt for each fork."""
        if question.ending:
            tokenize, ending = question.ending
            end_tokens = tuple(sorted(renderer.eos_token_ids | question.more_ends))
            for lead in question.leads:
                forks = _forks(
                    tokenize,
                    ending=ending,
                    last_token=question.token_ids[-1],
                    lead=lead,
                    names=question.options,
                    end_tokens=end_tokens,
                )
                if forks:
                    return [_prompt_at(fork, question) for fork in forks]
        problem = "this tokenizer joins a name with the end of the prompt; use scoring letter or text"
        raise RowError(ErrorCode.UNSUPPORTED, "choices", problem)

    def interpreted(self, prompt: Prompt, reading: Reading) -> Reading:
        """Return what this fork adds to each name's log-probability, which is 0 for a name that does not pass it."""
        terms = np.zeros(len(prompt.options))
        logit_by_names: dict[tuple[int, ...], float] = {}
        with np.errstate(invalid="ignore"):
            # Several tokens can end a reply, and they all lead to the same names.
            for names, logit in zip(prompt.leads_to, reading.logits, strict=True):
                logit_by_names[names] = np.logaddexp(logit_by_names.get(names, -math.inf), logit)
            total = np.logaddexp.reduce(reading.logits)
            for names, logit in logit_by_names.items():
                terms[list(names)] = logit - total
        return reading._replace(logits=terms.tolist())

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        name_logprobs = np.sum([reading.logits for reading in readings], 0)
        # Options with the same name share its probability equally.
        copies = Counter(query.option_names)
        logprobs = name_logprobs - np.log([copies[name] for name in query.option_names])
        reply_start = readings[0]
        return {
            "logits": logprobs.tolist(),
            "scores": logprobs.tolist(),
            "probabilities": softmax(logprobs.tolist()),
            "mass": reply_start.mass,
            "top_is_letter": reply_start.top_is_letter,
        }


def _prompt_at(fork: _Fork, question: Prompt) -> Prompt:
    """Return the question's prompt with the reply written up to the fork."""
    return replace(
        question,
        text=None if fork.path else question.text,
        token_ids=question.token_ids + fork.path,
        choice_token_ids=fork.tokens,
        leads_to=fork.leads_to,
    )


@lru_cache(maxsize=256)
def _forks(
    tokenize: Tokenize, *, ending: str, last_token: int, lead: str, names: tuple[str, ...], end_tokens: tuple[int, ...]
) -> list[_Fork]:
    """Return the reply's start, and each later place where names part. Return none if a name would alter the prompt.

    The prompt ends with the text `ending`, and with `last_token`. `lead` stands between it and a name.
    """
    ending_ids = tokenize(ending).ids
    if ending_ids[-1:] != [last_token]:
        return []
    names_ids = []
    for name in names:
        ids = tokenize(ending + lead + name).ids
        if ids[: len(ending_ids)] != ending_ids or ids == ending_ids:
            return []
        names_ids.append(ids[len(ending_ids) :])

    line_break = tokenize("a\n").ids[-1]  # It ends the reply where there is no chat template.
    forks = []
    for path, onward in _trie_of(names_ids).items():
        if len(onward) > 1 or not path:
            forks.append(_fork_of(path, onward, (*end_tokens, line_break)))
    return forks


def _trie_of(names_ids: list[list[int]]) -> dict[tuple[int, ...], _NamesByNextToken]:
    """Return how the names go on after each prefix of their tokens. The empty prefix comes first."""
    trie: dict[tuple[int, ...], _NamesByNextToken] = defaultdict(lambda: defaultdict(list))
    for name_index, ids in enumerate(names_ids):
        for length, next_token in enumerate([*ids, None]):
            trie[tuple(ids[:length])][next_token].append(name_index)
    return trie


def _fork_of(path: tuple[int, ...], onward: _NamesByNextToken, end_tokens: tuple[int, ...]) -> _Fork:
    """Return the fork at a node of the trie. Any of the `end_tokens` leads to the names that end there."""
    names_by_token: dict[int, tuple[int, ...]] = {}
    if None in onward:
        names_by_token = dict.fromkeys(end_tokens, tuple(onward[None]))
    for token, names in onward.items():
        if token is not None:
            names_by_token[token] = tuple(names)
    return _Fork(path=list(path), tokens=list(names_by_token), leads_to=list(names_by_token.values()))
