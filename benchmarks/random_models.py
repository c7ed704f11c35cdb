"""Builds models that have the sizes of published ones but random weights, so that benchmarks need no downloads.

Their tokenizer is trained on the benchmark workloads.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from benchmarks.measure import records_of

Shape = dict[str, Any]  # The arguments of a transformers config.

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
SHAPES: dict[str, Shape] = {
    "qwen3-0.6b": {
        **_QWEN3,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3-4b": {
        **_QWEN3,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": True,
    },
    "qwen3-8b": {
        **_QWEN3,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    # This has 750M parameters. By Qwen3.5's defaults, which also set the head sizes, every fourth layer uses full
    # attention and the others use linear attention.
    "qwen3.5-hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}

_MAX_TOKENIZER_SIZE = 8192
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_EOS_TOKEN = "<|im_end|>"
_CHATML_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TINY_EXPERTS = {"num_experts": 16, "moe_intermediate_size": 32}
_TINY_SIZES = {
    "vocab_size": _MAX_TOKENIZER_SIZE,
    "hidden_size": 128,  # A group of 4-bit weights is this wide.
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def shrunk(shape: Shape) -> Shape:
    """Return the shape of a tiny model of the same family."""
    return shape | _TINY_SIZES | (_TINY_EXPERTS if "num_experts" in shape else {})


def save_random_model(folder: Path, shape: Shape, device: str = "cpu", data: Path | None = None) -> Any:
    """Save a random bf16 model and its tokenizer. Return the model on the meta device, which keeps only its shapes.

    `data` is an optional folder of real workloads on which to train the tokenizer.
    """
    torch.manual_seed(0)
    eos_token_id = _SPECIAL_TOKENS.index(_EOS_TOKEN)  # The tokenizer gives the special tokens the first ids, in order.
    config = AutoConfig.for_model(**shape, eos_token_id=eos_token_id)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder, max_shard_size="2GB")
    offline_tokenizer(data).save_pretrained(folder)
    return model.to("meta")


def save_random_classifier(folder: Path, is_tiny: bool, data: Path | None = None) -> Path:
    """Save a random BERT-base with three labels, and return its folder."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2} if is_tiny else {}
    # With the usual smaller weights, every text would get nearly the same answer.
    config = AutoConfig.for_model("bert", num_labels=3, initializer_range=0.05, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=offline_tokenizer(data).backend_tokenizer,
        pad_token=_SPECIAL_TOKENS[0],
        model_max_length=config.max_position_embeddings,
    )
    tokenizer.save_pretrained(folder)
    return folder


@cache
def offline_tokenizer(data: Path | None) -> PreTrainedTokenizerFast:
    """Return a byte-level BPE tokenizer that is trained on the `fanout` and `prompts` workloads."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_MAX_TOKENIZER_SIZE,
        special_tokens=_SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    records = records_of("fanout", data) + records_of("prompts", data)
    tokenizer.train_from_iterator([json.dumps(record) for record in records], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_EOS_TOKEN, chat_template=_CHATML_TEMPLATE)
