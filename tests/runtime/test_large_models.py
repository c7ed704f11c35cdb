"""The accuracy rule on real models that are too large for CI. scripts/test-large runs it."""

import gc
from pathlib import Path

import PIL.Image
import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32
from safetensors.torch import load_file

import batchrun
from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.runtime.device.hardware import has_native_bf16
from benchmarks.quantise import to_compressed_tensors
from tests.runtime.test_accuracy import assert_bf16_rule, real_queries
from tests.runtime.test_general_images import stock_reply
from tests.support.engines import Stock, assert_matches_stock, engine_of

pytestmark = pytest.mark.large
GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"


@pytest.fixture(autouse=True)
def all_cores():
    torch.set_num_threads(2)
    yield
    gc.collect()


@pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
def test_in_fp32(name):
    folder = find_checkpoint(name, None).folder
    engine, queries = engine_of(folder), real_queries(2)
    assert "stock" not in engine.kernels
    assert_matches_stock(engine, Stock(folder), queries[:3] + queries[-2:])


@pytest.mark.skipif(not has_native_bf16(torch.device("cpu")), reason="stock transformers would take an hour")
@pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
def test_in_bf16(name):
    assert_bf16_rule(find_checkpoint(name, None).folder, real_queries(12), "cpu")


def test_smollm2_in_4_bits(tmp_path):
    source = find_checkpoint("HuggingFaceTB/SmolLM2-1.7B-Instruct", None).folder
    folder, stock, queries = to_compressed_tensors(source, tmp_path / "model", "W4A16"), Stock(source), real_queries(2)
    stored = load_file(folder / "model.safetensors")
    for name, layer in stock.model.named_modules():  # transformers would round each code times its scale to bf16.
        if (packed := stored.get(f"{name}.weight_packed")) is not None:
            scales = stored[f"{name}.weight_scale"].float().repeat_interleave(128, 1)
            layer.weight.data = unpack_from_int32(packed, 4, layer.weight.shape) * scales
    assert_matches_stock(engine_of(folder), stock, queries[:3] + queries[-2:])


def test_smollm3_thinks_within_a_budget_and_then_follows_a_constraint():
    engine = batchrun.Engine(SMOLLM3, cache_bytes="200MB", precision="fp32")
    request = {"prompt": "What is 12 + 30?", "max_tokens": 30}
    (free,) = engine.run([request | {"chat_template_kwargs": {"enable_thinking": True}}])
    (bound,) = engine.run([request | {"regex": "[0-9]+"}], thinking_budget=12)
    assert free["text"] == "" and free["token_ids"][:10] == bound["token_ids"][:10]
    assert 10 < len(bound["reasoning"]) < len(free["reasoning"]) and free["reasoning"].startswith(bound["reasoning"])
    assert "think>" not in bound["reasoning"] and bound["text"].isdigit() and bound["finish_reason"] == "eos"


def test_smolvlm_on_a_photograph_and_a_chart():
    from matplotlib.cbook import get_sample_data

    folder = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", None).folder
    engine, question = batchrun.Engine(folder, precision="fp32"), {"type": "text", "text": "What does this show?"}
    for path in (get_sample_data("grace_hopper.jpg", asfileobj=False), Path(__file__).parents[2] / "docs/curves.png"):
        ours = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(path)}}, question]}]
        (row,) = engine.run([{"messages": ours}], max_tokens=12, logprobs=5)
        theirs = [{"role": "user", "content": [{"type": "image", "image": PIL.Image.open(path)}, question]}]
        length, tokens, logprobs = stock_reply(folder, theirs, 12)
        assert (row["prompt_tokens"], row["token_ids"]) == (length, tokens)
        found = torch.tensor([each["logprob"] for each in row["top_logprobs"][0]]).exp()
        torch.testing.assert_close(found, logprobs.topk(5).values.exp(), atol=1e-3, rtol=0)
