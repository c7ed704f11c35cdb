"""Tiny random models with real tokenizers."""

import json
import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_TEXT = (
    "the a of and to in is was for on that with by rent lease party notice river harbour month year signed "
    "agreement shall may not tenant water light planet Question Answer Document letter only yes no über naïve 日本 語"
)
WORDS = _TEXT.split()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}think:\n{% endif %}{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('no system role') }}{% endif %}{% endfor %}"
)
VOCABULARY = 640
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(seed, words):
    chance = random.Random(seed)
    return "".join(chance.choice(WORDS) + chance.choice([" "] * 8 + [". ", ",\n"]) for _ in range(words)).strip()


@cache
def tokenizer_of(kind):
    """`bytes` is like GPT-2's and Qwen's. `pieces` is like Llama 2's: it adds BOS, and marks spaces."""
    corpus = [prose(0, 3000), *(f"x {letter} {letter}. y" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 9)]
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
        settings = {"eos_token": "<|im_end|>", "chat_template": CHATML}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        special, alphabet = ["<unk>", "<s>", "</s>"], [chr(code) for code in range(33, 127)]
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": INSTRUCT}
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)


def save_model(folder, family="llama", tokenizer="bytes", seed=0, shard_size="1GB", **options):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | options))
    # Stock initialisation leaves biases 0, norms 1 and attention flat, which would hide mistakes in all three.
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = (1 + 0.3 * noise if "norm" in name else 0.17 * noise).bfloat16().float()
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer_of(tokenizer).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
