"""Runs the real sizing code for real models' configs on cards of each size. The models' tensors take no memory."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.core.errors import Refusal
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime import dummy_steps, sizing
from batchrun.runtime.device import hardware
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.weights import PRECISIONS, Weights, in_memory
from benchmarks.random_models import SHAPES
from tests.support.engines import engine_of
from tests.support.models import save_model

META = torch.device("meta")
# The mebibytes that the smallest common card of each size offers: a T4, an L4 or an A10G, an A100 and an H100.
CARD_MIB = {16: 14_910, 24: 22_478, 40: 40_300, 80: 81_000}
CONTEXT_BYTES = 600e6  # An allowance for CUDA's own context, its libraries and the compiled kernels.


@cache
def model_without_memory(name, precision):
    """Return batchrun's decoder for a model, and the bytes of its weights."""
    hf_config = AutoConfig.for_model(**SHAPES[name])
    with META:
        model = AutoModelForCausalLM.from_config(hf_config, dtype=PRECISIONS[precision])
    family = FAMILIES[hf_config.model_type]
    config = family.describe(hf_config)
    kernels = PlainKernels(META, PRECISIONS[precision])
    kernels.can_be_captured = precision == "bf16"  # An older card has no graphs.
    with pytest.MonkeyPatch.context() as monkeypatch:
        weights = Weights(in_memory(model.state_dict()), PRECISIONS[precision], Refusal)
        monkeypatch.setattr(family, "open_weights", lambda *_: weights)
        decoder = family(config, LoadConfig(None, precision, EngineOptions()), [kernels], None, candidate_ids=[])
    return decoder, sum(parameter.nbytes for parameter in model.parameters())


@pytest.fixture
def sizes_on(monkeypatch):
    def sizes(name, gigabytes, precision="bf16", **options):
        decoder, weight_bytes = model_without_memory(name, precision)
        free_bytes = (CARD_MIB[gigabytes] << 20) - CONTEXT_BYTES - weight_bytes
        monkeypatch.setattr(sizing, "free_bytes", lambda device: free_bytes)
        load_config = LoadConfig(None, precision, EngineOptions(**options))
        chosen = sizing.choose_sizes(load_config, decoder.config, decoder, "cuda")
        assert chosen.cache_bytes + decoder.workspace_bytes(chosen.step_tokens, chosen.max_batch) < free_bytes
        return chosen

    return sizes


@pytest.mark.parametrize(
    ("name", "gigabytes", "precision", "min_tokens", "min_step_tokens"),
    [
        ("qwen3-4b", 16, "fp16", 32_000, 2048),
        ("qwen3-8b", 24, "bf16", 28_000, 2048),
        ("qwen3-8b", 40, "bf16", 110_000, 8192),
        ("qwen3-8b", 80, "bf16", 370_000, 8192),
        ("qwen3-30b-a3b", 80, "bf16", 150_000, 4096),
        ("gemma-4-e2b", 24, "bf16", 400_000, 2048),
    ],
)
def test_the_cache_that_a_model_gets_on_a_card(sizes_on, name, gigabytes, precision, min_tokens, min_step_tokens):
    sizes = sizes_on(name, gigabytes, precision)
    assert sizes.num_slots >= min_tokens
    assert sizes.step_tokens >= min_step_tokens


def test_sizes_that_the_user_sets_are_kept(sizes_on):
    sizes = sizes_on("qwen3-8b", 24, step_tokens=8192)
    assert sizes.step_tokens == 8192
    assert sizes.max_batch < 1024


def test_a_dummy_step_that_needs_more_than_the_estimate_shrinks_the_step_or_the_cache(tiny_model, monkeypatch):
    engine = engine_of(tiny_model)
    decoder = engine.network
    peaks = iter([torch.OutOfMemoryError(), 300e6, 200e6])

    def max_memory_allocated(device):
        peak = next(peaks)
        if isinstance(peak, Exception):
            raise peak
        return peak

    cuda = SimpleNamespace(
        memory_allocated=lambda device: 0,
        reset_peak_memory_stats=lambda device: None,
        max_memory_allocated=max_memory_allocated,
    )
    monkeypatch.setattr(dummy_steps.torch, "cuda", cuda)
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 1e9)
    monkeypatch.setitem(sizing._STEP_TOKENS, "cuda", 1024)
    decoder.devices = {torch.device("cuda"): 1.0}
    sizes = sizing.choose_sizes(LoadConfig(None, "fp32", EngineOptions()), decoder.config, decoder, "cuda")
    assert (sizes.step_tokens, sizes.max_batch) == (256, 256)
    assert sizes.cache_bytes == pytest.approx(900e6 - 200e6, rel=0.001)


@pytest.mark.parametrize(("family", "expected"), [("qwen3", "fp16"), ("gemma2", "fp32")])
def test_a_gpu_without_bf16_takes_fp16_except_for_gemma(family, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: False)
    checkpoint = find_checkpoint(str(save_model(tmp_path, family, head_dim=16)), revision=None)
    assert checkpoint.precision_on(hardware.native_precision([torch.device("cuda", 0)])) == expected
    assert checkpoint.precision_on(hardware.native_precision([torch.device("cpu")])) == "fp32"
