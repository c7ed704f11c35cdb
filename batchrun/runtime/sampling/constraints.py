"""Constrained decoding: keeps a generation within its JSON schema or regular expression.

llguidance does the matching. `Constraints` compiles each schema or pattern once, a `Constraint` follows one generation
through it, and `allowed_tokens` gives the sampler the masks for a batch. llguidance is imported only when needed.
"""

import json
import re
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import Metaspace

from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.grammars import grammar_for
from batchrun.core.schemas.validation import checked
from batchrun.core.settings.table import Settings
from batchrun.runtime.prompts.renderer import Renderer

_TRIAL_TOKENS = 64  # The number of random tokens with which `Constraints.try_out` tests a constraint.
_CACHED_GRAMMARS = 64
_BITS_PER_BYTE = 8
# The phrases in llguidance's error messages which mean that a grammar exceeds one of its limits.
_TOO_LARGE = re.compile("too many|too big|too complex|too large|fuel|limit|; max is", re.IGNORECASE)

# Matches a JSON string, which may be unfinished, as its one group, or else a space between strings.
_STRING_OR_SPACE = re.compile(r'("(?:\\.|[^"\\])*"?)| ')


class Constraint:
    """Tracks one generation's progress through its JSON schema or regular expression (its "pattern")."""

    def __init__(self, field: str, source: str, matcher: Any, tokenizer: Any) -> None:
        """`field` is the name of the setting, "regex" or "json_schema", and `source` is its value.

        `matcher` is shared between generations, so it is never advanced. This constraint advances its own copy.
        """
        self._field = field
        self._source = source
        self._at_start = matcher
        self.tokenizer = tokenizer
        self.matcher = matcher.deep_copy()

    @property
    def is_pattern(self) -> bool:
        return self._field == "regex"

    @property
    def is_complete(self) -> bool:
        """Whether the output so far is valid, and nothing can follow it."""
        return self.matcher.is_stopped() and self.matcher.is_accepting()

    def forced_token(self) -> int | None:
        """Return the next token if it is the only one that is allowed, as within a property's name."""
        if self.is_complete:
            eos_tokens = self.tokenizer.eos_tokens
            return eos_tokens[0] if len(eos_tokens) == 1 else None
        forced_tokens = self.matcher.compute_ff_tokens()
        return forced_tokens[0] if forced_tokens else None

    def accept(self, token: int) -> RowError | None:
        """Advance by a token. Return an error if the constraint can no longer be followed."""
        if not self.matcher.is_error() and self.matcher.consume_token(token):
            return None
        return _matcher_error(self._field, self.matcher.get_error())

    def walk(self, count: int) -> RowError | None:
        """Advance by up to `count` allowed tokens, chosen uniformly at random. Return the first error, if any."""
        rng = np.random.default_rng(0)
        for _ in range(count):
            logit_bias = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)
            allowed = np.flatnonzero(logit_bias)  # llguidance gives 0 for a forbidden token.
            if self.is_complete and not self.matcher.is_error():
                break
            # If no token is allowed, feed token 0, so that `accept` reports the matcher's error.
            token = int(rng.choice(allowed)) if len(allowed) else 0
            error = self.accept(token)
            if error:
                return error
        return None

    def unfinished(self, cause: str) -> RowError:
        """Return the error for an output that ended before it satisfied the constraint."""
        return RowError(ErrorCode.CONSTRAINT_FAILED, self._field, f"the answer is not complete, since {cause}")

    def answer(self, token_ids: list[int]) -> str | RowError:
        """Return the text of a finished output, or an error if it violates the schema.

        The grammar lets through some outputs that the schema does not, such as the date 2023-02-29.
        """
        if self.is_pattern:
            return self.text(token_ids)
        text, violation = checked(self._source, self.text(token_ids))
        if violation is None:
            return text
        remedy = "sample at a temperature above 0, with a new seed"
        problem = f"the model's answer breaks it ({one_line(Exception(violation))}); {remedy}"
        return RowError(ErrorCode.CONSTRAINT_FAILED, self._field, problem)

    def text(self, token_ids: list[int]) -> str:
        """Decode the bytes that llguidance matched, since the model's own decoder may drop a leading space.

        JSON is made compact.
        """
        text = self.tokenizer.decode_str(token_ids)
        return text if self.is_pattern else _STRING_OR_SPACE.sub(r"\1", text)


