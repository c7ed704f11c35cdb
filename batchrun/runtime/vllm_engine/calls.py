"""One request to vLLM, and what is made of its outputs."""

import json
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from batchrun.errors import ErrorCode, RowError
from batchrun.grammars import grammar_for
from batchrun.runtime.kinds.kind import Reading
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.generation import Generation

MOST_CHOSEN = 128  # vLLM's bound on logprob_token_ids.
_ALIKE = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "logprobs")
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

    @abstractmethod
    def take(self, output: Output) -> bool:
        """Whether it has all that it needs. Raises RowError if it cannot get that."""

    def can_retry(self) -> bool:
        """After vLLM has ended it too early. It may change its settings."""
        return False


class Write(Call):
    """The generation sees every token, so it ends, is cut and is checked as on our own engine."""

    def __init__(self, prompt: Prompt, generation: Generation) -> None:
        self.token_ids, self.generation, own = prompt.token_ids, generation, generation.settings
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
        if generation.constraint:
            field = "regex" if own.regex else "json_schema"
            if generation.thought:
                remedy = 'give chat_template_kwargs {"enable_thinking": false}'
                raise RowError(ErrorCode.UNSUPPORTED, field, f"--engine vllm cannot let a thought come first; {remedy}")
            (own_form,) = json.loads(grammar_for(field, getattr(own, field)))["grammars"]
            self.settings["grammar"] = own_form["lark_grammar"] or f"start: %json {json.dumps(own_form['json_schema'])}"

    def take(self, output: Output) -> bool:
        generation, count = self.generation, self.generation.settings.logprobs
        for at, token in enumerate(output.token_ids):
            generation.append(token)
            if generation.error:
                raise generation.error
            if count is not None:
                found = output.logprobs[at]
                best = sorted(found, key=found.__getitem__, reverse=True)[:count]
                generation.logprobs += [found[token], *best, *map(found.__getitem__, best)]
            if not generation.is_writing:
                return True
        return False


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
