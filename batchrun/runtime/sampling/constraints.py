"""Keeps a generation within its JSON schema or regular expression."""

import json
import re
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.grammars import grammar_for
from batchrun.core.schemas.validation import checked
from batchrun.core.settings.table import Settings
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.transfers import upload

_TRIAL_TOKENS = 64


class Constraint:
    def __init__(self, field: str, source: str, matcher: Any, tokenizer: Any) -> None:
        """`matcher` is shared, and stays at its start."""
        self._field, self._source, self.tokenizer = field, source, tokenizer
        self._at_start = matcher
        self.matcher = matcher.deep_copy()

    def accept(self, token: int) -> RowError | None:
        """An error if the constraint can no longer be followed."""
        is_followed = not self.matcher.is_error() and self.matcher.consume_token(token)
        return None if is_followed else _failure(self._field, self.matcher.get_error())

    def walk(self, count: int) -> RowError | None:
        """Accepts up to so many tokens, drawn evenly from those that it allows."""
        chance = np.random.default_rng(0)
        for _ in range(count):
            allowed = np.flatnonzero(np.frombuffer(self.matcher.compute_logit_bias(), np.uint8))
            if self.is_complete and not self.matcher.is_error():
                break
            if error := self.accept(int(chance.choice(allowed)) if len(allowed) else 0):
                return error
        return None

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped() and self.matcher.is_accepting()

    @property
    def is_pattern(self) -> bool:
        return self._field == "regex"

    def unfinished(self, cause: str) -> RowError:
        return RowError(ErrorCode.CONSTRAINT_FAILED, self._field, f"the answer is not complete, since {cause}")

    def answer(self, token_ids: list[int]) -> str | RowError:
        """Return a whole output's text. The grammar lets through some that the schema does not, like 2023-02-29."""
        if self.is_pattern:
            return self.text(token_ids)
        text, violation = checked(self._source, self.text(token_ids))
        if violation is None:
            return text
        problem = f"the model's answer breaks it ({one_line(Exception(violation))}); sample again with another seed"
        return RowError(ErrorCode.CONSTRAINT_FAILED, self._field, problem)

    def text(self, token_ids: list[int]) -> str:
        """The very bytes that were matched. A tokenizer's own decoder may drop a leading space."""
        return self.tokenizer.decode_str(token_ids)


class Constraints:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._vocab_size = renderer, renderer.config.vocab_size
        self._compiled = lru_cache(maxsize=64)(self._compile)
        self._tried: dict[object, RowError | None] = {}

    def new(self, settings: Settings) -> Constraint | None:
        field, source = ("regex", settings.regex) if settings.regex else ("json_schema", settings.json_schema)
        return Constraint(field, source, self._compiled(field, source), self._tokenizer) if source else None

    def try_out(self, settings: Settings) -> None:
        """Raises the error that the first tokens of a random output meet."""
        key = settings.regex, settings.json_schema
        if key not in self._tried:
            constraint = self.new(settings)
            limit = settings.max_tokens if isinstance(settings.max_tokens, int) else _TRIAL_TOKENS
            self._tried[key] = constraint.walk(min(limit, _TRIAL_TOKENS)) if constraint else None
        if error := self._tried[key]:
            raise error

    def _compile(self, field: str, source: str) -> Any:
        from llguidance import LLMatcher

        if isinstance(self._tokenizer, str):
            raise RowError(ErrorCode.UNSUPPORTED, field, f"this tokenizer cannot be constrained ({self._tokenizer})")
        matcher = LLMatcher(self._tokenizer, grammar_for(field, source), log_level=0)
        if matcher.is_error():
            raise _failure(field, matcher.get_error())
        return matcher

    @cached_property
    def _tokenizer(self) -> Any:
        """Or why there is none."""
        from llguidance import LLTokenizer

        ends = sorted(token for token in self._renderer.eos_token_ids if token < self._vocab_size)
        if not ends:
            return "it has no EOS token"
        try:
            backend = self._renderer.tokenizer
            described = json.loads(backend.to_str())
            if (decoder := described["decoder"]) and decoder["type"] == "Metaspace":  # llguidance knows it only so.
                spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
                described["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
            return LLTokenizer(json.dumps(described), max(self._vocab_size, backend.get_vocab_size()), ends)
        except ValueError as error:
            return one_line(error)


def forbidden_tokens(
    constraints: list[Constraint], vocab_size: int, device: torch.device, others: list[int | None]
) -> Tensor:
    """[constraints, vocab_size]. `others` has a token that each also allows. The masks are computed side by side."""
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    words = allocate_token_bitmask(len(constraints), constraints[0].tokenizer.vocab_size)
    fill_next_token_bitmask_par(_executor(), [(each.matcher, row) for row, each in enumerate(constraints)], words)
    packed = words.view(np.uint8)
    for row, token in enumerate(others):
        if token is not None:
            packed[row, token // 8] |= 1 << token % 8
    bits = upload(packed, device, np.uint8)[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)
    return (bits & 1).flatten(1)[:, :vocab_size] == 0


@cache
def _executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor(torch.get_num_threads())


def _failure(field: str, cause: str) -> RowError:
    said = one_line(Exception(cause.partition("\n")[0]))
    if "NoExtension" in said:
        problem = "no text can satisfy it, as when a $ref leads only back to itself; mend it"
    elif re.search("too many|too big|too complex|too large|fuel|limit|; max is", said, re.IGNORECASE):
        problem = "it is too large to be followed; give it fewer properties, alternatives or repetitions"
    else:
        problem = f"it could not be followed ({said}); simplify it"
    return RowError(ErrorCode.CONSTRAINT_FAILED, field, problem)
