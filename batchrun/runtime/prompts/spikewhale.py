"""Builds SpikeWhale, a custom tokenizer of some checkpoints in torch.save files, using the tokenizers library.

SpikeWhale is greedy: at each position it takes the longest matching "key", which is the text of a vocabulary entry.
Here one regular expression, built from a trie of the keys, splits a text in that way. A WordLevel model then looks up
the id of each piece.
"""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

_ALWAYS_SPECIAL = ("<pad>", "<unk>", "<bos>", "<eos>")
_DEFAULT_MAX_KEY_LENGTH = 24

# SpikeWhale's keys write each byte as its Latin-1 character. The library's ByteLevel alphabet does the same for
# printable bytes, but maps the others to code points from 256 up. `_TO_BYTE_LEVEL` translates a key accordingly.
_SOFT_HYPHEN = 0xAD
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {_SOFT_HYPHEN}
_MOVED_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_TO_BYTE_LEVEL = {byte: 256 + place for place, byte in enumerate(_MOVED_BYTES)}

Trie = dict[str, "Trie"]  # A node maps each possible next character to a child node.
_END_OF_KEY = ""  # A node has this entry if the path to it spells a complete key.


def spikewhale_tokenizer(definition: dict[str, Any]) -> Tokenizer:
    """Return the tokenizer for the content of SpikeWhale's tokenizer.json. Raises ValueError for another algorithm."""
    vocabulary = definition["vocab"]
    max_key_length = definition.get("max_token_len") or _DEFAULT_MAX_KEY_LENGTH
    if definition.get("algorithm", "length-max") != "length-max":
        raise ValueError(f"its algorithm is {definition['algorithm']}, not length-max")

    listed_special = definition.get("special_tokens") or ()
    special = [key for key in dict.fromkeys([*listed_special, *_ALWAYS_SPECIAL]) if key in vocabulary]
    ordinary_keys = vocabulary.keys() - special
    # A key with characters beyond Latin-1 is not a byte string, so it keeps its id but is never matched.
    byte_level_keys = {key: key.translate(_TO_BYTE_LEVEL) for key in ordinary_keys if _is_latin_1(key)}
    token_ids = {byte_level_keys.get(key, key): token_id for key, token_id in vocabulary.items()}
    trie = _trie_of([key for key in byte_level_keys.values() if 0 < len(key) <= max_key_length])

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
    """Return a regular expression that matches the longest key below the node.

    For the keys "a", "ab" and "ac" it is (?:a(?:b|c)?), with the letters escaped. `?` is greedy, so longer keys win.
    """
    branches = []
    for character, child in sorted(node.items()):
        if character != _END_OF_KEY:
            escaped = f"\\x{{{ord(character):x}}}"  # Such as \x{41} for A.
            branches.append(escaped + _longest_match(child))
    if not branches:
        return ""
    group = f"(?:{'|'.join(branches)})"
    return f"{group}?" if _END_OF_KEY in node else group
