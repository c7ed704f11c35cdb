"""Checks that a prompt fits the model's context length and vocabulary. Each check raises RowError on failure."""

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.runtime.prompts.control_tokens import PIECE_CHARACTERS, Tokenize, in_pieces

# With a sliding window, a prompt may be longer than the model's context, up to this many tokens.
_MAX_TOKENS_WITH_WINDOW = 1 << 20
# Tokenising a text in pieces can give more tokens than tokenising it whole. This is the allowance for each piece.
_TOKENS_PER_CUT = 8


def refuse_huge(text: str, query: Query, tokenize: Tokenize, max_length: int) -> None:
    """Refuse a text that is far too long. It is tokenised in pieces, since doing so at once takes too much memory."""
    max_tokens = max(max_length, _MAX_TOKENS_WITH_WINDOW) if query.settings.window else max_length
    if len(text) <= max(PIECE_CHARACTERS, max_tokens):
        return  # It is short enough to tokenise whole, and `check_length` checks the result.
    num_tokens = 0
    for _, tokens in in_pieces(tokenize, text):
        num_tokens += len(tokens.ids) - _TOKENS_PER_CUT
        if num_tokens > max_tokens:
            problem = f"its {len(text):,} characters exceed the maximum length of {max_tokens} tokens; shorten the text"
            raise RowError(ErrorCode.TOO_LONG, query.input_field, problem + _chunking_hint(query))


def check_length(query: Query, prompt_length: int, added_tokens: int, max_tokens: int, max_length: int) -> None:
    """Check that the prompt is not empty, and that it leaves room for `added_tokens` more within `max_length`.

    `max_tokens` is the reply's token limit. It is only used in the error message.
    """
    if prompt_length == 0:
        raise RowError(ErrorCode.BAD_FIELD, query.input_field, "it encodes to no tokens; give some text")
    needed = prompt_length + added_tokens
    if query.settings.window:  # With a sliding window, the model only ever sees the last `window` tokens.
        needed = min(needed, query.settings.window)
    if needed <= max_length:
        return

    subject = f"the prompt's {prompt_length} tokens"
    has_explicit_limit = isinstance(query.settings.max_tokens, int)  # Otherwise it is None or "all".
    if query.generates and not has_explicit_limit:
        subject += " and a reply"
    elif added_tokens > 0:
        subject += f" plus max_tokens {max_tokens}"
    remedy = "shorten the text"
    if prompt_length < max_length:
        remedy += " or lower max_tokens"
    if query.examples:
        remedy += ", or show fewer examples"
    remedy += _chunking_hint(query)
    problem = f"{subject} exceed the maximum length of {max_length}; {remedy}"
    raise RowError(ErrorCode.TOO_LONG, query.input_field, problem)


def check_vocabulary(query: Query, token_ids: list[int], vocab_size: int) -> None:
    """Check that the ids in `token_ids`, `stop_token_ids` and `logit_bias` are all in the model's vocabulary."""
    rule = f"ids must be below {vocab_size}"
    if max(query.settings.stop_token_ids, default=0) >= vocab_size:
        raise RowError(ErrorCode.BAD_FIELD, "stop_token_ids", rule)
    if any(token >= vocab_size for token, _ in query.settings.logit_bias):
        raise RowError(ErrorCode.BAD_FIELD, "logit_bias", rule)
    largest = max(token_ids)
    if largest >= vocab_size:
        problem = f"token id {largest} is outside the model's vocabulary; {rule}"
        raise RowError(ErrorCode.BAD_FIELD, query.input_field, problem)


def _chunking_hint(query: Query) -> str:
    """Return a hint to append to an error message, if the document could be read in chunks and --long is not set."""
    # A query with a `primitive` is a typed request, which has a fixed prompt.
    can_be_chunked = query.document and not query.primitive
    return ", or give --long chunks" if can_be_chunked and query.settings.long == "error" else ""
