"""Makes a decision from the probability that the model replies with each option's name, for any number of options.

The tokenised names form a trie. A "fork" is a node of it with several possible next tokens: "New York" and "New Delhi"
fork after "New". Only at a fork does the model have a choice, so one prompt is run per fork. A name's log-probability
is the sum over the forks on its path. Each fork's result is a `Reading`, which holds its next tokens' logits.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.verdicts import softmax
from batchrun.runtime.kinds.kind import Columns, Reading, right_options
from batchrun.runtime.kinds.letters import Letters
from batchrun.runtime.prompts.control_tokens import Tokenize
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer

# Maps each possible next token to the indices of the names that continue with it. None maps to the names that end here.
_NamesByNextToken = dict[int | None, list[int]]


class _Fork(NamedTuple):
    """A trie node at which the names diverge. The root always counts as one."""

    path: list[int]  # The reply's tokens before the fork.
    tokens: list[int]  # The tokens that may come next.
    leads_to: list[tuple[int, ...]]  # For each of `tokens`, the indices of the names that continue with it.


class Names(Letters):
    """Gives each name the probability that it would have if decoding were constrained to the options' names."""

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
        """Return one prompt per fork, or raise RowError if the names cannot be tokenised apart from the prompt."""
        if question.ending:
            tokenize, ending = question.ending
            end_tokens = tuple(sorted(renderer.eos_token_ids | question.extra_end_token_ids))
            for lead in question.leads:  # Try the names with and without a leading space, the likelier way first.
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
        """Convert a fork's token logits into its term of each name's log-probability (0 for names on other paths)."""
        terms = np.zeros(len(prompt.options))
        logit_by_names: dict[tuple[int, ...], float] = {}
        with np.errstate(invalid="ignore"):
            # Several tokens can end the reply, and they all lead to the same names, so add up their probabilities.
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
        reply_start = readings[0]  # The first fork is the trie's root, which is the reply's first token.
        return {
            "logits": logprobs.tolist(),
            "scores": logprobs.tolist(),
            "probabilities": softmax(logprobs.tolist()),
            "mass": reply_start.mass,
            "top_is_letter": reply_start.top_is_letter,
        }


def _prompt_at(fork: _Fork, question: Prompt) -> Prompt:
    """Return the question's prompt, extended by the reply's tokens up to the fork."""
    return replace(
        question,
        text=None if fork.path else question.text,  # The text would not match the extended tokens.
        token_ids=question.token_ids + fork.path,
        choice_token_ids=fork.tokens,
        leads_to=fork.leads_to,
    )


@lru_cache(maxsize=256)
def _forks(
    tokenize: Tokenize, *, ending: str, last_token: int, lead: str, names: tuple[str, ...], end_tokens: tuple[int, ...]
) -> list[_Fork]:
    """Return the forks of the names' trie, root first, or [] if appending a name would change the prompt's tokens.

    `ending` is the text of the prompt's last few tokens, and `last_token` is its last token id. `lead` is the space or
    empty string that goes before a name. `end_tokens` are the tokens that end a reply.
    """
    ending_ids = tokenize(ending).ids
    if ending_ids[-1:] != [last_token]:  # The ending tokenises differently on its own than within the prompt.
        return []
    names_ids = []
    for name in names:
        ids = tokenize(ending + lead + name).ids
        changes_prompt = ids[: len(ending_ids)] != ending_ids
        adds_no_token = ids == ending_ids
        if changes_prompt or adds_no_token:
            return []
        names_ids.append(ids[len(ending_ids) :])

    # Without a chat template, a line break ends the reply. The "a" gives it the token that it has after a word.
    line_break = tokenize("a\n").ids[-1]
    forks = []
    for path, next_tokens in _trie_of(names_ids).items():
        is_root = not path
        if is_root or len(next_tokens) > 1:
            forks.append(_fork_of(path, next_tokens, (*end_tokens, line_break)))
    return forks


def _trie_of(names_ids: list[list[int]]) -> dict[tuple[int, ...], _NamesByNextToken]:
    """Map every prefix of the names' tokens to the tokens that can follow it. The empty prefix is the first key."""
    trie: dict[tuple[int, ...], _NamesByNextToken] = defaultdict(lambda: defaultdict(list))
    for name_index, ids in enumerate(names_ids):
        for length, next_token in enumerate([*ids, None]):
            trie[tuple(ids[:length])][next_token].append(name_index)
    return trie


def _fork_of(path: tuple[int, ...], next_tokens: _NamesByNextToken, end_tokens: tuple[int, ...]) -> _Fork:
    """Return the fork at a node of the trie. Any of the `end_tokens` leads to the names that end there."""
    names_by_token: dict[int, tuple[int, ...]] = {}
    if None in next_tokens:
        names_by_token = dict.fromkeys(end_tokens, tuple(next_tokens[None]))
    for token, names in next_tokens.items():
        if token is not None:
            names_by_token[token] = tuple(names)
    return _Fork(path=list(path), tokens=list(names_by_token), leads_to=list(names_by_token.values()))
