"""Defines calls: single requests to vLLM, each of which collects its own outputs.

A query takes one or more calls. `Write` generates text, `Choose` reads the next token's log-probabilities, and `Score`
reads those of a prompt's own last tokens.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.grammars import grammar_for
from batchrun.runtime.kinds.kind import Reading, TokenScore
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.sampling.thought import Thought

MOST_CHOSEN = 128  # The maximum length of `logprob_token_ids` that vLLM accepts.
# Settings that have the same name and meaning in vLLM.
_PASSED_THROUGH_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "logprobs",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_ONE_TOKEN = {"max_tokens": 1, "temperature": 0}
_SEED_HEX_DIGITS = 15  # 60 bits, which fit a signed 64-bit seed.

Logprobs = dict[int, float]  # Maps a token id to its log-probability.


class Output(NamedTuple):
    """The new output that one vLLM step produced for a call."""

    name: str  # The call's request id in vLLM.
    token_ids: list[int]  # The new tokens.
    logprobs: list[Logprobs]  # There is one entry for each new token.
    prompt_logprobs: list[Logprobs]  # These cover the prompt's last tokens. Entries for cached tokens are invalid.
    num_cached: int  # The number of prompt tokens that came from the prefix cache.
    is_finished: bool
    prompt_ranks: Sequence[dict[int, int]] = ()  # The ranks of the tokens in `prompt_logprobs`.


class Call(ABC):
    """One request to vLLM, which gathers its own outputs."""

    token_ids: list[int]
    # Arguments of vLLM's SamplingParams, and a `grammar` in Lark's syntax.
    settings: dict[str, Any]
    # Which log-probabilities it needs: "likeliest" (the top tokens), "chosen" (specific token ids), or None.
    # The two kinds must not run together: if any request in a batch asks for chosen tokens, vLLM's older model runner
    # returns chosen tokens for the whole batch.
    reads: str | None = None
    # Whether the call must be aborted and started again.
    must_restart = False
    # The number of `token_ids` that were generated before a restart, and so do not count as prompt tokens.
    num_written = 0

    @property
    def is_watched(self) -> bool:
        """Whether it may end before vLLM ends it, and so needs each step's output and not only the last."""
        return False

    @abstractmethod
    def take(self, output: Output) -> bool:
        """Process an output, and return whether the call is complete. Raise RowError if it can never complete."""

    def can_retry(self) -> bool:
        """Return whether to start the call again, after it ended unfinished. This may change its settings."""
        return False


class Write(Call):
    """Generates a reply.

    Every token is passed to a Generation, so stopping, truncation and validation work as on batchrun's own engine.

    A "thought" is the reasoning that a model writes before its answer, which a grammar must not constrain. But vLLM
    applies a grammar from a call's first token. So the call starts without the grammar. When the thought ends, the call
    is restarted with the grammar, and with the thought appended to its prompt.
    """

    def __init__(self, prompt: Prompt, generation: Generation, max_length: int) -> None:
        """`max_length` is the most tokens that vLLM's KV cache can hold."""
        self._prompt_ids = prompt.token_ids
        self._max_length = max_length
        self.generation = generation
        settings = generation.settings
        self.reads = "likeliest" if settings.logprobs else None
        self.settings = {name: getattr(settings, name) for name in _PASSED_THROUGH_SETTINGS}
        self.settings.update(
            ignore_eos=True,  # vLLM's end-of-sequence tokens may differ from ours, which are passed below.
            stop_token_ids=sorted(generation.ends.union(settings.stop_token_ids)),
            logit_bias=dict(settings.logit_bias) or None,
            seed=int(generation.key[:_SEED_HEX_DIGITS], 16) if settings.temperature else None,
        )
        self._prepare(with_grammar=generation.thought is None)

    @property
    def has_filled_cache(self) -> bool:
        """Whether the prompt and the reply so far leave no room in vLLM's KV cache."""
        return len(self._prompt_ids) + len(self.generation.token_ids) >= self._max_length

    @property
    def is_watched(self) -> bool:
        return bool(self.generation.settings.stop or self._awaits_grammar)

    @property
    def _awaits_grammar(self) -> bool:
        """Whether a constraint waits for the end of a thought, when the call restarts with its grammar."""
        return self.generation.constraint is not None and "grammar" not in self.settings

    def take(self, output: Output) -> bool:
        generation = self.generation
        num_logprobs = generation.settings.logprobs
        thought = generation.thought if self._awaits_grammar else None
        for position, token in enumerate(output.token_ids):
            # `may_open` means that the tokens so far have not shown whether the reply starts with a thought.
            if thought and thought.may_open and token not in (thought.opening_token, *thought.only_tokens):
                # The model is answering without thinking. Drop this token, so that it is redrawn under the grammar.
                return self._restart(thought)
            self._append(token)
            if num_logprobs is not None:
                self._record_logprobs(token, output.logprobs[position], num_logprobs)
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

    def _record_logprobs(self, token: int, logprobs: Logprobs, num_likeliest: int) -> None:
        """Append to the generation's flat list: this token's logprob, the top token ids, and then their logprobs."""
        likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:num_likeliest]
        likeliest_logprobs = [logprobs[candidate] for candidate in likeliest]
        self.generation.logprobs += [logprobs[token], *likeliest, *likeliest_logprobs]

    def _restart(self, thought: Thought) -> bool:
        """Append any forced tokens, and prepare the call for a restart. Return whether they ended the generation.

        `thought.only_tokens` lists the tokens allowed next, such as a closing marker. It is empty if any is allowed.
        """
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
        """Set the tokens and settings with which the call starts, from what has been generated so far."""
        generation = self.generation
        self.num_written = len(generation.token_ids)
        self.token_ids = self._prompt_ids + generation.token_ids
        room = self._max_length - len(self.token_ids)
        self.settings["max_tokens"] = min(generation.max_tokens - self.num_written, room)
        if generation.constraint and with_grammar:
            field = "regex" if generation.settings.regex else "json_schema"
            self.settings["grammar"] = _lark_grammar(field, getattr(generation.settings, field))


