"""Builds the tokenizer inside a GGUF file, so that it gives the ids that llama.cpp gives."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from batchrun.checkpoints.gguf_file import GgufCheckpoint
from batchrun.runtime.prompts.tekken import TEKKEN_PATTERN

# The values of tokenizer.ggml.token_type that matter here.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4

_SPACE = "▁"  # How SentencePiece writes a space.
_SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}

# A file names only one EOS token, which may not be the one that ends a turn. llama.cpp also stops at these tokens.
_END_TEXTS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_LLAMA3_PATTERN = "|".join([_CONTRACTIONS, _WORD, r"\p{N}{1,3}", _SYMBOLS, _WHITE_SPACE])
_QWEN2_PATTERN = "|".join([_CONTRACTIONS, _WORD, r"\p{N}", _SYMBOLS, _WHITE_SPACE])
# Qwen3.5 counts combining marks, such as accents, as letters.
_QWEN35_WORD = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
_QWEN35_SYMBOLS = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
_QWEN35_PATTERN = "|".join([_CONTRACTIONS, _QWEN35_WORD, r"\p{N}", _QWEN35_SYMBOLS, _WHITE_SPACE])
# GPT-4o, whose tokenizer Phi-4-mini has, also ends a word where a capital follows a small letter.
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4O_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}{_CONTRACTIONS}?"
    for letters in (f"{_CAPITAL}*{_SMALL}+", f"{_CAPITAL}+{_SMALL}*")
]
_GPT4O_PATTERN = "|".join([*_GPT4O_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITE_SPACE])


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level tokenizer splits text into words before BPE. A GGUF file stores only the scheme's name."""

    pattern: str | None = None  # Each match becomes a word.
    then_like_gpt2: bool = False  # Whether GPT-2's own pattern splits the words further.
    takes_whole_words: bool = False  # Whether a word that is in the vocabulary becomes one token, ignoring the merges.
    adds_bos: bool = False  # Whether to add BOS, if the file does not set add_bos_token.


_GPT2 = _Splitting(then_like_gpt2=True)
_SINGLE_DIGITS = _Splitting(r"\p{N}", then_like_gpt2=True)
_LLAMA3 = _Splitting(_LLAMA3_PATTERN, takes_whole_words=True, adds_bos=True)
_QWEN2 = _Splitting(_QWEN2_PATTERN)
_TEKKEN = _Splitting(TEKKEN_PATTERN, takes_whole_words=True, adds_bos=True)
# The keys are the values of tokenizer.ggml.pre.
_SPLITTINGS = {
    "gpt-2": _GPT2,
    "smollm": _SINGLE_DIGITS,
    "starcoder": _SINGLE_DIGITS,
    "refact": _SINGLE_DIGITS,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "smaug-bpe": _Splitting(_LLAMA3_PATTERN),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _Splitting(_QWEN35_PATTERN),
    "gpt-4o": _Splitting(_GPT4O_PATTERN),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
}


class _Vocabulary:
    """The tokenizer's part of the file's metadata."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._metadata = checkpoint.metadata
        self.kind = self.get("model")  # "llama" is SentencePiece, and "gpt2" is byte-level BPE.
        # As in llama.cpp, an empty token gets a placeholder text.
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(self.get("tokens", []))]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.types = self.get("token_type") or [_NORMAL] * len(self.tokens)

    def get(self, key: str, default: Any = None) -> Any:
        """Return the metadata's value for `tokenizer.ggml.KEY`."""
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def named_token(self, name: str) -> str | None:
        """Return the text of the token with a role such as `bos`, or None. An id outside the vocabulary is ignored."""
        default = _SENTENCEPIECE_DEFAULT_IDS.get(name) if self.kind == "llama" else None
        for index in (self.get(f"{name}_token_id"), default):
            if index is not None and 0 <= index < len(self.tokens):
                return self.tokens[index]
        return None