class Constraints:
    """Makes the constraints for one model's tokenizer, and caches the most recently used grammars."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._vocab_size = renderer.config.vocab_size
        self._cached_compile = lru_cache(maxsize=_CACHED_GRAMMARS)(self._compile)
        self._trial_errors: dict[object, RowError | None] = {}  # The results of `try_out`, by (regex, json_schema).

    def new(self, settings: Settings) -> Constraint | None:
        """Return a fresh constraint for one generation, or None if its settings have no schema or pattern."""
        if settings.regex:
            field = "regex"
            source = settings.regex
        elif settings.json_schema:
            field = "json_schema"
            source = settings.json_schema
        else:
            return None
        return Constraint(field, source, matcher=self._cached_compile(field, source), tokenizer=self._tokenizer)

    def try_out(self, settings: Settings) -> None:
        """Test the constraint on a short random output, and raise any RowError that occurs. This needs no model."""
        key = (settings.regex, settings.json_schema)
        if key not in self._trial_errors:
            num_tokens = _TRIAL_TOKENS
            if isinstance(settings.max_tokens, int):
                num_tokens = min(settings.max_tokens, _TRIAL_TOKENS)
            constraint = self.new(settings)
            self._trial_errors[key] = constraint.walk(num_tokens) if constraint else None
        error = self._trial_errors[key]
        if error:
            raise error

    def _compile(self, field: str, source: str) -> Any:
        """Return a matcher at the start of this schema or pattern, or raise a RowError."""
        from llguidance import LLMatcher

        if isinstance(self._tokenizer, str):  # A string is the reason why llguidance cannot use the tokenizer.
            raise RowError(ErrorCode.UNSUPPORTED, field, f"this tokenizer cannot be constrained ({self._tokenizer})")
        matcher = LLMatcher(self._tokenizer, grammar_for(field, source), log_level=0)
        if matcher.is_error():
            raise _matcher_error(field, matcher.get_error())
        return matcher

    @cached_property
    def _tokenizer(self) -> Any:
        """The model's tokenizer as an LLTokenizer, or a string that says why it cannot be converted."""
        from llguidance import LLTokenizer

        eos_token_ids = sorted(token for token in self._renderer.eos_token_ids if token < self._vocab_size)
        if not eos_token_ids:
            return "it has no EOS token"
        try:
            tokenizer = self._renderer.tokenizer
            # The model may have more logits than the tokenizer has tokens, or fewer. The masks must cover both.
            vocab_size = max(self._vocab_size, tokenizer.get_vocab_size())
            return LLTokenizer(_json_with_supported_decoder(tokenizer), vocab_size, eos_token_ids)
        except ValueError as error:
            return one_line(error)


def allowed_tokens(constraints: list[Constraint], also_allowed: list[int | None]) -> np.ndarray:
    """Return the bits [constraints, words] of the tokens that may come next. Rows are computed in parallel.

    `also_allowed` has one entry per constraint: an extra token to allow, such as <think>, or None.
    """
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    bitmask = allocate_token_bitmask(len(constraints), constraints[0].tokenizer.vocab_size)
    matchers_and_rows = [(constraint.matcher, row) for row, constraint in enumerate(constraints)]
    fill_next_token_bitmask_par(_executor(), matchers_and_rows, bitmask)

    mask_bytes = bitmask.view(np.uint8)
    for row, token in enumerate(also_allowed):
        if token is not None:
            byte, bit = divmod(token, _BITS_PER_BYTE)
            mask_bytes[row, byte] |= 1 << bit
    return bitmask


@cache
def _executor() -> Any:
    """Return the process's pool of threads for computing masks."""
    from llguidance import LLExecutor

    return LLExecutor(torch.get_num_threads())


def _json_with_supported_decoder(tokenizer: Tokenizer) -> str:
    """Return a tokenizer.json. A Metaspace decoder becomes Replace and ByteFallback, which llguidance supports."""
    if not isinstance(tokenizer.decoder, Metaspace):
        return tokenizer.to_str()
    description = json.loads(tokenizer.to_str())
    restore_spaces = {"type": "Replace", "pattern": {"String": tokenizer.decoder.replacement}, "content": " "}
    description["decoder"] = {"type": "Sequence", "decoders": [restore_spaces, {"type": "ByteFallback"}]}
    return json.dumps(description)


def _matcher_error(field: str, message: str) -> RowError:
    """Turn an llguidance error message into a RowError that tells the user what to do."""
    first_line, _, _ = message.partition("\n")
    cause = one_line(Exception(first_line))  # `one_line` takes an exception, not a string.
    if "NoExtension" in cause:
        problem = "no text can satisfy it, as when a $ref leads only back to itself; fix it"
    elif _TOO_LARGE.search(cause):
        problem = "it is too large to be followed; give it fewer properties, alternatives or repetitions"
    else:
        problem = f"it could not be followed ({cause}); simplify it"
    return RowError(ErrorCode.CONSTRAINT_FAILED, field, problem)
