"""Keeps control-token text in a user's data from acting as control tokens.

A control token is one that gives a chat its structure, such as <|im_end|>. If a document happens to hold that text, the
model must read it as ordinary characters. The renderer ensures this with `ControlTokens`.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

PIECE_CHARACTERS = 1 << 18  # The most characters that `in_pieces` tokenises at once.
_CUT_SEARCH_CHARACTERS = 1000  # How far back from a piece's end we look for a space to cut at.
_NEVER_MATCHES = "(?!)"  # The pattern to use when there are no control tokens. An empty one would match everywhere.


class Tokens(NamedTuple):
    """A tokenised text."""

    ids: list[int]
    spans: list[tuple[int, int]]  # The range of characters that each token covers.


Tokenize = Callable[[str], Tokens]


def in_pieces(tokenize: Tokenize, text: str) -> Iterator[tuple[int, Tokens]]:
    """Tokenise a long text a piece at a time, and yield where each piece starts, with its tokens.

    This limits memory use: a tokenizer needs over a hundred bytes for each character that it is given at once.
    """
    start = 0
    while start < len(text):
        end = start + PIECE_CHARACTERS
        if end < len(text):
            earliest_end = end - _CUT_SEARCH_CHARACTERS
            last_space = text.rfind(" ", earliest_end, end)  # It is -1 if there is none.
            end = max(last_space, earliest_end)
        yield start, tokenize(text[start:end])
        start = end


class ControlTokens:
    """Distinguishes a chat template's control tokens from the same text in the user's data.

    Each control token has a "marker", a random string that no data contains. They are used in three steps:

    1. Before the template is applied, `hide` replaces control-token text in the data with markers.
    2. Afterwards, `exchange` swaps the two: real control tokens become markers, and the data gets its text back.
    3. `tokenize_exchanged` uses a tokenizer in which only the markers act as control tokens. Each marker treats the
       white space around it as its control token would.
    """

    def __init__(self, tokenizer: Tokenizer, template: str = "", separators: str = "") -> None:
        """`template` is the chat template's source, and `separators` is the text that it writes between messages."""
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        # The special tokens, which decoding leaves out.
        self.by_id = {token_id: token for token_id, token in added.items() if token.special}
        # All control tokens: the special tokens, plus any other added tokens that give a chat its structure.
        self._structural = {
            token_id: token
            for token_id, token in added.items()
            if token.special or _is_structure(token.content, template, separators)
        }
        self.structural_ids = frozenset(self._structural)

        nonce = secrets.token_hex(8)  # Markers are random, so that the user's data cannot contain one.
        self._marker_of = {token.content: f"<{nonce}-{token_id}>" for token_id, token in self._structural.items()}
        self._text_of = {marker: text for text, marker in self._marker_of.items()}
        # A regex takes the first alternative that matches, and one token may be a prefix of another.
        longest_first = sorted(self._marker_of, key=len, reverse=True)
        any_control_text = "|".join(map(re.escape, longest_first))
        self._control_pattern = re.compile(any_control_text or _NEVER_MATCHES)
        self._marker_pattern = re.compile(rf"<{nonce}-\d+>")
        self._either_pattern = re.compile(f"{self._marker_pattern.pattern}|{self._control_pattern.pattern}")

    def hide(self, text: str) -> str:
        """Return the text with a marker in the place of each control token's text."""
        return self._control_pattern.sub(lambda match: self._marker_of[match[0]], text)

    def reveal(self, text: str) -> str:
        """Undo `hide`."""
        return self._marker_pattern.sub(lambda match: self._text_of[match[0]], text)

    def exchange(self, text: str) -> str:
        """Replace each marker with its control token's text, and each control token's text with its marker."""
        return self._either_pattern.sub(lambda match: self._text_of.get(match[0]) or self._marker_of[match[0]], text)

    def tokenize(self, text: str) -> Tokens:
        """Tokenise a text in which every control token is real. No BOS or EOS is added."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return Tokens(encoding.ids, encoding.offsets)

    def tokenize_exchanged(self, text: str) -> Tokens:
        """Tokenise the result of `exchange`, in which only markers are control tokens."""
        tokenizer, real_ids = self._marker_tokenizer
        encoding = tokenizer.encode(text, add_special_tokens=False)
        token_ids = [real_ids.get(token_id, token_id) for token_id in encoding.ids]
        return Tokens(token_ids, encoding.offsets)

    @cached_property
    def _marker_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy of the tokenizer that reads control tokens as text, and the real id for each of its markers' ids."""
        definition = json.loads(self._tokenizer.to_str())
        for token in definition["added_tokens"]:
            # `encode_special_tokens` makes a token read as plain text, but it applies only to special tokens.
            token["special"] = token["id"] in self._structural
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        tokenizer.encode_special_tokens = True

        markers = {token_id: self._marker_of[token.content] for token_id, token in self._structural.items()}
        marker_tokens = [
            AddedToken(markers[token_id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
            for token_id, token in self._structural.items()
        ]
        tokenizer.add_tokens(marker_tokens)
        vocabulary = tokenizer.get_vocab()
        real_ids = {vocabulary[marker]: token_id for token_id, marker in markers.items()}
        return tokenizer, real_ids


def _is_structure(content: str, template: str, separators: str) -> bool:
    """Return whether an added token is a control token even though it is not marked special.

    DeepSeek's token for the user's turn is one. Words and white space are ordinary text, even if the template has them.
    """
    stripped = content.strip()
    is_word = stripped[:1].isalnum() and stripped[-1:].isalnum()
    is_blank_or_one_ascii_character = len(stripped) < 2 and stripped.isascii()
    if is_word or is_blank_or_one_ascii_character:
        return False
    # A token without letters could match Jinja's own syntax, so finding it in the template's source proves nothing.
    has_letters = any(character.isalpha() for character in stripped)
    return content in separators or (has_letters and content in template)
