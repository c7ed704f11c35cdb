"""Keeps control-token text in a user's data from acting as control tokens."""

import json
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

    def __init__(self, tokenizer: Tokenizer, template: str = "", separators: str = "") -> None:
        """`separators` is what the chat template, whose source is `template`, writes between messages."""
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.by_id = {id_: token for id_, token in added.items() if token.special}  # Decoding leaves these out.
        self._structural = {
            id_: token
            for id_, token in added.items()
            if token.special or _is_structure(token.content, template, separators)
        }
        self.structural_ids = frozenset(self._structural)
        nonce = secrets.token_hex(8)
        self._markers = {token.content: f"<{nonce}-{id_}>" for id_, token in self._structural.items()}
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
        described = json.loads(self._tokenizer.to_str())
        for token in described["added_tokens"]:
            token["special"] = token["id"] in self._structural  # Only special tokens can be read as text.
        tokenizer = Tokenizer.from_str(json.dumps(described))
        tokenizer.encode_special_tokens = True
        markers = {id_: self._markers[token.content] for id_, token in self._structural.items()}
        tokenizer.add_tokens(
            [
                AddedToken(markers[id_], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for id_, token in self._structural.items()
            ]
        )
        new_ids = tokenizer.get_vocab()
        return tokenizer, {new_ids[marker]: id_ for id_, marker in markers.items()}


def _is_structure(content: str, template: str, separators: str) -> bool:
    """Return whether an added token that is not marked special, like DeepSeek's token for the user, shapes a chat.

    Runs of white space and words are ordinary text, wherever a template has them.
    """
    core = content.strip()
    is_word = core[:1].isalnum() and core[-1:].isalnum()
    if is_word or (len(core) < 2 and core.isascii()):
        return False
    # Mere punctuation in the source may be Jinja's own.
    has_letters = any(character.isalpha() for character in core)
    return content in separators or (has_letters and content in template)
