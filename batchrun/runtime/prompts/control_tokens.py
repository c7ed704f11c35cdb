"""Keeps control-token text in a user's data from acting as control tokens."""

import re
import secrets
from collections.abc import Callable, Iterator
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

# Token ids, and the range of characters that each one covers.
Tokens = tuple[list[int], list[tuple[int, int]]]
Tokenize = Callable[[str], Tokens]


PIECE_CHARACTERS = 1 << 18


def in_pieces(tokenize: Tokenize, text: str) -> Iterator[tuple[int, Tokens]]:
    """Each with where it starts. A tokenizer takes over a hundred bytes for each character that it is given at once."""
    start = 0
    while start < len(text):
        end = start + PIECE_CHARACTERS
        end = max(text.rfind(" ", end - 1000, end), end - 1000) if end < len(text) else end
        yield start, tokenize(text[start:end])
        start = end


class ControlTokens:
    """Tells a template's control tokens from look-alikes in the text that went into it.

    `hide` turns the look-alikes into markers before the template is applied. `exchange` then swaps the two sides:
    real control tokens become markers and look-alikes become text again. `tokenize_exchanged` reads that with a
    tokenizer in which only the markers are special, so white space around them is treated as it normally is.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.by_id = {id_: token for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        nonce = secrets.token_hex(8)
        self._markers = {token.content: f"<{nonce}-{id_}>" for id_, token in self.by_id.items()}
        self._texts = {marker: text for text, marker in self._markers.items()}
        longest_first = "|".join(map(re.escape, sorted(self._markers, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(longest_first)
        self._marker = re.compile(rf"<{nonce}-\d+>")
        self._either = re.compile(f"{self._marker.pattern}|{longest_first}")

    def hide(self, text: str) -> str:
        return self._control.sub(lambda match: self._markers[match[0]], text)

    def reveal(self, text: str) -> str:
        return self._marker.sub(lambda match: self._texts[match[0]], text)

    def exchange(self, text: str) -> str:
        return self._either.sub(lambda match: self._texts.get(match[0]) or self._markers[match[0]], text)

    def tokenize(self, text: str) -> Tokens:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def tokenize_exchanged(self, text: str) -> Tokens:
        tokenizer, real_ids = self._marker_tokenizer
        encoding = tokenizer.encode(text, add_special_tokens=False)
        return [real_ids.get(id_, id_) for id_ in encoding.ids], encoding.offsets

    @cached_property
    def _marker_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        markers = {id_: self._markers[token.content] for id_, token in self.by_id.items()}
        tokenizer.add_tokens(
            [
                AddedToken(markers[id_], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for id_, token in self.by_id.items()
            ]
        )
        new_ids = tokenizer.get_vocab()
        return tokenizer, {new_ids[marker]: id_ for id_, marker in markers.items()}
