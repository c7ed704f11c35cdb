"""Finds the token that each option's letter would be, right after a prompt."""

from functools import lru_cache

from batchrun.runtime.prompts.control_tokens import Tokenize, Tokens
from batchrun.values import LETTERS

_CONTEXT_TOKENS = 8


def letters_after(tokenize: Tokenize, text: str, tokens: Tokens, lead: str, count: int) -> list[int] | None:
    """None unless each letter, after `lead`, adds one token of its own and leaves the text's as they are."""
    ids, spans = tokens
    found = _continuations(tokenize, text[spans[-_CONTEXT_TOKENS:][0][0] :] if spans else "", lead, count)
    return found[1] if found and found[0] == ids[-1:] else None


@lru_cache(maxsize=4096)
def _continuations(tokenize: Tokenize, ending: str, lead: str, count: int) -> tuple[list[int], list[int]] | None:
    """The ending's last id, and the one id that each letter adds. None if a letter does anything else."""
    before = tokenize(ending)[0]
    extended = [tokenize(ending + lead + letter)[0] for letter in LETTERS[:count]]
    if any(not ids or ids[:-1] != before for ids in extended) or len({ids[-1] for ids in extended}) < count:
        return None
    return before[-1:], [ids[-1] for ids in extended]
