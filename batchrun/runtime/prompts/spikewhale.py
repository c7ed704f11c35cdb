"""Builds the SpikeWhale tokenizer with the tokenizers library.

SpikeWhale always takes the longest key of its vocabulary that fits. Here one regular expression splits a text in that
way, and each piece is then looked up as a whole word.
"""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

_ALWAYS_SPECIAL = ("<pad>", "<unk>", "<bos>", "<eos>")
_DEFAULT_MAX_KEY_LENGTH = 24

# Its keys spell bytes in Latin-1. The library's byte-level alphabet moves those that do not print to 256 and up.
_SOFT_HYPHEN = 0xAD
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {_SOFT_HYPHEN}
_MOVED_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_TO_ALPHABET = {byte: 256 + place for place, byte in enumerate(_MOVED_BYTES)}

Trie = dict[str, "Trie"]  # A node's children, by character.
_END_OF_KEY = ""  # A child that marks its parent as a whole key.


def spikewhale_tokenizer(definition: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer for the content of SpikeWhale's tokenizer.json. Raises ValueError for another algorithm."""
    vocabulary = definition["vocab"]
    max_key_length = definition.get("max_token_len") or _DEFAULT_MAX_KEY_LENGTH
    if definition.get("algorithm", "length-max") != "length-max":
        raise ValueError(f"its algorithm is {definition['algorithm']}, not length-max")

    listed_special = definition.get("special_tokens") or ()
    special = [key for key in dict.fromkeys([*listed_special, *_ALWAYS_SPECIAL]) if key in vocabulary]
    spellings = {key: key.translate(_TO_ALPHABET) for key in vocabulary.keys() - special if _is_latin_1(key)}
    token_ids = {spellings.get(key, key): token_id for key, token_id in vocabulary.items()}
    trie = _trie_of([spelling for spelling in spellings.values() if 0 < len(spelling) <= max_key_length])

    tokenizer = Tokenizer(models.WordLevel(token_ids, "<unk>"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    key_or_character = Regex(f"{_longest_match(trie)}|.")
    to_longest_keys = pre_tokenizers.Split(key_or_character, "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([to_bytes, to_longest_keys])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(key, special=True, normalized=False) for key in special])
    return tokenizer


def _is_latin_1(text: str) -> bool:
    return max(text, default="") <= "\xff"


def _trie_of(keys: list[str]) -> Trie:
    root: Trie = {}
    for key in keys:
        node = root
        for character in key:
            node = node.setdefault(character, {})
        node[_END_OF_KEY] = {}
    return root


def _longest_match(node: Trie) -> str:
    """Return a pattern for the longest key below the node. Going on is always tried before ending here."""
    branches = []
    for character, child in sorted(node.items()):
        if character != _END_OF_KEY:
            escaped = f"\\x{{{ord(character):x}}}"  # Such as \x{41} for A.
            branches.append(escaped + _longest_match(child))
    if not branches:
        return ""
    group = f"(?:{'|'.join(branches)})"
    return f"{group}?" if _END_OF_KEY in node else group
