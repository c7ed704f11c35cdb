"""The accuracy rule, against stock transformers."""

import json
import random
from pathlib import Path

import pytest
import torch

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.device.hardware import has_native_bf16
from batchrun.runtime.kinds import render
from tests.support.cases import quick
from tests.support.engines import RememberingStock, Stock, answer_all, assert_matches_stock, engine_of, mixed_queries
from tests.support.models import EXPERTS, SHAPE, SHARED_EXPERT, save_model

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64, "rope_theta": 5e5}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}
MULTIPLIERS = {
    "attention_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 20, "tie_word_embeddings": False}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 3.0], "long_factor": [9.0] * 6}
LONGROPE = {"rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75} | FACTORS}
FAMILIES = {
    "llama-1": {"num_key_value_heads": 4, "tokenizer": "pieces"},
    "llama-2-linear-rope": {"tokenizer": "pieces", "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "llama-dynamic-rope": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "llama-3": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE | SHORT, "shard_size": "100KB"},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 1},
    "mistral": {"family": "mistral", "sliding_window": None, "head_dim": 32, "tokenizer": "pieces"},
    "mistral-window": {"family": "mistral", "sliding_window": 37},
    "qwen2": {"family": "qwen2"},
    "qwen2-window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "qwen3-yarn": {"family": "qwen3", "head_dim": 64, "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | SHORT},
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
    "phi4-longrope": {"family": "phi3", "pad_token_id": 0, "original_max_position_embeddings": 400} | LONGROPE,
    "smollm3": {"family": "smollm3", "pad_token_id": 0, "no_rope_layer_interval": 2},
}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def assert_bf16_rule(folder, queries, device, quantised=None):
    engine = engine_of(quantised or folder, "bf16", device)
    decisions = [query for query in queries if query.choices]
    prompts = [render(engine.renderer, query)[0] for query in decisions]
    exact, rounded = (
        torch.cat([stock.probabilities(prompt) for prompt in prompts])
        for stock in (Stock(folder), Stock(folder, torch.bfloat16))
    )
    ours = torch.tensor([value for answer in answer_all(engine, decisions) for value in answer.probabilities])
    assert (ours - exact).abs().mean() <= 1.25 * (rounded - exact).abs().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-biases", "mistral-window", "qwen3", "qwen3.5", "granite-moe", "gemma2"])
def test_a_tiny_model_on_a_gpu(name, tmp_path):
    test_a_tiny_model_of_each_family(name, tmp_path, "cuda")


VARIANTS = [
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
]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in VARIANTS)) for name in FAMILIES]
)
def test_a_tiny_model_of_each_family(name, tmp_path, device="cpu"):
    save_model(tmp_path, **FAMILIES[name])
    stock = RememberingStock(tmp_path)
    for options in ({"step_tokens": 50}, {"kernels": "plain"}, {"execution": "full"}):
        assert_matches_stock(engine := engine_of(tmp_path, device=device, **options), stock, mixed_queries())
        assert "stock" not in engine.kernels and "+plain" not in engine.kernels
    assert_bf16_rule(tmp_path, mixed_queries(documents=4, questions=10, words=40), device)


def test_gemma3_with_a_vision_tower_runs_its_text_on_the_tuned_path(tmp_path):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
    }
    text, ids = SHAPE | GEMMA | {"sliding_window_pattern": 2}, {"image_token_index": 639, "eos_token_id": 2}
    save_model(tmp_path, "gemma3", text_config=text, vision_config=tower, mm_tokens_per_image=4, **ids)
    assert_matches_stock(engine := engine_of(tmp_path), Stock(tmp_path), mixed_queries(1))
    assert "stock" not in engine.kernels


def real_queries(num_choices):
    def records(name):
        return [json.loads(line) for line in (WORKLOADS / f"{name}.jsonl").read_bytes().splitlines()]

    contract, writing = records("fanout")[0], Settings(max_tokens=10)
    return [
        *(Query(Settings(), question=x["question"], choices=x["choices"]) for x in records("choices")[:num_choices]),
        *(
            Query(Settings(), document=contract["document"][:500], question=each["question"], choices=each["choices"])
            for each in contract["questions"][:3]
        ),
        Query(writing, document=contract["document"][:500], question="Who are the parties?"),
        Query(writing, prompt="What is the capital of France?"),
        Query(Settings(max_tokens=10, raw=True), prompt="Once upon a time"),
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_smollm2_in_fp32(smol, device):
    assert_matches_stock(engine_of(smol, device=device), Stock(smol), real_queries(3))


@pytest.mark.parametrize(
    "device", [pytest.param(x, marks=[pytest.mark.slow] * (not has_native_bf16(torch.device(x)))) for x in DEVICES]
)
def test_smollm2_in_bf16(smol, device):
    # Without native bf16, stock transformers is very slow.
    assert_bf16_rule(smol, real_queries(12 if has_native_bf16(torch.device(device)) else 4), device)


@pytest.mark.parametrize("seed", quick(2, range(6)))
@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_fp32_answers_depend_on_neither_order_nor_batch_nor_cache(request, model, seed):
    chance, model = random.Random(seed), request.getfixturevalue(model)
    queries = mixed_queries(3) + mixed_queries(2, temperature=0.9, top_k=40, top_p=0.95, seed=5)
    alone = engine_of(model, execution="full")
    expected = answer_all(alone, queries)
    slots = max(answer.prompt_tokens for answer in expected) + chance.choice([8, 90, 5000])
    engine = engine_of(
        model,
        step_tokens=chance.choice([3, 7, 64, 999]),
        cache_bytes=slots * alone.network.slot_bytes * (2 if alone.network.state_bytes else 1),
    )
    engine.runs_ahead = seed % 2 == 1
    answers = answer_all(engine, queries, chance.sample(range(len(queries)), len(queries)))
    for answer, reference in zip(answers, expected, strict=True):
        assert (answer.token_ids, answer.choice) == (reference.token_ids, reference.choice)
        assert (answer.probabilities or []) == pytest.approx(reference.probabilities or [], abs=1e-4)
    assert sum(answer.reused_tokens for answer in answers) > 0 == sum(answer.reused_tokens for answer in expected)
