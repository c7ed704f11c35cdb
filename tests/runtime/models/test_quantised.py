"""Quantised checkpoints, against stock transformers on the weights that their codes stand for."""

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
from batchrun.runtime.models.quantised import gguf_tensors
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from benchmarks.quantise import to_compressed_tensors, to_gguf
from tests.runtime.test_accuracy import FAMILIES, assert_bf16_rule
from tests.support import quantised
from tests.support.cases import quick
from tests.support.engines import RememberingStock, assert_matches_stock, engine_of, mixed_queries
from tests.support.models import edit_json, save_model

FIXTURES = Path(__file__).parents[2] / "fixtures" / "quantised"
WIDE = {"intermediate_size": 128}


def assert_is_like(model, dense):
    stock = RememberingStock(dense)
    for options in ({"step_tokens": 50}, {"kernels": "plain"}):
        assert_matches_stock(engine_of(model, **options), stock, mixed_queries(1, words=30))
    assert_bf16_rule(dense, mixed_queries(documents=4, questions=10, words=20), "cpu", model)


def with_weights(source, target, weights, **config):
    shutil.copytree(source, target)
    save_file({name: each.contiguous() for name, each in weights.items()}, target / "model.safetensors")
    edit_json(target / "config.json", **config)
    return target


@pytest.mark.parametrize(
    ("preset", "changes"),
    quick(
        2,
        [
            ("W4A16_ASYM", {"group_size": 32}),
            ("W8A16", {}),
            ("FP8_BLOCK", {"block_structure": [16, 32]}),
            ("W4A16", {"group_size": 16}),
            ("W8A8", {}),
            ("FP8", {}),
            ("FP8_DYNAMIC", {}),
        ],
    ),
)
def test_compressed_tensors(preset, changes, tmp_path):
    changes = changes or ({"group_size": 32} if preset == "W8A16" else {})
    source = save_model(tmp_path / "source", "qwen2", **WIDE)
    model = to_compressed_tensors(source, tmp_path / "model", preset, **changes)
    unpacked = AutoModelForCausalLM.from_pretrained(model, quantization_config=CompressedTensorsConfig(dequantize=True))
    weights = {name: unpacked.state_dict()[name].float() for name in load_file(source / "model.safetensors")}
    assert not weights[name := "model.layers.0.mlp.up_proj.weight"].equal(load_file(source / "model.safetensors")[name])
    assert_is_like(model, with_weights(source, tmp_path / "dense", weights))


def test_fp8_blocks_in_a_mixture_of_experts(tmp_path, capsys):
    source, config = (
        save_model(tmp_path / "source", **FAMILIES["qwen3-moe"]),
        FineGrainedFP8Config(weight_block_size=(8, 16)),
    )
    writer, dense = Fp8Quantize(SimpleNamespace(quantization_config=config)), load_file(source / "model.safetensors")
    written = writer.convert({name: each for name, each in dense.items() if name.endswith("_proj.weight")})
    for name in written.keys() & dense.keys():
        dense[name] = written[name].float() * torch.kron(written[f"{name}_scale_inv"], torch.ones(8, 16))
    model = with_weights(source, tmp_path / "model", dense | written, quantization_config=config.to_dict())
    assert_is_like(model, with_weights(source, tmp_path / "dense", dense))
    assert "activations keep the full precision" in capsys.readouterr().out


def packed_model(name, folder):
    source, (bits, group, _) = save_model(folder / "source", **quantised.SHAPE), quantised.FIXTURES[name]
    others = {x: each for x, each in load_file(source / "model.safetensors").items() if "_proj" not in x}
    dense = {f"model.layers.0.{module}.weight": quantised.on_grid(name, module)[0] for module in quantised.MODULES}
    config = {"quant_method": name.split("-")[0], "bits": bits, "group_size": group}
    config |= {"checkpoint_format": "gptq_v2"} if "v2" in name else {}
    packed = load_file(FIXTURES / f"{name}.safetensors") | {"model.layers.0.mlp.up_proj.bias": torch.zeros(96)}
    model = with_weights(source, folder / "model", others | packed, quantization_config=config)
    return model, with_weights(source, folder / "dense", others | dense)


