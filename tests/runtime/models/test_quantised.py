"""Compares batchrun on quantised checkpoints with transformers on the dequantised ("dense") weights.

`slow_after(n, cases)` marks all but the first n cases as slow. The `split` of `to_gguf` is llama.cpp's name for the
pre-tokenizer, and "mystery" is one that batchrun does not know.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import batchrun
from batchrun.checkpoints.gguf_file import Entry, GgufCheckpoint, find_gguf
from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.models.quantised import gguf_tensors
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from benchmarks.quantise import to_compressed_tensors, to_gguf
from tests.runtime.test_accuracy import FAMILIES, assert_bf16_rule
from tests.support import quantised
from tests.support.cases import slow_after
from tests.support.engines import RememberingReference, assert_matches_transformers, engine_of, mixed_queries
from tests.support.models import edit_json, prose, save_model

FIXTURES = Path(__file__).parents[2] / "fixtures" / "quantised"
WIDE = {"intermediate_size": 128}  # Unlike the tiny model's 112, this divides into groups of 32 weights.


def assert_matches_dense_model(model, dense, bf16_queries=None):
    """Check a quantised model against transformers on `dense`, which holds the same weights in floating point."""
    reference = RememberingReference(dense)
    for options in ({"step_tokens": 50}, {"kernels": "plain"}):
        assert_matches_transformers(engine_of(model, **options), reference, mixed_queries(1, words=30))
    # In bf16, our error may be only a little larger than that of transformers.
    bf16_queries = bf16_queries or mixed_queries(documents=4, questions=10, words=20)
    assert_bf16_rule(dense, bf16_queries, "cpu", model)


def unrelated_decisions(count):
    """Return decisions that each have a document of their own."""
    decisions = []
    for seed in range(count):
        choices = [prose(seed + option, 2) for option in range(2 + seed % 4)]
        decisions.append(Query(Settings(), document=prose(seed, 40), question=prose(seed, 6), choices=choices))
    return decisions


def with_weights(source, target, weights, **config):
    """Copy a model with other weights and some changes to its config, and return the copy's folder."""
    shutil.copytree(source, target)
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, target / "model.safetensors")
    edit_json(target / "config.json", **config)
    return target


@pytest.mark.parametrize(
    ("preset", "changes"),
    slow_after(
        2,
        [
            ("W4A16_ASYM", {"group_size": 32}),
            ("W8A16", {"group_size": 32}),
            ("FP8_BLOCK", {"block_structure": [16, 32]}),
            ("W4A16", {"group_size": 16}),
            ("W8A8", {}),
            ("FP8", {}),
            ("FP8_DYNAMIC", {}),
        ],
    ),
)
def test_compressed_tensors_match_their_dense_weights(preset, changes, tmp_path):
    source = save_model(tmp_path / "source", "qwen2", **WIDE)
    model = to_compressed_tensors(source, tmp_path / "model", preset, **changes)
    unpacked = AutoModelForCausalLM.from_pretrained(model, quantization_config=CompressedTensorsConfig(dequantize=True))
    original = load_file(source / "model.safetensors")
    weights = {name: unpacked.state_dict()[name].float() for name in original}
    quantised_name = "model.layers.0.mlp.up_proj.weight"
    assert not weights[quantised_name].equal(original[quantised_name])
    assert_matches_dense_model(model, with_weights(source, tmp_path / "dense", weights))


def test_fp8_blocks_in_a_mixture_of_experts(tmp_path, capsys):
    source = save_model(tmp_path / "source", **FAMILIES["qwen3-moe"])
    config = FineGrainedFP8Config(weight_block_size=(8, 16))
    writer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    dense = load_file(source / "model.safetensors")
    written = writer.convert({name: tensor for name, tensor in dense.items() if name.endswith("_proj.weight")})
    for name in written.keys() & dense.keys():
        scale_of_each_weight = torch.kron(written[f"{name}_scale_inv"], torch.ones(8, 16))
        dense[name] = written[name].float() * scale_of_each_weight
    model = with_weights(source, tmp_path / "model", dense | written, quantization_config=config.to_dict())
    assert_matches_dense_model(model, with_weights(source, tmp_path / "dense", dense))
    assert "activations keep the full precision" in capsys.readouterr().out


def packed_model(name, folder):
    """Save a model with the packed GPTQ or AWQ weights of a fixture, and its dense equivalent. Return both folders."""
    source = save_model(folder / "source", **quantised.SHAPE)
    fixture = quantised.FIXTURES[name]
    unquantised = {key: tensor for key, tensor in load_file(source / "model.safetensors").items() if "_proj" not in key}
    dense = {f"model.layers.0.{module}.weight": quantised.on_grid(name, module).weight for module in quantised.MODULES}
    config = {"quant_method": name.split("-")[0], "bits": fixture.bits, "group_size": fixture.group_size}
    if "v2" in name:
        config["checkpoint_format"] = "gptq_v2"
    # Old GPTQ tools save an all-zero bias for a module that has none. It must be ignored.
    packed = load_file(FIXTURES / f"{name}.safetensors") | {"model.layers.0.mlp.up_proj.bias": torch.zeros(96)}
    model = with_weights(source, folder / "model", unquantised | packed, quantization_config=config)
    return model, with_weights(source, folder / "dense", unquantised | dense)


