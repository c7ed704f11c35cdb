"""One request to vLLM, and what is made of its outputs."""

import json
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.grammars import grammar_for
from batchrun.runtime.kinds.kind import Reading
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.sampling.thought import Thought

MOST_CHOSEN = 128  # vLLM's bound on logprob_token_ids.
_ALIKE = ("temperature", "top_k", "top_p", "min_p", "logprobs")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_ONE_TOKEN = {"max_tokens": 1, "temperature": 0}

Logprobs = dict[int, float]  # By token.


class Output(NamedTuple):
    """What a step has added to a call."""

    name: str
    token_ids: list[int]
    logprobs: list[Logprobs]  # For each of those.
    prompt_logprobs: list[Logprobs]  # For the prompt's last tokens. Those of cached tokens mean nothing.
    num_cached: int
    is_finished: bool


class Call(ABC):
    """`settings` are arguments of vLLM's SamplingParams, and a `grammar` in Lark's syntax."""

    token_ids: list[int]
    settings: dict[str, Any]
    # Which log-probabilities it needs. vLLM's older model runner gives all of a batch the chosen ones if any asks.
    reads: str | None = None
    must_restart = False  # It is to be aborted, and tried again.
    num_written = 0  # How many of its `token_ids` are not the prompt's.

    @abstractmethod
    def take(self, output: Output) -> bool:
        """Whether it has all that it needs. Raises RowError if it cannot get that."""

    def can_retry(self) -> bool:
        """After vLLM has ended it too early. It may change its settings."""
        return False


class Write(Call):
    """The generation sees every token, so it ends, is cut and is checked as on our own engine.

    vLLM applies a grammar from a call's first token. So a thought is written freely, and the call is then started
    again with the thought in its prompt.
    """

    def __init__(self, prompt: Prompt, generation: Generation, max_length: int) -> None:
        """`max_length` is what vLLM's cache can hold."""
        self._prompt_ids = prompt.token_ids
        self._max_length = max_length
        self.generation = generation
        own = generation.settings
        self.reads = "likeliest" if own.logprobs else None
        self.settings = (
            {name: getattr(own, name) for name in (*_ALIKE, *_PENALTIES)}
            | {
                "ignore_eos": True,  # Its own idea of which tokens those are.
                "stop_token_ids": sorted(generation.ends.union(own.stop_token_ids)),
                "logit_bias": dict(own.logit_bias) or None,
                "seed": int(generation.key[:15], 16) if own.temperature else None,
            }
        )
        self._prepare(with_grammar=generation.thought is None)

    @property
    def has_filled_cache(self) -> bool:
        return len(self._prompt_ids) + len(self.generation.token_ids) >= self._max_length

    def take(self, output: Output) -> bool:
        generation, count = self.generation, self.generation.settings.logprobs
        # A thought that must lead to a constrained answer.
        thought = generation.thought if generation.constraint and "grammar" not in self.settings else None
        for at, token in enumerate(output.token_ids):
            if thought and thought.may_open and token not in (thought.opening_token, *thought.only_tokens):
                return self._restart(thought)
            self._append(token)
            if count is not None:
                found = output.logprobs[at]
                best = sorted(found, key=found.__getitem__, reverse=True)[:count]
                generation.logprobs += [found[token], *best, *map(found.__getitem__, best)]
            if not generation.is_writing:
                return True
            if thought and (thought.forced or thought.is_over):
                return self._restart(thought)
        return False

    def can_retry(self) -> bool:
        must_restart = self.must_restart
        self.must_restart = False
        return must_restart and not self.has_filled_cache

    def _append(self, token: int) -> None:
        self.generation.append(token)
        if self.generation.error:
            raise self.generation.error

    def _restart(self, thought: Thought) -> bool:
        """Write the tokens that the model has no say in, and prepare to go on. Return whether that ended it."""
        generation = self.generation
        while thought.only_tokens and generation.is_writing:
            if generation.settings.logprobs is not None:
                problem = "--engine vllm cannot give them between a thought and a constraint; batchrun's own engine can"
                raise RowError(ErrorCode.UNSUPPORTED, "logprobs", problem)
            self._append(thought.only_tokens[-1])
        self._prepare(with_grammar=not thought.is_open)
        self.must_restart = generation.is_writing
        return not generation.is_writing

    def _prepare(self, with_grammar: bool) -> None:
        generation, own = self.generation, self.generation.settings
        self.num_written = len(generation.token_ids)
        self.token_ids = self._prompt_ids + generation.token_ids
        room = self._max_length - len(self.token_ids)
        self.settings["max_tokens"] = min(generation.max_tokens - self.num_written, room)
        if generation.constraint and with_grammar:
            field = "regex" if own.regex else "json_schema"
            (own_form,) = json.loads(grammar_for(field, getattr(own, field)))["grammars"]
            self.settings["grammar"] = own_form["lark_grammar"] or f"start: %json {json.dumps(own_form['json_schema'])}"


class Choose(Call):
    """The log-probabilities of some tokens after a prompt."""

    reads = "chosen"

    def __init__(self, token_ids: list[int], chosen: list[int]) -> None:
        self.token_ids, self.settings = token_ids, _ONE_TOKEN | {"logprob_token_ids": chosen}

    def take(self, output: Output) -> bool:
        if output.token_ids:
            self.best, self.found = output.token_ids[0], output.logprobs[0]
        return bool(output.token_ids)


class Score(Call):
    """The log-probability of a prompt's last tokens."""

    def __init__(self, prompt: Prompt) -> None:
        self.token_ids, self._scored = prompt.token_ids + prompt.scored_ids[-1:], prompt.scored_ids
        # Left to itself, vLLM would compute the whole prompt again for every option.
        self.settings = _ONE_TOKEN | {"prompt_logprobs": 0, "skip_reading_prefix_cache": False}

    def take(self, output: Output) -> bool:
        count = len(self._scored)
        pairs = list(zip(output.prompt_logprobs[-count:], self._scored, strict=False))
        was_computed = output.num_cached < len(self.token_ids) - count
        if not (was_computed and len(pairs) == count and all(token in found for found, token in pairs)):
            return False
        self.total = sum(found[token] for found, token in pairs)
        return True

    def can_retry(self) -> bool:
        was_skipping, self.settings["skip_reading_prefix_cache"] = self.settings["skip_reading_prefix_cache"], True
        return not was_skipping


def reading_calls(prompt: Prompt) -> list[Call]:
    if prompt.scored_ids:
        return [Score(prompt)]
    ids = prompt.choice_token_ids or []
    return [Choose(prompt.token_ids, ids[at : at + MOST_CHOSEN]) for at in range(0, len(ids), MOST_CHOSEN)]


def reading_of(prompt: Prompt, calls: list[Any]) -> Reading:
    """Its logits are log-probabilities, since vLLM gives no others beside those."""
    if prompt.scored_ids:
        return Reading([calls[0].total])
    ids = prompt.choice_token_ids or []
    logprobs = [calls[at // MOST_CHOSEN].found[token] for at, token in enumerate(ids)]
    with np.errstate(invalid="ignore"):
        return Reading(logprobs, min(math.exp(np.logaddexp.reduce(logprobs)), 1.0), calls[0].best in ids)
