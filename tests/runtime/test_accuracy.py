"""Tests batchrun's accuracy against transformers.

In fp32, the answers must match. In bf16, batchrun's error relative to fp32 may be only a little larger than that of
transformers. A "decision" is a multiple-choice query, whose answer has a probability for each option.

`engine.kernels` is a string that names the kernels in use. It contains "stock" if the model runs on the modules of
transformers rather than on batchrun's own ("tuned") network. It contains "+plain" if a fast kernel failed its start-up
check and was replaced by ordinary PyTorch.
"""

import random

import pytest
import torch

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.device.hardware import has_native_bf16
from batchrun.runtime.kinds import render
from benchmarks.workloads import generate
from tests.support.cases import slow_after
from tests.support.engines import (
    Reference,
    RememberingReference,
    answer_all,
    assert_matches_transformers,
    engine_of,
    mixed_queries,
)
from tests.support.models import EXPERTS, SHAPE, SHARED_EXPERT, VOCABULARY, save_model

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_CONTEXT = {"original_max_position_embeddings": 64, "rope_theta": 5e5}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}
MULTIPLIERS = {
    "attention_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 20, "tie_word_embeddings": False}
LONGROPE_FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 3.0], "long_factor": [9.0] * 6}
LONGROPE = {"rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75} | LONGROPE_FACTORS}
GRANITE4 = MULTIPLIERS | {
    "family": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
}
GPT_OSS = {"family": "gpt_oss", "head_dim": 32, "intermediate_size": 96, "num_local_experts": 8, "sliding_window": 20}
GEMMA4 = {
    "family": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY,
    "tie_word_embeddings": False,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
# The arguments of `save_model` for each variant of each family.
FAMILIES = {
    "llama-1": {"num_key_value_heads": 4, "tokenizer": "pieces"},
    "llama-2-linear-rope": {"tokenizer": "pieces", "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama-dynamic-rope": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "llama-3": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE | SHORT_CONTEXT, "shard_size": "100KB"},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 1},
    "mistral": {"family": "mistral", "sliding_window": None, "head_dim": 32, "tokenizer": "pieces"},
    "mistral-window": {"family": "mistral", "sliding_window": 37},
    "qwen2": {"family": "qwen2"},
    "qwen2-window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "qwen3-yarn": {
        "family": "qwen3",
        "head_dim": 64,
        "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | SHORT_CONTEXT,
    },
    "qwen3.5": {"family": "qwen3_5_text"},
    "qwen3.5-odd": {
        "family": "qwen3_5_text",
        "attention_bias": True,
        "linear_value_head_dim": 10,
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe": {"family": "qwen3_5_moe_text"} | SHARED_EXPERT,
    "qwen3-moe": {"family": "qwen3_moe", "head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1]} | EXPERTS,
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
    "granite": {"family": "granite", "attention_bias": True, "mlp_bias": True} | MULTIPLIERS,
    "granite-moe": {"family": "granitemoe", "num_local_experts": 9, "num_experts_per_tok": 4} | MULTIPLIERS,
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0} | GEMMA,
    "gemma3": {"family": "gemma3_text", "sliding_window_pattern": 2, "rope_scaling": LINEAR_ROPE} | GEMMA,
    "phi3": {"family": "phi3", "pad_token_id": 0, "sliding_window": 50},
    "phi4-longrope": {"family": "phi3", "pad_token_id": 0, "original_max_position_embeddings": 100} | LONGROPE,
    "olmo2": {"family": "olmo2"},
    "granite4": GRANITE4 | {"position_embedding_type": "rope"},
    "granite4-no-rope": GRANITE4 | {"position_embedding_type": "nope"},
    "gpt-oss": GPT_OSS,
    "gemma4-small": GEMMA4
    | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
    "gemma4-large": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1} | GEMMA4_EXPERTS,
    "smollm3": {"family": "smollm3", "pad_token_id": 0, "no_rope_layer_interval": 2},
}
# These variants are tested only by scripts/test-slow.
SLOW_VARIANTS = {
    "llama-biases",
    "qwen2-window",
    "qwen3.5",
    "llama-dynamic-rope",
    "llama-2-linear-rope",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3.5-odd",
    "granite",
    "phi3",
    "llama-1",
    "qwen3-yarn",
    "gemma2",
    "granite4-no-rope",
}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
BF16_ERROR_ALLOWANCE = 1.25  # Our mean error in a probability may be at most this many times that of transformers.


def maybe_slow(value, is_slow):
    return pytest.param(value, marks=[pytest.mark.slow] if is_slow else [])


def assert_bf16_rule(folder, queries, device, quantised=None):
    """Check that our bf16 probabilities are about as close to the fp32 ones as transformers' bf16 probabilities are.

    Transformers loads `folder`. Our engine loads it too, unless `quantised` gives the path of a quantised copy.
    """
    engine = engine_of(quantised or folder, "bf16", device)
    decisions = [query for query in queries if query.choices]
    prompts = [render(engine.renderer, query)[0] for query in decisions]

    def probabilities_of(reference):
        return torch.cat([reference.probabilities(prompt) for prompt in prompts])

    exact = probabilities_of(Reference(folder))
    theirs = probabilities_of(Reference(folder, torch.bfloat16))
    ours = torch.cat([torch.tensor(answer.probabilities) for answer in answer_all(engine, decisions)])
    our_error = (ours - exact).abs().mean()
    their_error = (theirs - exact).abs().mean()
    assert our_error <= BF16_ERROR_ALLOWANCE * their_error


