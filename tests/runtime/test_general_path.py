import pytest
from safetensors.torch import load_file, save_file

from batchrun.errors import Refusal
from tests.support.engines import Stock, assert_matches_stock, engine_of, mixed_queries
from tests.support.models import save_model

PADDED = {"gemma2", "bloom", "llama4_text"}  # Their attention has a soft cap, ALiBi, and chunks.
MODELS = {
    "gpt2": {},
    "gemma2": {"head_dim": 16, "sliding_window": 20},
    "gemma3_text": {"head_dim": 16, "sliding_window": 33, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {"num_local_experts": 4, "sliding_window": None},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granite": {"attention_multiplier": 0.5},
    "bloom": {},
    "llama4_text": {"attention_chunk_size": 40, "head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32},
}


@pytest.mark.parametrize("family", MODELS)
def test_other_families_run_batched_with_documents_reused(family, tmp_path, capsys):
    engine, passes = engine_of(save_model(tmp_path, family, **MODELS[family]), step_tokens=100), []
    engine.network.model.module.register_forward_hook(
        lambda _, __, inputs, output: passes.append((len(output.logits), inputs["use_cache"])), with_kwargs=True
    )
    answers = assert_matches_stock(engine, Stock(tmp_path), mixed_queries())
    assert sum(answer.reused_tokens for answer in answers) > 800
    if family in PADDED:
        assert engine.kernels == "stock float32" and max(passes)[0] > 1
    else:  # All branches in one row, and no copy of any keys.
        assert engine.kernels.startswith("stock+") and set(passes) == {(1, False)}
    assert capsys.readouterr().out == f"{family} models take the general path, which is slower than the tuned one\n"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma3_text", "bloom"])
def test_on_a_gpu(family, tmp_path):
    engine = engine_of(save_model(tmp_path, family, **MODELS[family]), device="cuda:0", step_tokens=100)
    assert_matches_stock(engine, Stock(tmp_path), mixed_queries())
    assert engine.kernels == ("stock float32" if family in PADDED else "stock+triton float32")


@pytest.mark.parametrize(
    ("family", "shape"),
    [("mamba", {"state_size": 4}), ("trocr", {"decoder_ffn_dim": 32}), ("electra", {})],
    ids=["another kind of cache", "positions from the cache's length", "not causal"],
)
def test_a_model_that_cannot_share_is_right_without_reuse(family, shape, tmp_path, capsys):
    engine, stock = engine_of(save_model(tmp_path, family, **shape), step_tokens=50), Stock(tmp_path)
    stock.greedy = stock.slow_greedy
    answers = assert_matches_stock(engine, stock, mixed_queries(words=20))
    assert "nothing is reused" in capsys.readouterr().out and not any(answer.reused_tokens for answer in answers)


def test_what_the_general_path_refuses(tmp_path):
    save_model(tmp_path, "gpt2")
    with pytest.raises(Refusal, match="int8 needs a model of a tuned family"):
        engine_of(tmp_path, "int8")
    weights = {
        name: each.clone()
        for name, each in load_file(tmp_path / "model.safetensors").items()
        if "1.mlp.c_fc.w" not in name
    }
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(Refusal, match=r"c_fc\.weight is missing"):
        engine_of(tmp_path)
