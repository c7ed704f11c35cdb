"""Saves tiny models with random weights and real tokenizers, so that tests need no download."""

import copy
import json
import random
from functools import cache

import PIL.Image
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.idefics3 import Idefics3ImageProcessorPil, Idefics3Processor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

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
VOCABULARY = 640  # This is the vocabulary size of the tiny models.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Tests that need sensible answers download this small real model.


_SEPARATORS = [" "] * 8 + [". ", ",\n"]  # Eight words in ten are followed by a plain space.


def prose(seed, words):
    """Return a text of `words` random words. The same seed always gives the same text."""
    rng = random.Random(seed)
    return "".join(rng.choice(WORDS) + rng.choice(_SEPARATORS) for _ in range(words)).strip()


@cache
def tokenizer_of(kind):
    """Train a tiny tokenizer.

    The kind "bytes" is a byte-level BPE like GPT-2's and Qwen's, and "vision" adds Qwen's image tokens to it. "pieces"
    is like Llama 2's SentencePiece tokenizer: it adds a BOS token, and writes spaces as "▁".
    """
    tokenizer = Tokenizer(models.BPE())
    if kind in ("bytes", "vision"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        if kind == "vision":
            special_tokens += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
        settings = {"eos_token": "<|im_end|>", "chat_template": CHATML}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        alphabet = [chr(code) for code in range(ord("!"), ord("~") + 1)]
        special_tokens = ["<unk>", "<s>", "</s>"]
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": INSTRUCT}
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    # Multiple-choice scoring needs " A", " B" and so on to be single tokens, so make them frequent in the corpus.
    letter_lines = [f"x {letter} {letter}. y" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 9]
    tokenizer.train_from_iterator([prose(0, 3000), *letter_lines], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)


# This is the default config of a tiny model.
SHAPE = {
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
# A "hybrid" model, like Qwen3.5, has recurrent layers between its attention layers.
HYBRID = SHAPE | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
    },
}
# These config options are for mixture-of-experts families.
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 48}


def save_model(folder, family="llama", tokenizer="bytes", seed=0, shard_size="1GB", **options):
    """Save a tiny random model with `options` in its config, and return its folder. `family` is its `model_type`."""
    if family.startswith("qwen3_5"):
        shape = HYBRID
    elif "text_config" in options:
        shape = {}  # The caller gives the sizes inside `text_config`.
    else:
        shape = SHAPE
    config = AutoConfig.for_model(family, **copy.deepcopy(shape | options))
    model = AutoModelForCausalLM.from_config(config)
    return _save(model, folder, tokenizer, seed, shard_size)


def save_vision_model(folder, family="qwen3_5"):
    """Save a tiny random Qwen that reads images, and return its folder."""
    if family == "qwen2_vl":
        vision = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
        text = SHAPE | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [4, 2, 2]}}
    else:
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
        vision |= {"out_hidden_size": 64, "num_position_embeddings": 36}
        text = (HYBRID | SHARED_EXPERT) if family == "qwen3_5_moe" else HYBRID
    config = AutoConfig.for_model(
        family,
        text_config=copy.deepcopy(text),
        vision_config=vision,
        # These ids follow the order of the special tokens in `tokenizer_of("vision")`.
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )
    Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 6400}).save_pretrained(folder)
    return _save(AutoModelForImageTextToText.from_config(config), folder, "vision")


def save_tiling_model(folder):
    """Save a tiny model that cuts an image into tiles, like SmolVLM, and return its folder.

    Its chat template needs each message's content to be a list of text and image parts, not a string.
    """
    tokenizer = copy.deepcopy(tokenizer_of("bytes"))  # The processor adds tokens, and the original is cached.
    template = CHATML.replace("{{ m.content }}", "{% for x in m.content %}{{ x.text or '<image>' }}{% endfor %}")
    tiles = Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
    processor = Idefics3Processor(tiles, tokenizer, image_seq_len=4, chat_template=template)
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "idefics3",
        text_config=SHAPE | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    _save(AutoModelForImageTextToText.from_config(config), folder, "bytes")
    processor.save_pretrained(folder)
    return folder


def add_exit(folder, **changes):
    """Give a four-layer model an early exit after its second layer. `changes` override keys of depth_config.json."""
    depths = {"prompt_version": "jev.dynamic.prompt.v2", "full_depth": 4, "exit_depth": 2}
    (folder / "depth_config.json").write_text(json.dumps(depths | changes))
    return folder


def save_image(path, seed, width=48, height=32):
    """Save an image of random pixels."""
    pixels = random.Random(seed).randbytes(3 * width * height)
    PIL.Image.frombytes("RGB", (width, height), pixels).save(path)
    return path


def _save(model, folder, tokenizer, seed=0, shard_size="1GB"):
    """Save a model with new random weights, rounded so that bf16 represents them exactly.

    transformers' own initialisation would hide mistakes: biases are 0, norm weights are 1, attention is almost uniform,
    and recurrent layers forget their state quickly.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):  # A recurrent layer's rate of decay. A low one gives it a long memory.
            values = 1.5 * noise - 4.5
        elif "norm" in name or "ln_" in name:
            initial_value = weight.mean().round()  # This is 1 or 0, depending on the parameter and the family.
            values = initial_value + 0.3 * noise
        else:
            values = 0.17 * noise
        weight.data = values.bfloat16().float()
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):  # Gemma 4 stores this factor of a layer's output as a buffer.
            buffer.copy_((0.5 + torch.rand(1, generator=generator)).bfloat16())
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer_of(tokenizer).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    """Set some top-level keys of a JSON file."""
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | changes))
