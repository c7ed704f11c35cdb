"""The tokenizer inside a GGUF file. The file only names how text is split before merging, so that is set here."""

from typing import Any

from tokenizers import Regex, pre_tokenizers

from batchrun.checkpoints.gguf_file import GgufCheckpoint

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3, _QWEN2 = (_WORDS.replace("DIGITS", digits) for digits in (r"\p{N}{1,3}", r"\p{N}"))
# A first split, and whether GPT-2's follows it.
_SPLITS = {"gpt-2": (None, True), "smollm": (r"\p{N}", True)}
_SPLITS |= dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), (_LLAMA3, False))
_SPLITS |= dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2, False))
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")  # As in llama.cpp.


def gguf_tokenizer(checkpoint: GgufCheckpoint) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if checkpoint.has_other_tokenizer:
        return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    kind, name = (checkpoint.metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if kind != "llama" and (kind != "gpt2" or name not in _SPLITS):
        raise ValueError(f"GGUF's {kind} tokenizer {name} is not supported; give the original model as --tokenizer")
    stock = PreTrainedTokenizerFast.from_pretrained(checkpoint.file.parent, gguf_file=checkpoint.file.name)
    if kind == "gpt2":
        pattern, then_gpt2 = _SPLITS[str(name)]
        first = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_gpt2)
        stock.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, bytewise])
        stock.backend_tokenizer.model.ignore_merges = pattern == _LLAMA3
    return stock


def usual_ends(stock: Any) -> set[int]:
    """A file states only one EOS, and not always the end of a turn."""
    return set(map(stock.backend_tokenizer.token_to_id, _ENDS)) - {None}