def assert_tiny_model_is_accurate(name, folder, device):
    """Check a variant in fp32 and in bf16.

    In fp32 it runs in three ways: with short forward passes, with PyTorch kernels, and without prefix sharing. None of
    them may fall back to transformers' modules, or replace a kernel.
    """
    save_model(folder, **FAMILIES[name])
    reference = RememberingReference(folder)
    for options in ({"step_tokens": 50}, {"kernels": "plain"}, {"execution": "full"}):
        engine = engine_of(folder, device=device, **options)
        assert_matches_transformers(engine, reference, mixed_queries())
        assert "stock" not in engine.kernels
        assert "+plain" not in engine.kernels
    assert_bf16_rule(folder, mixed_queries(documents=4, questions=10, words=40), device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["llama-biases", "mistral-window", "qwen3", "qwen3.5", "granite-moe", "gemma2", "gemma4-small", "gpt-oss", "olmo2"],
)
def test_a_tiny_model_on_a_gpu(name, tmp_path):
    assert_tiny_model_is_accurate(name, tmp_path, "cuda")


@pytest.mark.parametrize("name", [maybe_slow(name, is_slow=name in SLOW_VARIANTS) for name in FAMILIES])
def test_a_tiny_model_of_each_family(name, tmp_path):
    assert_tiny_model_is_accurate(name, tmp_path, "cpu")


def test_gemma3_with_a_vision_tower_runs_its_text_on_the_tuned_path(tmp_path):
    vision_config = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
    }
    save_model(
        tmp_path,
        "gemma3",
        text_config=SHAPE | GEMMA | {"sliding_window_pattern": 2},
        vision_config=vision_config,
        mm_tokens_per_image=4,
        image_token_index=639,
        eos_token_id=2,
    )
    engine = engine_of(tmp_path)
    assert_matches_transformers(engine, Reference(tmp_path), mixed_queries(1))
    assert "stock" not in engine.kernels


def english_queries(num_short_decisions):
    """Return queries for a real model: short decisions, three decisions about a document, and three generations."""
    contract = generate("fanout")[0]
    document = contract["document"][:500]
    queries = []
    for record in generate("choices")[:num_short_decisions]:
        queries.append(Query(Settings(), question=record["question"], choices=record["choices"]))
    for question in contract["questions"][:3]:
        queries.append(Query(Settings(), document=document, question=question["question"], choices=question["choices"]))
    queries.append(Query(Settings(max_tokens=10), document=document, question="Who are the parties?"))
    queries.append(Query(Settings(max_tokens=10), prompt="What is the capital of France?"))
    queries.append(Query(Settings(max_tokens=10, raw=True), prompt="Once upon a time"))
    return queries


@pytest.mark.parametrize("device", DEVICES)
def test_smollm2_in_fp32(smol, device):
    assert_matches_transformers(engine_of(smol, device=device), Reference(smol), english_queries(3))


@pytest.mark.parametrize(
    "device", [maybe_slow(name, is_slow=not has_native_bf16(torch.device(name))) for name in DEVICES]
)
def test_smollm2_in_bf16(smol, device):
    # Without native bf16, transformers is very slow.
    num_short_decisions = 12 if has_native_bf16(torch.device(device)) else 4
    assert_bf16_rule(smol, english_queries(num_short_decisions), device)


@pytest.mark.parametrize("seed", slow_after(2, range(6)))
@pytest.mark.parametrize("model_fixture", ["tiny_model", "hybrid_model"])
def test_fp32_answers_depend_on_neither_order_nor_batch_nor_cache(request, model_fixture, seed):
    rng = random.Random(seed)
    model = request.getfixturevalue(model_fixture)
    queries = mixed_queries(3) + mixed_queries(2, temperature=0.9, top_k=40, top_p=0.95, seed=5)
    engine_without_sharing = engine_of(model, execution="full")
    expected_answers = answer_all(engine_without_sharing, queries)

    longest_prompt = max(answer.prompt_tokens for answer in expected_answers)
    # The KV cache has a slot for each token, and ranges from barely large enough to ample.
    num_slots = longest_prompt + rng.choice([8, 90, 5000])
    cache_bytes = num_slots * engine_without_sharing.network.slot_bytes
    if engine_without_sharing.network.state_bytes:
        cache_bytes *= 2  # Recurrent states need room too.
    engine = engine_of(model, step_tokens=rng.choice([3, 7, 64, 999]), cache_bytes=cache_bytes)
    # For odd seeds, launch each forward pass before the previous one's tokens are recorded, as on a GPU.
    engine.runs_ahead = seed % 2 == 1
    shuffled_order = rng.sample(range(len(queries)), len(queries))
    answers = answer_all(engine, queries, shuffled_order)

    for answer, expected in zip(answers, expected_answers, strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.choice == expected.choice
        assert (answer.probabilities or []) == pytest.approx(expected.probabilities or [], abs=1e-4)
    assert sum(answer.reused_tokens for answer in answers) > 0
    assert sum(answer.reused_tokens for answer in expected_answers) == 0
