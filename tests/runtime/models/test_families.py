"""Tests what is particular to Gemma 4, gpt-oss and long Phi prompts. test_accuracy.py has the usual checks."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from batchrun.runtime.models.layers import Layer
from benchmarks.random_models import SHAPES
from tests.runtime.models.test_quantised import assert_matches_dense_model, with_weights
from tests.runtime.test_accuracy import FAMILIES, assert_bf16_rule
from tests.support.engines import Reference, answer_all, assert_matches_transformers, engine_of, mixed_queries
from tests.support.models import SHAPE, VOCABULARY, save_model, tokenizer_of


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("gemma4"), **FAMILIES["gemma4-small"])


def test_gemma4_runs_the_layers_that_share_keys_only_for_the_rows_that_are_read(gemma4, monkeypatch):
    engine = engine_of(gemma4, step_tokens=60)
    num_rows = dict.fromkeys(engine.network.layers, 0)
    forward = Layer.forward

    def counted(layer, residual, *arguments):
        num_rows[layer] += len(residual)
        return forward(layer, residual, *arguments)

    monkeypatch.setattr(Layer, "forward", counted)
    answer_all(engine, [Query(Settings(max_tokens=1), prompt_token_ids=list(range(5, 205)))])
    assert list(num_rows.values()) == [200, 200, 200, 1, 1, 1]
    assert [len(layer_cache) for layer_cache in engine.cache.layers] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("options", [{"step_tokens": 23}, {"kernels": "plain"}, {"tap_layers": (4,)}])
def test_gemma4_scores_every_token_of_a_prompt(gemma4, options):
    token_ids = list(range(5, 75))
    query = Query(Settings(max_tokens=1, prompt_logprobs=1), prompt_token_ids=token_ids)
    (answer,) = answer_all(engine_of(gemma4, **options), [query])
    logprobs = Reference(gemma4).model(torch.tensor([token_ids])).logits[0, :-1].log_softmax(1)
    expected = logprobs[range(len(logprobs)), token_ids[1:]].tolist()
    assert [entry["logprob"] for entry in answer.prompt_logprobs[-len(expected) :]] == pytest.approx(expected, abs=1e-3)


def test_layers_that_share_keys_cannot_be_spread_over_devices(gemma4):
    with pytest.raises(Refusal, match="--gpus-per-worker does not work with the layers of this gemma4_text"):
        engine_of(gemma4, device="cpu,cpu")


def test_gemma4_with_a_vision_tower_runs_its_text_on_the_tuned_path(tmp_path):
    text_config = SHAPE | {name: value for name, value in FAMILIES["gemma4-small"].items() if name != "family"}
    vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
    save_model(tmp_path, "gemma4", text_config=text_config, vision_config=vision_config, eos_token_id=2)
    engine = engine_of(tmp_path)
    assert_matches_transformers(engine, Reference(tmp_path), mixed_queries(1, words=20))
    assert "stock" not in engine.kernels
    assert "only the text model of gemma4" in engine.renderer.no_pictures


def test_gpt_oss_in_mxfp4_matches_its_dense_weights(tmp_path):
    source = save_model(tmp_path / "source", **FAMILIES["gpt-oss"])
    dense = load_file(source / "model.safetensors")
    packed = dict(dense)
    torch.manual_seed(0)
    for name in [name for name in dense if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        exponents = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": exponents}
        dense[name] = convert_moe_packed_tensors(blocks, exponents).float()
    model = with_weights(source, tmp_path / "model", packed, quantization_config={"quant_method": "mxfp4"})
    assert_matches_dense_model(model, with_weights(source, tmp_path / "dense", dense))


def test_granite4_with_mamba_layers_takes_the_general_path(tmp_path):
    save_model(tmp_path, **FAMILIES["granite4"] | {"layer_types": ["mamba", "attention"], "mamba_d_state": 8})
    assert "stock" in engine_of(tmp_path).kernels


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("options", [{}, {"speculate": "ngram", "draft_tokens": 3}])
def test_phi_changes_its_frequencies_when_a_sequence_grows_long(tmp_path, options, runs_ahead):
    """Transformers, given each whole sequence, uses the long frequencies for all of it once it has over 100 tokens."""
    save_model(tmp_path, **FAMILIES["phi4-longrope"])
    shared = [5 + index % 9 for index in range(150)]
    queries = [Query(Settings(max_tokens=12), prompt_token_ids=shared[:length]) for length in (60, 95, 100, 101, 150)]
    engine = engine_of(tmp_path, **options)
    engine.runs_ahead = runs_ahead
    assert engine.renderer.max_length == 1024
    reference = Reference(tmp_path)
    for query, answer in zip(queries, answer_all(engine, queries), strict=True):
        assert answer.token_ids == reference.slow_greedy(render(engine.renderer, query)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4-e2b", "gpt-oss-20b"])
def test_a_real_config_with_narrower_layers_meets_the_accuracy_rule(name, tmp_path):
    """The layers, heads, windows, experts and RoPE are those of the real model, and transformers draws the weights."""
    narrow = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "eos_token_id": 2}
    narrow |= {"vocab_size_per_layer_input": VOCABULARY} if "gemma" in name else {}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name] | narrow), dtype=torch.bfloat16)
    for weight_name, weight in model.named_parameters():
        # Gemma 4 leaves it to this weight to scale the scores. At its initial 1, they are so large that transformers
        # in fp32 differs from itself in fp64 by more than the rule allows.
        if weight_name.endswith("q_norm.weight"):
            weight.data.fill_(len(weight) ** -0.5)
    model.save_pretrained(tmp_path)
    tokenizer_of("bytes").save_pretrained(tmp_path)
    engine = engine_of(tmp_path)
    assert "stock" not in engine.kernels
    assert_matches_transformers(engine, Reference(tmp_path), mixed_queries(documents=1, questions=2, words=450))
    assert_bf16_rule(tmp_path, mixed_queries(documents=3, questions=8, words=20), "cpu")
