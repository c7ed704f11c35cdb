"""Models outside the tuned families, which run on the modules of transformers.

A "tuned" family has batchrun's own network. In an engine's `kernels`, "stock" names this general path, and "stock+"
says that it has batchrun's attention too. Without that, it runs padded batches.
"""

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from batchrun.core.errors import Refusal
from tests.support.engines import Reference, answer_all, ask, assert_matches_transformers, engine_of, mixed_queries
from tests.support.models import prose, save_model, tokenizer_of

PADDED = {"vaultgemma", "bloom", "llama4_text"}  # Their attention has a soft cap, ALiBi, and chunks.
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
    cache_uses = set()

    def note_pass(module, arguments, keywords, output):
        batch_sizes.add(len(output.logits))
        cache_uses.add(keywords["use_cache"])

    engine.network.model.module.register_forward_hook(note_pass, with_kwargs=True)
    answers = assert_matches_transformers(engine, Reference(tmp_path), mixed_queries())
    assert sum(answer.reused_tokens for answer in answers) > 800
    if family in PADDED:
        assert engine.kernels == "stock float32"
        assert max(batch_sizes) > 1
    else:  # All branches in one row, and no copy of any keys.
        assert engine.kernels.startswith("stock+")
        assert batch_sizes == {1}
        assert cache_uses == {False}
    assert capsys.readouterr().out == f"{family} models take the general path, which is slower than the tuned one\n"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["olmo3", "bloom"])
def test_other_families_match_transformers_on_a_gpu(family, tmp_path):
    engine = engine_of(save_model(tmp_path, family, **MODELS[family]), device="cuda:0", step_tokens=100)
    assert_matches_transformers(engine, Reference(tmp_path), mixed_queries())
    assert engine.kernels == ("stock float32" if family in PADDED else "stock+triton float32")


@pytest.mark.parametrize(
    ("family", "shape"),
    [("mamba", {"state_size": 4}), ("trocr", {"decoder_ffn_dim": 32}), ("electra", {})],
    ids=["another kind of cache", "positions from the cache's length", "not causal"],
)
def test_a_model_that_cannot_share_is_right_without_reuse(family, shape, tmp_path, capsys):
    engine = engine_of(save_model(tmp_path, family, **shape), step_tokens=50)
    reference = Reference(tmp_path)
    reference.greedy = reference.slow_greedy
    answers = assert_matches_transformers(engine, reference, mixed_queries(words=20))
    assert "nothing is reused" in capsys.readouterr().out
    assert not any(answer.reused_tokens for answer in answers)


def test_a_family_with_an_option_that_it_lacks_takes_the_general_path(tmp_path, capsys):
    engine = engine_of(save_model(tmp_path, "granite", attention_multiplier=0.5, hidden_act="relu"))
    assert_matches_transformers(engine, Reference(tmp_path), mixed_queries(documents=1))
    assert "hidden_act to relu" in capsys.readouterr().out
    assert engine.kernels.startswith("stock+")


# The shape of DeepSeek's latent attention.
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "index_n_heads": 16, "index_head_dim": 16, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("llama4_text", MODELS["llama4_text"] | {"no_rope_layer_interval": 2, "floor_scale": 24, "attn_scale": 0.5}),
        ("doge", {"keep_window_size": 24}),
        ("deepseek_v32", LATENT | {"index_topk": 24}),
    ],
)
def test_past_a_length_at_which_a_model_changes_its_attention_answers_depend_on_no_batch(family, shape, tmp_path):
    reference = Reference(save_model(tmp_path, family, **shape))
    reference.greedy = reference.slow_greedy
    assert_matches_transformers(engine_of(tmp_path, step_tokens=70), reference, mixed_queries(words=30))


def test_mpts_own_name_for_its_length_is_read(tmp_path):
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
