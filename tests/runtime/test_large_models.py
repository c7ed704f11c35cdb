"""Tests accuracy on real models that are too large for CI. Run these tests with scripts/test-large.

In fp32, answers must match those of transformers. In bf16, they must be about as close to the fp32 answers as
transformers' own bf16 answers are.
"""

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
from tests.runtime.test_accuracy import assert_bf16_rule, english_queries
from tests.runtime.test_general_images import reference_reply
from tests.runtime.test_same_bits import comparable_values
from tests.support.engines import Reference, answer_all, assert_matches_transformers, engine_of

pytestmark = pytest.mark.large

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE4 = "ibm-granite/granite-4.0-350m"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
W4A16_GROUP_SIZE = 128


@pytest.fixture(autouse=True)
def use_two_threads_and_free_the_models():
    torch.set_num_threads(2)
    yield
    gc.collect()


def few_queries():
    """Return only three multiple-choice queries and two generations, since transformers is slow on these models."""
    queries = english_queries(2)
    return queries[:3] + queries[-2:]


@pytest.mark.parametrize("name", [GRANITE, SMOLLM3, GRANITE4, OLMO2])
def test_in_fp32(name):
    folder = find_checkpoint(name, revision=None).folder
    engine = engine_of(folder)
    assert "stock" not in engine.kernels  # "stock" would mean that the engine fell back to transformers' modules.
    assert_matches_transformers(engine, Reference(folder), few_queries())


@pytest.mark.skipif(not has_native_bf16(torch.device("cpu")), reason="transformers would take an hour")
@pytest.mark.parametrize("name", [GRANITE, SMOLLM3, GRANITE4, OLMO2])
def test_in_bf16(name):
    assert_bf16_rule(find_checkpoint(name, revision=None).folder, english_queries(12), "cpu")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", [GRANITE4, OLMO2])
def test_the_batch_changes_no_bit(name, precision):
    folder = find_checkpoint(name, revision=None).folder
    queries = english_queries(4)
    together = comparable_values(answer_all(engine_of(folder, precision), queries))
    apart = engine_of(folder, precision, step_tokens=37, max_batch=2)
    assert comparable_values(answer_all(apart, queries, order=range(len(queries))[::-1])) == together


def test_smollm2_in_4_bits(tmp_path):
    source = find_checkpoint("HuggingFaceTB/SmolLM2-1.7B-Instruct", revision=None).folder
    quantised = to_compressed_tensors(source, tmp_path / "model", "W4A16")

    # Dequantise the reference's weights by hand in fp32, because transformers would round them to bf16.
    reference = Reference(source)
    tensors = load_file(quantised / "model.safetensors")
    for name, layer in reference.model.named_modules():
        if f"{name}.weight_packed" in tensors:
            codes = unpack_from_int32(tensors[f"{name}.weight_packed"], 4, layer.weight.shape)
            scales = tensors[f"{name}.weight_scale"].float().repeat_interleave(W4A16_GROUP_SIZE, 1)
            layer.weight.data = codes * scales

    assert_matches_transformers(engine_of(quantised), reference, few_queries())


def test_smollm3_thinks_within_a_budget_and_then_follows_a_constraint():
    engine = batchrun.Engine(SMOLLM3, cache_bytes="200MB", precision="fp32")
    request = {"prompt": "What is 12 + 30?", "max_tokens": 30}
    (unlimited,) = engine.run([request | {"chat_template_kwargs": {"enable_thinking": True}}])
    (limited,) = engine.run([request | {"regex": "[0-9]+"}], thinking_budget=12)

    assert unlimited["text"] == ""  # Without a thinking budget, all 30 tokens go to reasoning.
    assert unlimited["token_ids"][:10] == limited["token_ids"][:10]
    assert 10 < len(limited["reasoning"]) < len(unlimited["reasoning"])
    assert unlimited["reasoning"].startswith(limited["reasoning"])
    assert "think>" not in limited["reasoning"]
    assert limited["text"].isdigit()
    assert limited["finish_reason"] == "eos"


def test_smolvlm_on_a_photograph_and_a_chart():
    from matplotlib.cbook import get_sample_data

    folder = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", revision=None).folder
    engine = batchrun.Engine(folder, precision="fp32")
    question = {"type": "text", "text": "What does this show?"}
    photograph = get_sample_data("grace_hopper.jpg", asfileobj=False)
    chart = Path(__file__).parents[1] / "fixtures" / "chart.png"

    for path in (photograph, chart):
        our_chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(path)}}, question]}]
        their_chat = [{"role": "user", "content": [{"type": "image", "image": PIL.Image.open(path)}, question]}]
        (row,) = engine.run([{"messages": our_chat}], max_tokens=12, logprobs=5)
        prompt_tokens, token_ids, first_logprobs = reference_reply(folder, their_chat, 12)

        assert row["prompt_tokens"] == prompt_tokens
        assert row["token_ids"] == token_ids
        top_probabilities = torch.tensor([entry["logprob"] for entry in row["top_logprobs"][0]]).exp()
        torch.testing.assert_close(top_probabilities, first_logprobs.topk(5).values.exp(), atol=1e-3, rtol=0)


def test_granite4_gives_the_names_that_a_schema_asks_for():
    """It writes a space after each colon. When that was forbidden, most of its names were ", "."""
    names = ["Anna", "Boris", "Chen", "Dora", "Emil", "Farid"]
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    requests = [{"prompt": f"{name} is 20. Give the name and age as JSON.", "json_schema": schema} for name in names]
    rows = batchrun.Engine(GRANITE4, cache_bytes="200MB").run(requests)
    assert [row["text"] for row in rows] == [f'{{"name":"{name}","age":20}}' for name in names]
