import pytest
from safetensors.torch import load_file, save_file

from batchrun.errors import Refusal
from tests.support.engines import Stock, assert_matches_stock, engine_of, mixed_queries
from tests.support.models import save_model

MODELS = {
    "gpt2": {},
    "gemma2": {"head_dim": 16, "sliding_window": 20},
    "gemma3_text": {"head_dim": 16, "sliding_window": 33, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {"num_local_experts": 4, "sliding_window": None},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "bloom": {},
}


@pytest.mark.parametrize("family", MODELS)
def test_other_families_run_batched_with_documents_reused(family, tmp_path, capsys):
    engine, batch_sizes = engine_of(save_model(tmp_path, family, **MODELS[family]), step_tokens=100), []
    engine.network._model.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output.logits)))
    answers = assert_matches_stock(engine, Stock(tmp_path), mixed_queries())
    assert sum(answer.reused_tokens for answer in answers) > 800 and max(batch_sizes) > 1
    assert capsys.readouterr().out == f"{family} models take the general path, which is slower than the tuned one\n"


def test_a_model_with_another_kind_of_cache_is_right_without_reuse(tmp_path, capsys):
    engine = engine_of(save_model(tmp_path, "mamba", state_size=4), step_tokens=50)
    answers = assert_matches_stock(engine, Stock(tmp_path), mixed_queries(words=20))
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
