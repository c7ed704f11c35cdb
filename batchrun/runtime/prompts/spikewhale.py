"""The SpikeWhale tokenizer, which always takes the longest key, in the terms of the tokenizers library."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

_ALWAYS_SPECIAL = ("<pad>", "<unk>", "<bos>", "<eos>")
# Its keys spell bytes in Latin-1. The library's byte-level alphabet moves those that do not print to 256 and up.
_MOVED = [byte for byte in range(256) if not (33 <= byte <= 126 or 161 <= byte <= 255) or byte == 173]
_TO_ALPHABET = {byte: 256 + place for place, byte in enumerate(_MOVED)}

Trie = dict[str, "Trie"]


def spikewhale_tokenizer(described: dict[str, Any]) -> Tokenizer:
    vocabulary, longest = described["vocab"], described.get("max_token_len") or 24
    if described.get("algorithm", "length-max") != "length-max":
        raise ValueError(f"its algorithm is {described['algorithm']}, not length-max")
    special = [
        key for key in dict.fromkeys([*(described.get("special_tokens") or ()), *_ALWAYS_SPECIAL]) if key in vocabulary
    ]
    spelt = {key: key.translate(_TO_ALPHABET) for key in vocabulary.keys() - special if max(key, default="") <= "\xff"}
    trie: Trie = {}
    for key in (text for key, text in spelt.items() if 0 < len(key) <= longest):
        node = trie
        for char in [*key, ""]:
            node = node.setdefault(char, {})
    tokenizer = Tokenizer(models.WordLevel({spelt.get(key, key): id_ for key, id_ in vocabulary.items()}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            pre_tokenizers.Split(Regex(f"{_longest_match(trie)}|."), "isolated"),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(key, special=True, normalized=False) for key in special])
    return tokenizer


def _longest_match(node: Trie) -> str:
    """Going on is always tried before ending here."""
    onward = "|".join(f"\\x{{{ord(char):x}}}{_longest_match(child)}" for char, child in sorted(node.items()) if char)
    return f"(?:{onward}){'?' * ('' in node)}" if onward else ""
