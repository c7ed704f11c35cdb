"""The renderer's checks that a prompt fits the model's context and vocabulary. Each raises RowError if not."""

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.runtime.prompts.control_tokens import PIECE_CHARACTERS, Tokenize, in_pieces

# With a sliding window, a prompt may be longer than the model's context, up to this many tokens.
_MAX_TOKENS_WITH_WINDOW = 1 << 20
# The most extra tokens that cutting a text into pieces may add for each piece.
_TOKENS_PER_CUT = 8


def refuse_huge(text: str, query: Query, tokenize: Tokenize, max_length: int) -> None:
    """Refuse a text that is far too long, without the memory that tokenising all of it would take."""
    max_tokens = max(max_length, _MAX_TOKENS_WITH_WINDOW) if query.settings.window else max_length
    if len(text) <= max(PIECE_CHARACTERS, max_tokens):
        return
    num_tokens = 0
    for _, tokens in in_pieces(tokenize, text):
        num_tokens += len(tokens.ids) - _TOKENS_PER_CUT
        if num_tokens > max_tokens:
            problem = f"its {len(text):,} characters exceed the maximum length of {max_tokens} tokens; shorten the text"
            raise RowError(ErrorCode.TOO_LONG, query.input_field, problem + _chunking_hint(query))


def check_length(query: Query, prompt_length: int, added_tokens: int, max_tokens: int, max_length: int) -> None:
    """Check that the prompt has tokens, and that it leaves room for `added_tokens` more within `max_length`.

    `max_tokens` is the limit of its reply, which the message names.
    """
    if prompt_length == 0:
        raise RowError(ErrorCode.BAD_FIELD, query.input_field, "it encodes to no tokens; give some text")
    needed = prompt_length + added_tokens
    if query.settings.window:
        needed = min(needed, query.settings.window)
    if needed <= max_length:
        return

    subject = f"the prompt's {prompt_length} tokens"
    if query.generates and not isinstance(query.settings.max_tokens, int):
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
    """Check that the model has a logit for each of a prompt's tokens, and for each that the settings name."""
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
    """Return the end of a remedy that suggests cutting the document, if that is possible and not yet asked for."""
    may_be_cut = query.document and not query.primitive and query.settings.long == "error"
    return ", or give --long chunks" if may_be_cut else ""
