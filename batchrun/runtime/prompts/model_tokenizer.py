"""Wraps a model's tokenizer and the reply format of its chat template. This is the base class of `Renderer`.

A "thought" is a model's reasoning before its answer, and its "markers" enclose it, like <think> and </think>.
"""

from functools import cache

from batchrun.core.values import LETTERS
from batchrun.runtime.prompts.control_tokens import ControlTokens
from batchrun.runtime.prompts.reply_shape import ReplyShape
from batchrun.runtime.prompts.tokenizer_files import LoadedTokenizer

# SentencePiece adds or drops a space at the start of a text. To avoid that for a fragment from the middle of a text, we
# prepend this anchor before encoding or decoding, and strip it from the result.
_ANCHOR = "a"


class ModelTokenizer:
    """Converts between text and token ids, for whole texts and for the fragments of a reply."""

    def __init__(self, loaded: LoadedTokenizer) -> None:
        self.tokenizer = loaded.backend
        self.has_tokenizer = loaded.absence is None  # If False, `self.tokenizer` is an empty stand-in.
        self.eos_token_ids = loaded.ends

        # `shape` is what the chat template writes around a reply. Both attributes are None if there is no template.
        # `markers` is also None if the model has no thought markers.
        self.shape = _reply_shape(loaded)
        self.markers = self.shape.markers if self.shape else None
        self.control = ControlTokens(
            self.tokenizer,
            template=loaded.chat.source if loaded.chat else "",
            separators=self.shape.separators if self.shape else "",
        )

        self._anchor_ids = self.control.tokenize(_ANCHOR).ids
        self._anchor_text = self.decode(self._anchor_ids)
        self.spelling = cache(self._spelling)  # Maps a token id to its text.
        self.marker_tokens = cache(self.tokens_of)  # For texts that recur, such as a thought's markers.
        # The token id of each letter from A to Z, without a leading space. It is None if a letter takes several tokens.
        self.bare_letter_ids = [self._single_token(letter) for letter in LETTERS]

    def decode(self, token_ids: list[int], keep_special: bool = False) -> str:
        """Decode tokens as the start of a text, where the tokenizer may drop a leading space."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=not keep_special)

    def decode_after(self, token_ids: list[int], keep_special: bool = False) -> str:
        """Decode tokens as the continuation of a text, which keeps any leading space."""
        text = self.decode(self._anchor_ids + token_ids, keep_special)
        if text.startswith(self._anchor_text):
            return text.removeprefix(self._anchor_text)
        # If the anchor is a byte token, and the byte tokens after it are invalid UTF-8, the decoder garbles them all.
        return self.decode(token_ids, keep_special)

    def tokens_of(self, text: str) -> list[int]:
        """Tokenise a text as the continuation of another, so that the tokenizer adds no leading space."""
        token_ids = self.control.tokenize(_ANCHOR + text).ids
        anchor_length = len(self._anchor_ids)
        if token_ids[:anchor_length] == self._anchor_ids:
            return token_ids[anchor_length:]
        return self.control.tokenize(text).ids  # The anchor merged with the text, so it cannot be stripped.

    def _spelling(self, token: int) -> str:
        return self.decode_after([token], keep_special=True)

    def _single_token(self, text: str) -> int | None:
        token_ids = self.control.tokenize(text).ids
        return token_ids[0] if len(token_ids) == 1 else None

    def _added_special_tokens(self) -> tuple[list[int], list[int]]:
        """Return the tokens that the tokenizer itself puts before a text, such as BOS, and those after it."""
        encoding = self.tokenizer.encode(_ANCHOR, add_special_tokens=True)
        text_positions = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        if not text_positions:
            return encoding.ids, []
        text_start = text_positions[0]
        text_end = text_positions[-1] + 1
        return encoding.ids[:text_start], encoding.ids[text_end:]

    def _text_after_answer(self) -> str:
        """Return the text between an answer and its end token, such as [END FINAL RESPONSE], without special tokens."""
        if self.shape is None:
            return ""
        closing = self.shape.before_end
        if self.markers and self.markers.after_answer:
            closing = self.markers.after_answer
        return self.decode(self.tokens_of(closing)).strip()


def _reply_shape(loaded: LoadedTokenizer) -> ReplyShape | None:
    """Return what the chat template puts around a reply, or None if there is no template."""
    if loaded.chat is None:
        return None
    tokenizer = loaded.backend
    end_texts = [tokenizer.id_to_token(token) for token in loaded.ends | loaded.chat_ends]
    return ReplyShape(
        loaded.chat,
        has_token=lambda text: tokenizer.token_to_id(text) is not None,
        end_texts=[text for text in end_texts if text],
    )
