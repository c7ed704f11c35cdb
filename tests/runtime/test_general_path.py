"""Tests the "general path", which runs a model with transformers' modules.

It is used for every model outside the "tuned" families, which batchrun implements itself. The string `engine.kernels`
says which variant is running:

- "stock+..." replaces the model's attention with batchrun's, and packs all sequences into one batch row.
- "stock" keeps the model's own attention, and runs padded batches.
"""

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from batchrun.core.errors import Refusal
from tests.support.engines import Reference, answer_all, ask, assert_matches_transformers, engine_of, mixed_queries
from tests.support.models import prose, save_model, tokenizer_of

# These families need padded batches, because they use soft-capped attention, ALiBi and chunked attention respectively.
PADDED = {"vaultgemma", "bloom", "llama4_text"}
# The config options of each family's tiny test model.
MODELS = {
    "gpt2": {},
    "vaultgemma": {"head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 0.5},
    "olmo3": {"sliding_window": 33, "layer_types": ["sliding_attention", "full_attention"]},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "bloom": {},
    "llama4_text": {"attention_chunk_size": 40, "head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32},
}


@pytest.mark.parametrize("family", MODELS)
def test_other_families_run_batched_with_documents_reused(family, tmp_path, capsys):
    engine = engine_of(save_model(tmp_path, family, **MODELS[family]), step_tokens=100)
    batch_sizes = set()
    use_cache_values = set()

    def record_forward_pass(module, arguments, keywords, output):
        batch_sizes.add(len(output.logits))
        use_cache_values.add(keywords["use_cache"])

    engine.network.model.module.register_forward_hook(record_forward_pass, with_kwargs=True)
    answers = assert_matches_transformers(engine, Reference(tmp_path), mixed_queries())
    assert sum(answer.reused_tokens for answer in answers) > 800
    if family in PADDED:
        assert engine.kernels == "stock float32"
        assert max(batch_sizes) > 1
    else:  # All sequences are packed into one row, and transformers keeps no KV cache of its own.
        assert engine.kernels.startswith("stock+")
        assert batch_sizes == {1}
        assert use_cache_values == {False}
    assert capsys.readouterr().out == f"{family} models take the general path, which is slower than the tuned one\n"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["olmo3", "bloom"])
def test_other_families_match_transformers_on_a_gpu(family, tmp_path):
    engine = engine_of(save_model(tmp_path, family, **MODELS[family]), device="cuda:0", step_tokens=100)
    assert_matches_transformers(engine, Reference(tmp_path), mixed_queries())
    assert engine.kernels == ("stock float32" if family in PADDED else "stock+triton float32")


@pytest.mark.parametrize(
    ("family", "config_options"),
    [("mamba", {"state_size": 4}), ("trocr", {"decoder_ffn_dim": 32}), ("electra", {})],
    ids=["another kind of cache", "positions from the cache's length", "not causal"],
)
def test_a_model_that_cannot_share_prefixes_is_correct_without_reuse(family, config_options, tmp_path, capsys):
    engine = engine_of(save_model(tmp_path, family, **config_options), step_tokens=50)
    reference = Reference(tmp_path)
    reference.greedy = reference.slow_greedy  # This recomputes the whole sequence for each token, without a KV cache.
    answers = assert_matches_transformers(engine, reference, mixed_queries(words=20))
    assert "nothing is reused" in capsys.readouterr().out
    assert not any(answer.reused_tokens for answer in answers)


def test_a_tuned_family_with_an_unsupported_option_takes_the_general_path(tmp_path, capsys):
    engine = engine_of(save_model(tmp_path, "granite", attention_multiplier=0.5, hidden_act="relu"))
    assert_matches_transformers(engine, Reference(tmp_path), mixed_queries(documents=1))
    assert "hidden_act to relu" in capsys.readouterr().out
    assert engine.kernels.startswith("stock+")


# The config options for a tiny version of DeepSeek's multi-head latent attention.
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "index_n_heads": 16, "index_head_dim": 16, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("family", "config_options"),
    [
        ("llama4_text", MODELS["llama4_text"] | {"no_rope_layer_interval": 2, "floor_scale": 24, "attn_scale": 0.5}),
        ("doge", {"keep_window_size": 24}),
        ("deepseek_v32", LATENT | {"index_topk": 24}),
    ],
)
def test_attention_that_changes_with_length_does_not_depend_on_the_batch(family, config_options, tmp_path):
    # Each of these models changes how it attends once a sequence passes 24 tokens.
    reference = Reference(save_model(tmp_path, family, **config_options))
    reference.greedy = reference.slow_greedy
    assert_matches_transformers(engine_of(tmp_path, step_tokens=70), reference, mixed_queries(words=30))


def test_the_context_length_of_mpt_is_read_from_max_seq_len(tmp_path):
    config = AutoConfig.for_model("mpt", d_model=32, n_heads=2, n_layers=1, vocab_size=640, max_seq_len=40)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer_of("bytes").save_pretrained(tmp_path)
    short, long = answer_all(engine_of(tmp_path), [ask(prose(0, words), max_tokens=2) for words in (3, 60)])
    assert short.token_ids
    assert long.code == "too_long"


def test_the_general_path_refuses_int8(tmp_path):
    save_model(tmp_path, "gpt2")
    with pytest.raises(Refusal, match="int8 needs a model of a tuned family"):
        engine_of(tmp_path, "int8")


def test_the_general_path_refuses_a_missing_weight(tmp_path):
    save_model(tmp_path, "gpt2")
    stored = load_file(tmp_path / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in stored.items() if "1.mlp.c_fc.w" not in name}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(Refusal, match=r"c_fc\.weight is missing"):
        engine_of(tmp_path)
