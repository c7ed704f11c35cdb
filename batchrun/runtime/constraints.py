"""Keeps a generation within its JSON schema or regular expression."""

import json
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchrun.errors import ErrorCode, RowError, one_line
from batchrun.grammars import grammar_for
from batchrun.requests import Settings
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.transfers import upload


class Constraint:
    def __init__(self, field: str, matcher: Any, tokenizer: Any) -> None:
        self._field, self._matcher, self._tokenizer = field, matcher, tokenizer

    def allowed(self) -> bytes:
        """One bit for each token."""
        return self._matcher.compute_bitmask()

    def accept(self, token: int) -> None:
        if self._matcher.is_error() or not self._matcher.consume_token(token):
            raise _failure(self._field, self._matcher.get_error())

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def text(self, token_ids: list[int]) -> str:
        """The very bytes that were matched. A tokenizer's own decoder may drop a leading space."""
        return self._tokenizer.decode_str(token_ids)


class Constraints:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._vocab_size = renderer, renderer.config.vocab_size
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def new(self, settings: Settings) -> Constraint | None:
        field, source = ("regex", settings.regex) if settings.regex else ("json_schema", settings.json_schema)
        return Constraint(field, self._compiled(field, source).deep_copy(), self._tokenizer) if source else None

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


def forbidden_tokens(constraints: list[Constraint], vocab_size: int, device: torch.device) -> Tensor:
    packed = np.stack([np.frombuffer(each.allowed(), np.uint8) for each in constraints])
    bits = upload(packed, device, np.uint8)[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)
    return (bits & 1).flatten(1)[:, :vocab_size] == 0


def _failure(field: str, cause: str) -> RowError:
    problem = f"it could not be followed ({one_line(Exception(cause.partition(chr(10))[0]))}); simplify it"
    return RowError(ErrorCode.CONSTRAINT_FAILED, field, problem)