def gguf_tokenizer(checkpoint: GgufCheckpoint) -> Any:
    """Build a transformers tokenizer from the file. Raise ValueError if its kind is not supported."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = _Vocabulary(checkpoint)
    splitting = _SPLITTINGS.get(vocabulary.get("pre"))
    if vocabulary.kind in ("llama", "gemma4"):
        backend = _sentencepiece(vocabulary)
        adds_bos = True
    elif vocabulary.kind == "gpt2" and splitting:
        backend = _byte_level(vocabulary, splitting)
        adds_bos = splitting.adds_bos
    else:
        problem = f"GGUF's {vocabulary.kind} tokenizer {vocabulary.get('pre')} is not supported"
        raise ValueError(f"{problem}; give the original model as --tokenizer")
    model_name = str(checkpoint.metadata.get("general.name", ""))
    backend.add_tokens(_added_tokens(vocabulary, model_name))

    wrapper = PreTrainedTokenizerFast(tokenizer_object=backend)
    # These are only for the chat template. Passing them to the constructor would change how text is split.
    wrapper.bos_token = vocabulary.named_token("bos")
    wrapper.eos_token = vocabulary.named_token("eos")
    wrapper.unk_token = vocabulary.named_token("unknown")
    wrapper.pad_token = vocabulary.named_token("padding")
    wrapper.backend_tokenizer.post_processor = _bos_and_eos(vocabulary, adds_bos)
    return wrapper


def usual_ends(tokenizer: Tokenizer) -> set[int]:
    """Return the ids of the tokens that end a text in llama.cpp, whether or not the file names them."""
    added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    return {added[text] for text in (*_END_TEXTS, "</s>") if text in added}


def _sentencepiece(vocabulary: _Vocabulary) -> Tokenizer:
    """Return a BPE tokenizer that behaves like SentencePiece, and falls back to bytes for unknown characters."""
    unknown = vocabulary.named_token("unknown")
    is_scored = vocabulary.kind == "llama"  # Gemma 4 stores its merges instead.
    merges = _merges_by_score(vocabulary) if is_scored else _stored_merges(vocabulary)
    model = models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True)
    tokenizer = Tokenizer(model)
    normalising: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", is_scored):
        # Every stretch of text between control tokens gets a space, even one that already starts with a space.
        normalising.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalising)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """Derive BPE merges from SentencePiece's scores: every pair of tokens ("pieces") that forms a third, best first.

    When scores tie, llama.cpp merges the leftmost pair, so one piece keeps growing before the next one starts. Ranking
    the longer left piece first has the same effect. This matters for runs of spaces, whose pieces all have one score.
    """
    scores = vocabulary.get("scores") or [0.0] * len(vocabulary.tokens)
    pieces = {
        token: score
        for token, score, token_type in zip(vocabulary.tokens, scores, vocabulary.types, strict=False)
        if token_type in (_NORMAL, _USER_DEFINED)
    }
    merges = []
    for piece in pieces:
        for cut in range(1, len(piece)):
            if piece[:cut] in pieces and piece[cut:] in pieces:
                merges.append((piece[:cut], piece[cut:]))

    def priority(merge: tuple[str, str]) -> tuple[float, int]:
        left, right = merge
        return -pieces[left + right], -len(left)

    return sorted(merges, key=priority)


def _stored_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """Return the file's merges, without those whose inputs or result are not in the vocabulary."""
    merges = []
    for merge in vocabulary.get("merges", []):
        left, _, right = merge.partition(" ")
        if left in vocabulary.ids and right in vocabulary.ids and left + right in vocabulary.ids:
            merges.append((left, right))
    return merges


def _byte_level(vocabulary: _Vocabulary, splitting: _Splitting) -> Tokenizer:
    """Return a byte-level BPE tokenizer."""
    merges = _stored_merges(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=splitting.takes_whole_words))

    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.then_like_gpt2)]
    if splitting.pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if vocabulary.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _added_tokens(vocabulary: _Vocabulary, model_name: str) -> list[AddedToken]:
    """Return the control and user-defined tokens, which are matched whole before the rest of a text is split."""
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    added = []
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=False):
        is_control = token_type in (_CONTROL, _UNKNOWN) or token in _END_TEXTS
        if is_control or token_type == _USER_DEFINED:
            # Phi-3's tokens strip the white space after them. GGUF has no field for that, so check the model's name,
            # as llama.cpp does.
            strips_space_after = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=is_control, normalized=False, rstrip=strips_space_after))
    return added


def _bos_and_eos(vocabulary: _Vocabulary, adds_bos_by_default: bool) -> Any:
    """Return the post-processor that puts BOS before a raw prompt, and EOS after it, where the file asks for them."""
    template = ["$A"]  # The library's name for the text itself.
    special_tokens = []
    bos = vocabulary.named_token("bos")
    if bos and vocabulary.get("add_bos_token", adds_bos_by_default):
        template.insert(0, "BOS")
        special_tokens.append({"id": "BOS", "ids": [vocabulary.ids[bos]], "tokens": [bos]})
    eos = vocabulary.named_token("eos")
    if eos and vocabulary.get("add_eos_token", False):
        template.append("EOS")
        special_tokens.append({"id": "EOS", "ids": [vocabulary.ids[eos]], "tokens": [eos]})
    return processors.TemplateProcessing(single=template, special_tokens=special_tokens)
