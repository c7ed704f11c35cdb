"""Models of published shapes with random weights, and a tokenizer trained on the workloads, so nothing is fetched."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.measure import WORKLOAD_FOLDER

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "qwen3-8b": _QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    # 750M parameters. Every fourth layer attends, and heads have the family's own sizes.
    "qwen3.5-hybrid": {"model_type": "qwen3_5_text", "tie_word_embeddings": True, "linear_num_value_heads": 16}
    | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
    | {"num_attention_heads": 8, "num_key_value_heads": 2},
}
_TOKENS = 8192
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def shrunk(shape: dict[str, Any]) -> dict[str, Any]:
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "head_dim": 32, "vocab_size": _TOKENS}
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
    return shape | sizes | {"num_attention_heads": 4, "num_key_value_heads": 2} | linear | {"linear_value_head_dim": 16}


def save_random_model(folder: Path, shape: dict[str, Any], device: str = "cpu") -> Any:
    """With the offline tokenizer. Returns the model, for its sizes, with the weights let go."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, eos_token_id=2), dtype="bfloat16")
    model.save_pretrained(folder, max_shard_size="2GB")
    offline_tokenizer().save_pretrained(folder)
    return model.to("meta")


@cache
def offline_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_TOKENS,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(WORKLOAD_FOLDER / f"{name}.jsonl") for name in ("fanout", "prompts")], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=_CHATML)