def _lark_grammar(field: str, source: str) -> str:
    """Return the grammar that our own engine would follow, in the syntax that vLLM takes."""
    (grammar,) = json.loads(grammar_for(field, source))["grammars"]
    return grammar["lark_grammar"] or f"start: %json {json.dumps(grammar['json_schema'])}"


class Choose(Call):
    """Reads the log-probabilities of up to MOST_CHOSEN candidates for the token that follows a prompt."""

    reads = "chosen"
    # The results, once `take` has returned True.
    likeliest_token: int
    logprobs: Logprobs

    def __init__(self, token_ids: list[int], chosen: list[int]) -> None:
        self.token_ids = token_ids
        self.settings = _ONE_TOKEN | {"logprob_token_ids": chosen}

    def take(self, output: Output) -> bool:
        if not output.token_ids:
            return False
        self.likeliest_token = output.token_ids[0]
        self.logprobs = output.logprobs[0]
        return True


class Score(Call):
    """Reads the log-probability of each of `prompt.scored_ids`."""

    scores: list[TokenScore]  # The result, once `take` has returned True.

    def __init__(self, prompt: Prompt) -> None:
        # The prompt already ends with all but the last scored token. vLLM scores only tokens that are in its prompt.
        self.token_ids = prompt.token_ids + prompt.scored_ids[-1:]
        self._scored_ids = prompt.scored_ids
        # By default, `prompt_logprobs` bypasses the prefix cache, so vLLM would recompute the prompt for every option.
        num_likeliest = max(prompt.num_likeliest or 0, 1)  # The likeliest token shows whether a scored one is greedy.
        self.settings = _ONE_TOKEN | {"prompt_logprobs": num_likeliest, "skip_reading_prefix_cache": False}

    def take(self, output: Output) -> bool:
        num_scored = len(self._scored_ids)
        positions = output.prompt_logprobs[-num_scored:]
        # The first scored token's log-probability comes from the token before it, which must not have been cached.
        was_computed = output.num_cached < len(self.token_ids) - num_scored
        if not was_computed or len(positions) < num_scored:
            return False
        scored = list(zip(self._scored_ids, positions, strict=True))
        if not all(token in logprobs for token, logprobs in scored):
            return False
        self.scores = []
        for (token, logprobs), ranks in zip(scored, output.prompt_ranks[-num_scored:], strict=True):
            # As in greedy decoding, the lowest id wins a tie.
            top_ids = sorted(logprobs, key=lambda candidate: (-logprobs[candidate], candidate))
            top_logprobs = [logprobs[candidate] for candidate in top_ids]
            self.scores.append(TokenScore(logprobs[token], top_ids[0] == token, ranks[token], top_ids, top_logprobs))
        return True

    def can_retry(self) -> bool:
        """Try once more, without the prefix cache."""
        has_tried = self.settings["skip_reading_prefix_cache"]
        self.settings["skip_reading_prefix_cache"] = True
        return not has_tried


def reading_calls(prompt: Prompt) -> list[Call]:
    """Return the calls that read a prompt's scored tokens, or its candidates for the next token."""
    if prompt.scored_ids:
        return [Score(prompt)]
    choice_ids = prompt.choice_token_ids or []
    starts = range(0, len(choice_ids), MOST_CHOSEN)
    return [Choose(prompt.token_ids, choice_ids[start : start + MOST_CHOSEN]) for start in starts]


def reading_of(prompt: Prompt, calls: list[Any]) -> Reading:
    """Return the result of a prompt's finished `reading_calls`.

    The Reading's `logits` are really log-probabilities, since vLLM cannot return raw logits alongside them.
    """
    if prompt.scored_ids:
        return Reading.of_scored_tokens(calls[0].scores)
    choice_ids = prompt.choice_token_ids or []
    logprobs = [calls[index // MOST_CHOSEN].logprobs[token] for index, token in enumerate(choice_ids)]
    # `mass` is the total probability of the choices. Rounding could push it above 1, and a NaN is reported later.
    with np.errstate(invalid="ignore"):
        mass = min(math.exp(np.logaddexp.reduce(logprobs)), 1.0)
    top_is_choice = calls[0].likeliest_token in choice_ids
    return Reading(logprobs, mass, top_is_choice)
