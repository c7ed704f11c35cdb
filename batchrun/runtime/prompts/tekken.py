"""Loads Mistral's Tekken tokenizer, and fixes published copies of it that split text wrongly."""

from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

from batchrun.checkpoints.checkpoint import TEKKEN_FILE, Checkpoint

# How Tekken splits a text into words before it merges their bytes.
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Tekken's vocabulary is recognised by its size and by its last special token.
_VOCABULARY_SIZE = 131_072
_LAST_SPECIAL_TOKEN = "<SPECIAL_999>"
_LAST_SPECIAL_ID = 999


def tekken_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return a transformers tokenizer for a folder whose only vocabulary is tekken.json."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    # If the checkpoint has no chat template, transformers generates one with mistral-common, if that is installed.
    wrapper = convert_tekken_tokenizer(str(checkpoint.folder / TEKKEN_FILE), checkpoint.chat_template())
    if not wrapper.chat_template:
        raise ValueError(f"the chat format of {TEKKEN_FILE} needs `pip install mistral-common`, or --chat-template")
    # mistral-common starts every text with BOS, but the converted tokenizer does not. "$A" stands for the text.
    wrapper.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[wrapper.bos_token, "$A"], special_tokens=[(wrapper.bos_token, wrapper.bos_token_id)]
    )
    return wrapper


def fix_tekken_splitting(tokenizer: Tokenizer) -> None:
    """Give a Tekken tokenizer the splitting pattern that it was trained with. Other tokenizers are left unchanged.

    The tokenizer.json of Mistral Small 3 and of its descendants was published with another model's pattern.
    """
    is_tekken = tokenizer.token_to_id(_LAST_SPECIAL_TOKEN) == _LAST_SPECIAL_ID
    if is_tekken and tokenizer.get_vocab_size(with_added_tokens=False) == _VOCABULARY_SIZE:
        words = pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated")
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bytewise])
