"""Tests checkpoints with tensors that batchrun does not load.

Such a model is refused if ignoring the tensors would change its answers. Otherwise it must run normally.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchrun.core.errors import Refusal
from tests.support.engines import Reference, ask, assert_matches_transformers, engine_of
from tests.support.models import edit_json, save_model

GENERAL = "olmo3"  # A family that runs on the modules of transformers.
TUNED = "llama"  # A family that runs on batchrun's own network.
FP8_MAX = 448
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


def add_tensors(model, tensors):
    save_file(load_file(model / "model.safetensors") | tensors, model / "model.safetensors")


def quantise_like_modelopt(model):
    """Store the weights in FP8 with a scale beside each, as NVIDIA's ModelOpt does. config.json is unchanged."""
    tensors = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            scale = weight.abs().max() / FP8_MAX
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scale
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.1)
    add_tensors(model, tensors)
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')


@pytest.mark.parametrize("family", [GENERAL, TUNED, "olmoe"])
def test_modelopt_fp8_is_refused(family, tmp_path):
    options = {"num_experts": 2, "num_experts_per_tok": 1} if family == "olmoe" else {}
    model = save_model(tmp_path, family, **options)
    quantise_like_modelopt(model)
    with pytest.raises(Refusal, match=r"ModelOpt's; give the unquantised model.*--engine vllm"):
        engine_of(model)


@pytest.mark.parametrize("family", [GENERAL, TUNED])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.bias", "model.layers.2.mlp.up_proj.weight"])
def test_a_tensor_that_would_change_the_answers_is_refused(family, name, tmp_path):
    # According to its config, the model has no biases, and only layers 0 and 1.
    add_tensors(save_model(tmp_path, family), {name: torch.ones(112)})
    with pytest.raises(Refusal, match=f"no place for the weight {name}"):
        engine_of(tmp_path)


@pytest.mark.parametrize("family", [GENERAL, TUNED])
def test_tensors_that_cannot_affect_the_answers_are_ignored(family, tmp_path):
    reference = Reference(save_model(tmp_path, family, tie_word_embeddings=True))
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.k_scale",
        "model.layers.2.eh_proj.weight",  # `num_nextn_predict_layers` below makes this a multi-token prediction layer.
        "mtp.fc.weight",
        "model.vision_tower.encoder.layers.0.mlp.fc1.weight",
        "multi_modal_projector.linear_1.weight",
        "v_head.summary.weight",
    ]
    add_tensors(tmp_path, {name: torch.ones(4) for name in names})
    # An all-zero bias is harmless too, and so is a copy of the tied embeddings.
    add_tensors(tmp_path, {"model.layers.0.mlp.up_proj.bias": torch.zeros(112)})
    add_tensors(tmp_path, {"lm_head.weight": reference.model.lm_head.weight.data.clone()})
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert_matches_transformers(engine_of(tmp_path), reference, [ask("the rent", max_tokens=3)])


def test_the_zero_biases_that_gptq_gives_to_mixtrals_experts_are_ignored(tmp_path):
    reference = Reference(save_model(tmp_path, "mixtral", **EXPERTS))
    weights = load_file(tmp_path / "model.safetensors")
    biases = {name.replace("weight", "bias"): torch.zeros(len(weights[name])) for name in weights if "moe" in name}
    assert "model.layers.0.block_sparse_moe.experts.1.w2.bias" in biases
    add_tensors(tmp_path, biases)
    assert_matches_transformers(engine_of(tmp_path), reference, [ask("the rent", max_tokens=3)])


def test_an_option_that_only_the_models_own_code_reads_is_refused(tmp_path):
    save_model(tmp_path, "mixtral", **EXPERTS)
    edit_json(tmp_path / "config.json", clip_qkv=8, auto_map={"AutoModelForCausalLM": "modeling.Clipped"})
    with pytest.raises(Refusal, match=r"clip_qkv.*own code"):
        engine_of(tmp_path)