@pytest.mark.parametrize("name", quantised.FIXTURES)
def test_gptq_and_awq_match_their_dense_weights(name, tmp_path):
    assert_matches_dense_model(*packed_model(name, tmp_path))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized", "transform_config": {"u": 1}}, "transform"),
        ({"quant_method": "awq", "bits": 4}, "q_proj.weight"),  # The config says AWQ, but the tensors are GPTQ's.
        (None, "q_proj.weight is missing"),
    ],
)
def test_an_unsupported_scheme_is_named_in_the_refusal(config, named, tmp_path):
    model, _ = packed_model("gptq", tmp_path)
    edit_json(model / "config.json", quantization_config=config)
    with pytest.raises(Refusal, match=named):
        engine_of(model)


@pytest.mark.parametrize(
    ("family", "kind"),
    slow_after(
        2, [("llama-3", "Q4_0"), ("qwen3-moe", "Q8_0"), ("qwen2", "Q4_1"), ("mixtral", "Q5_1"), ("qwen3", "BF16")]
    ),
)
def test_a_gguf_file_matches_its_dense_weights(family, kind, tmp_path):
    shape = FAMILIES[family] | WIDE | {"shard_size": "1GB"}
    if family == "qwen3-moe":
        shape |= {"mlp_only_layers": [], "norm_topk_prob": True}
    source = save_model(tmp_path / "source", **shape)
    ggml_type = gguf.GGMLQuantizationType[kind]
    dense = load_file(source / "model.safetensors")
    for name, tensor in dense.items():
        if tensor.dim() > 1 and ".gate." not in name:  # Norms and routers are not quantised.
            blocks = gguf.quantize(tensor.numpy(), ggml_type)
            dense[name] = torch.from_numpy(gguf.dequantize(blocks, ggml_type))
    model = to_gguf(source, tmp_path / "model.gguf", kind)
    # In either engine, rounding now and then sends a token to another expert, which moves every answer about its
    # document. In the tiny Mixtral that is 50 times the usual error, so a mean over four documents is mostly luck.
    bf16_queries = unrelated_decisions(400) if family == "mixtral" else None
    assert_matches_dense_model(model, with_weights(source, tmp_path / "dense", dense), bf16_queries)


@pytest.mark.parametrize("kind", gguf_tensors.BLOCK_TYPES)
def test_random_gguf_blocks_dequantise_as_in_the_gguf_library(kind, tmp_path):
    ggml_type = gguf.GGMLQuantizationType[kind]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    num_rows = 7
    blocks_per_row = 3
    data = np.random.default_rng(0).integers(256, size=(num_rows, blocks_per_row * block_bytes), dtype=np.uint8)
    data[:, 1::2] &= 0xBF  # Clear the top exponent bit of every fp16, so that no scale is infinite.
    file = tmp_path / "blocks"
    file.write_bytes(data.tobytes())
    entry = Entry(kind, (num_rows, blocks_per_row * block_size), offset=0, size=data.size)

    matrix = gguf_tensors.read_tensor(GgufCheckpoint("", tmp_path, file=file), entry)

    np.testing.assert_allclose(matrix.float(), gguf.dequantize(data, ggml_type), rtol=1e-5, atol=1e-4)
    # The matrix must stay quantised in memory.
    codes_per_byte = 2 if kind.startswith("Q4") else 1
    assert matrix.codes.nbytes == num_rows * blocks_per_row * block_size // codes_per_byte


@pytest.mark.slow
def test_a_gguf_tokenizer_matches_that_of_the_original_model(smol, tmp_path):
    source = save_model(tmp_path / "source", vocab_size=49152, hidden_size=32, num_hidden_layers=1)
    AutoTokenizer.from_pretrained(smol).save_pretrained(source)
    model = to_gguf(source, tmp_path / "m.gguf", split="smollm")
    loaded = load_tokenizer(find_gguf(str(model), revision=None, tokenizer=None), day=None)
    text = "<|im_start|>In  1999, they'd paid £12,345.60\n\n  for 日本語.\t 42nd<|im_end|>"
    assert loaded.backend.encode(text).ids == Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text).ids


def test_a_gguf_job_with_an_unknown_tokenizer_runs_and_resumes_once_it_is_given_one(job, tiny_model, tmp_path):
    job.model = to_gguf(tiny_model, tmp_path / "model.gguf", split="mystery")
    job.write([{"id": 1, "prompt": "the rent", "max_tokens": 5}])
    job.run("--precision", "fp32", status=2)
    assert "mystery is not supported; give the original model as --tokenizer" in job.log
    flags = ["--tokenizer", tiny_model, "--precision", "fp32"]
    assert job.run(*flags)["computed"] == 1
    assert job.run(*flags)["computed"] == 0
    (expected,) = batchrun.Engine(tiny_model, precision="fp32").run([{"prompt": "the rent", "max_tokens": 5}])
    assert job.rows()["1", None]["text"] == expected["text"]


def test_a_quantised_model_is_not_quantised_again(tmp_path):
    model, _ = packed_model("awq", tmp_path)
    with pytest.raises(Refusal, match="quantised already"):
        batchrun.Engine(model, precision="int8")


def test_an_unsupported_gguf_type_is_refused(tmp_path):
    wide = save_model(tmp_path / "wide", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    model = to_gguf(wide, tmp_path / "ternary.gguf", "TQ1_0")
    with pytest.raises(Refusal, match="TQ1_0, which is not supported"):
        batchrun.Engine(model)


def test_a_gguf_file_that_is_cut_short_is_refused(tiny_model, tmp_path):
    model = to_gguf(tiny_model, tmp_path / "model.gguf", split="mystery")
    model.write_bytes(model.read_bytes()[:-999])
    with pytest.raises(Refusal, match="not a whole GGUF file"):
        batchrun.Engine(model)
