"""Tests that batchrun refuses to load a model that it would run incorrectly, and that the error names the cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchrun.core.errors import Refusal
from tests.support.engines import engine_of
from tests.support.models import edit_json

UP_PROJ_WEIGHT = "model.layers.1.mlp.up_proj.weight"
FILE_NAMES = ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "mystery", "rope_theta": 1e4}}, "mystery"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"model_type": "mystery"}, "mystery"),
        ({"intermediate_size": 96}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
    ],
)
def test_an_unsupported_config_is_refused(model, changes, message):
    edit_json(model / "config.json", **changes)
    with pytest.raises(Refusal, match=message):
        engine_of(model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop(UP_PROJ_WEIGHT), f"{UP_PROJ_WEIGHT} is missing"),
        (lambda weights: weights.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda weights: weights.update({UP_PROJ_WEIGHT: weights[UP_PROJ_WEIGHT].to(torch.int8)}), "quantised"),
        (lambda weights: weights.update({"model.layers.0.mlp.up_proj.bias": torch.ones(112)}), "up_proj.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused(model, tiny_model, damage, message):
    weights = load_file(tiny_model / "model.safetensors")
    damage(weights)
    save_file(weights, model / "model.safetensors")
    with pytest.raises(Refusal, match=message):
        engine_of(model)


def test_a_tokenizer_that_loses_spaces_is_refused(model):
    edit_json(model / "tokenizer.json", pre_tokenizer={"type": "WhitespaceSplit"}, decoder={"type": "Fuse"})
    with pytest.raises(Refusal, match=r"into 'therentofthemonth'; upgrade transformers"):
        engine_of(model)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_a_file_that_is_cut_short_is_refused(model, file_name):
    path = model / file_name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(Refusal, match=file_name.removesuffix(".json")):
        engine_of(model)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_a_missing_file_is_refused(model, file_name):
    (model / file_name).unlink()
    with pytest.raises(Refusal, match=f"{file_name} is missing"):
        engine_of(model)