@pytest.mark.parametrize("name", quantised.FIXTURES)
def test_gptq_and_awq(name, tmp_path):
    assert_is_like(*packed_model(name, tmp_path))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized", "transform_config": {"u": 1}}, "transform"),
        ({"quant_method": "awq", "bits": 4}, "q_proj.weight"),  # Its tensors are GPTQ's.
        (None, "q_proj.weight is missing"),
    ],
)
def test_a_scheme_that_we_lack_is_named(config, named, tmp_path):
    model, _ = packed_model("gptq", tmp_path)
    edit_json(model / "config.json", quantization_config=config)
    with pytest.raises(Refusal, match=named):
        engine_of(model)


@pytest.mark.parametrize(
    ("family", "kind"),
    quick(2, [("llama-3", "Q4_0"), ("qwen3-moe", "Q8_0"), ("qwen2", "Q4_1"), ("mixtral", "Q5_1"), ("qwen3", "BF16")]),
)
def test_gguf(family, kind, tmp_path):
    shape = FAMILIES[family] | WIDE | {"shard_size": "1GB"}
    shape |= {"mlp_only_layers": [], "norm_topk_prob": True} if family == "qwen3-moe" else {}
    source, own = save_model(tmp_path / "source", **shape), gguf.GGMLQuantizationType[kind]
    dense = load_file(source / "model.safetensors")
    for name in (name for name, each in dense.items() if each.dim() > 1 and ".gate." not in name):
        dense[name] = torch.from_numpy(gguf.dequantize(gguf.quantize(dense[name].numpy(), own), own))
    assert_is_like(to_gguf(source, tmp_path / "model.gguf", kind), with_weights(source, tmp_path / "dense", dense))


@pytest.mark.parametrize("kind", gguf_tensors.BLOCK_TYPES)
def test_any_block_of_gguf_means_what_its_library_says(kind, tmp_path):
    own = gguf.GGMLQuantizationType[kind]
    size, block_bytes = gguf.GGML_QUANT_SIZES[own]
    data = np.random.default_rng(0).integers(256, size=(7, 3 * block_bytes), dtype=np.uint8)
    data[:, 1::2] &= 0xBF  # No scale is then infinite.
    (file := tmp_path / "blocks").write_bytes(data.tobytes())
    read = gguf_tensors.read_tensor(GgufCheckpoint("", tmp_path, file=file), Entry(kind, (7, 3 * size), 0, data.size))
    np.testing.assert_allclose(read.float(), gguf.dequantize(data, own), rtol=1e-5, atol=1e-4)
    assert read.codes.nbytes == 7 * 3 * size // (2 if kind[1] == "4" else 1)


@pytest.mark.slow
def test_a_ggufs_tokenizer_is_its_models_own(smol, tmp_path):
    source = save_model(tmp_path / "source", vocab_size=49152, hidden_size=32, num_hidden_layers=1)
    AutoTokenizer.from_pretrained(smol).save_pretrained(source)
    loaded = load_tokenizer(find_gguf(str(to_gguf(source, tmp_path / "m.gguf", split="smollm")), None, None), None)
    text = "<|im_start|>In  1999, they'd paid £12,345.60\n\n  for 日本語.\t 42nd<|im_end|>"
    assert loaded.backend.encode(text).ids == Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text).ids


def test_a_gguf_job_resumes_and_what_cannot_be_read_is_refused(job, tiny_model, tmp_path):
    job.model = to_gguf(tiny_model, tmp_path / "model.gguf", split="mystery")
    job.write([{"id": 1, "prompt": "the rent", "max_tokens": 5}])
    job.run("--precision", "fp32", status=2)
    assert "mystery is not supported; give the original model as --tokenizer" in job.log
    assert [job.run("--tokenizer", tiny_model, "--precision", "fp32")["computed"] for _ in range(2)] == [1, 0]
    (expected,) = batchrun.Engine(tiny_model, precision="fp32").run([{"prompt": "the rent", "max_tokens": 5}])
    assert job.rows()["1", None]["text"] == expected["text"]
    with pytest.raises(Refusal, match="quantised already"):
        batchrun.Engine(packed_model("awq", tmp_path)[0], precision="int8")
    with pytest.raises(Refusal, match="TQ1_0, which is not supported"):
        wide = save_model(tmp_path / "wide", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
        batchrun.Engine(to_gguf(wide, tmp_path / "ternary.gguf", "TQ1_0"))
    job.model.write_bytes(job.model.read_bytes()[:-999])
    with pytest.raises(Refusal, match="not a whole GGUF file"):
        batchrun.Engine(job.model)
