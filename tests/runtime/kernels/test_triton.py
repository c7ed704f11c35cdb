"""Tests the Triton kernels on a GPU if there is one, and otherwise in Triton's interpreter, which has no bf16.

A "step" is one forward pass, with a "row" for each token. A "segment" is a range of the KV cache that a range of rows
attends to. The attention kernel cuts the segments into "pieces", each a block of queries against a block of keys, which
it computes in parallel. `group` is the number of query heads that share a KV head.

`slow_after(n, cases)` marks all but the first n cases as slow.
"""

import inspect
import random
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.runtime.config import Nonlinearities
from batchrun.runtime.kernels import selection
from batchrun.runtime.kernels.plain import DEFAULT_NONLINEARITIES, NO_WINDOW, PlainKernels
from batchrun.runtime.kernels.triton import pieces
from batchrun.runtime.kernels.triton.card import Card
from batchrun.runtime.kernels.triton.launches import TritonKernels
from batchrun.runtime.models.config import read_config
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.step import Segment, Step, span_list
from batchrun.runtime.scheduling.tree import RadixNode
from tests.runtime.kernels.test_delta import assert_delta_rule_is_right
from tests.runtime.kernels.test_kernels import (
    GEMMA_NONLINEARITIES,
    assert_attention_is_right,
    assert_gpt_oss_kernels_are_right,
    assert_row_operations_match_their_twins,
    attend_row_by_row,
    flash_stand_in,
    random_steps,
)
from tests.runtime.kernels.test_products import (
    ExpertCase,
    assert_experts_are_right,
    assert_quantised_products_are_right,
)
from tests.runtime.test_decoding import assert_filters_are_right, assert_random_bits_are_numpys
from tests.support import torch_signatures
from tests.support.cases import slow_after

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
HALF_PRECISION = torch.bfloat16 if HAS_GPU else torch.float16
DTYPES = [torch.float32, HALF_PRECISION]


def on_any_gpu(test):
    """Mark a test for the GPU suite if there is a GPU. Without one, it runs in the interpreter."""
    return pytest.mark.gpu(test) if HAS_GPU else test


def triton_kernels(heads=(1, 1, 16), dtype=torch.float32, nonlinearities=DEFAULT_NONLINEARITIES):
    """Return the kernels. `heads` is the tuple (query heads, KV heads, head size)."""
    # `Card` describes the GPU. The interpreter gets a made-up one.
    card = Card.of(DEVICE) if HAS_GPU else Card(capability=90, processors=4)
    return TritonKernels(DEVICE, dtype, card, heads, nonlinearities)


def assert_step_is_right(step, heads, window=NO_WINDOW, nonlinearities=DEFAULT_NONLINEARITIES):
    torch.manual_seed(0)
    query_heads, kv_heads, dim = heads
    cache = torch.randn(2, kv_heads, 3000, dim)
    queries = 2 * torch.randn(len(step.positions), query_heads, dim)
    attend = triton_kernels(heads, nonlinearities=nonlinearities).plan_attention(step, window)
    got = attend(queries.to(DEVICE), cache.to(DEVICE))
    expected = attend_row_by_row(step, window, queries, cache, nonlinearities.score_cap)
    torch.testing.assert_close(got.cpu().double(), expected, atol=2e-5, rtol=0)


@on_any_gpu
@pytest.mark.parametrize("dtype", slow_after(1 if HAS_GPU else 0, [HALF_PRECISION, torch.float32]))
def test_attention_on_random_trees(dtype):
    num_seeds = 4 if HAS_GPU or dtype == torch.float32 else 1  # The interpreter is slow.
    assert_attention_is_right(partial(triton_kernels, dtype=dtype), num_seeds, dims=(64, 256, 512, 24))


@on_any_gpu
@pytest.mark.parametrize("window", [NO_WINDOW, 700])
def test_a_long_decode_splits_its_keys(window):
    segments = [
        Segment(row_start=0, own_end=1, row_end=1, slot=900, position=0, length=1802),
        Segment(row_start=1, own_end=2, row_end=2, slot=5, position=1990, length=12),
    ]
    step = Step(positions=np.array([1801, 2001]), segments=np.array(segments))
    step_pieces = pieces.cut(step.segments, group=2, tile_queries=64, enough_pieces=8)
    assert len(step_pieces.partial_rows) > 4
    assert_step_is_right(step, (4, 2, 64), window)


@on_any_gpu
def test_a_draft_tree_needs_no_mask_besides_its_segments():
    rng = random.Random(0)
    # Build a 90-token sequence whose last token is not yet computed, with a random tree of 25 draft tokens after it.
    # `num_computed` has an entry for each stage of the model, and only the first stage is used here.
    root = RadixNode(parent=None, position=0, tokens=[], size=0)
    nodes = [RadixNode(root, position=0, tokens=[0] * 90, size=90, slot=0, num_computed=[89, 0, 0])]
    for slot in range(90, 115):
        parent = rng.choice(nodes[-4:])
        nodes.append(RadixNode(parent, position=parent.position + parent.size, tokens=[0], size=1, slot=slot))
    # Compute one token of each node, and read no logits.
    step = lay_out(counts=dict.fromkeys(nodes, 1), read={}, stage=0)
    assert len(step.slots) == len(nodes)
    assert len(set(step.positions)) < len(nodes), "the tree has no branches"
    assert_step_is_right(step, (4, 1, 64))


@on_any_gpu
def test_attention_with_a_soft_cap():
    segment = Segment(row_start=0, own_end=9, row_end=9, slot=5, position=0, length=99)
    step = Step(positions=np.arange(90, 99), segments=np.array([segment]))
    assert_step_is_right(step, (4, 2, 64), nonlinearities=GEMMA_NONLINEARITIES)


def assert_pieces_cover_segments(segments, group, tile_queries, enough_pieces):
    step_pieces = pieces.cut(np.array(segments), group, tile_queries, enough_pieces)
    num_scores = 0
    for table, max_queries in ((step_pieces.wide, tile_queries), (step_pieces.narrow, pieces.NARROW)):
        assert table[0, 0] == len(table) - 1  # The first row holds the number of pieces.
        for first_query, end_query, _slot, _position, num_keys, shift in table[1:].tolist():
            first_row = first_query // group
            assert 0 < end_query - first_query <= max_queries
            # A piece stores its partial result for a row at index row + shift, which must map back to that row.
            assert step_pieces.partial_rows[first_row + shift] == first_row
            num_scores += (end_query - first_query) * num_keys
    assert num_scores == sum((segment.row_end - segment.row_start) * group * segment.length for segment in segments)


def test_every_key_of_every_query_is_in_exactly_one_piece():
    for seed in range(40):
        rng = random.Random(seed)
        group = rng.choice([1, 3, 7, 32])
        tile_queries = rng.choice([32, 128])
        for step in random_steps(rng):
            # Lengthen the segments, so that their keys are split across several pieces.
            segments = [segment._replace(length=segment.length * 5) for segment in step.segment_list()]
            assert_pieces_cover_segments(segments, group, tile_queries, enough_pieces=rng.choice([1, 300]))


@on_any_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_rows", "size"), [(1, 6), (5, 70), (3, 128), (2, 1100)])
def test_row_operations(dtype, num_rows, size):
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if dtype == torch.float32 else {"rtol": 2e-2, "atol": 1e-3}
    assert_row_operations_match_their_twins(triton_kernels((6, 2, size), dtype), num_rows, size, **tolerance)


@on_any_gpu
def test_row_operations_with_a_gelu_gate():
    kernels = triton_kernels((6, 2, 70), nonlinearities=GEMMA_NONLINEARITIES)
    assert_row_operations_match_their_twins(kernels, num_rows=3, size=70, rtol=1e-4, atol=1e-4)


@on_any_gpu
@pytest.mark.parametrize("dtype", slow_after(1, DTYPES))
def test_quantised_products(dtype):
    kernels = triton_kernels(dtype=dtype)
    assert_quantised_products_are_right(kernels, 16 if HAS_GPU else 8, row_counts=(0, 5, 70), depths=(64, 136))
    assert kernels.can_be_captured  # The kernels can still be captured in a CUDA graph.


@on_any_gpu
@pytest.mark.parametrize("dtype", slow_after(1, DTYPES))
def test_experts(dtype):
    kernels = triton_kernels(dtype=dtype)
    cases = [
        ExpertCase(num_experts=5, num_chosen=2, num_rows=3),
        ExpertCase(num_experts=3, num_chosen=2, num_rows=90),
        ExpertCase(num_experts=4, num_chosen=4, num_rows=0),
        ExpertCase(num_experts=9, num_chosen=3, num_rows=20),
    ]
    assert_experts_are_right(kernels, cases)
    assert kernels.can_be_captured


@on_any_gpu
def test_the_kernels_of_gpt_oss():
    assert_gpt_oss_kernels_are_right(triton_kernels((4, 2, 16), nonlinearities=Nonlinearities(is_clamped=True)))


@on_any_gpu
def test_sampling_filters():
    assert_filters_are_right(triton_kernels(), 64 if HAS_GPU else 12)


@on_any_gpu
def test_random_bits():
    assert_random_bits_are_numpys(triton_kernels())


@on_any_gpu
def test_delta_rule():
    longest_span = 131 if HAS_GPU else 5
    assert_delta_rule_is_right(triton_kernels(), seeds=range(4), lengths=(1, 1, 2, longest_span))


@on_any_gpu
def test_a_library_for_prompts_never_gets_the_rows_that_only_decode():
    given_spans = []

    def library(spans, shape):
        given_spans.append(spans)
        return PlainKernels(DEVICE, torch.float32).plan_delta_rule(spans, shape)

    kernels = triton_kernels()
    kernels.prefill_delta_rule = library
    assert_delta_rule_is_right(kernels, seeds=range(6), lengths=(1, 1, 1, 3))
    assert given_spans
    for spans in given_spans:
        parents = {span.parent for span in span_list(spans)}
        for index, span in enumerate(span_list(spans)):
            assert span.row_end - span.row_start > 1 or span.parent >= 0 or index in parents


def pretend_prefill_takes(monkeypatch, our_seconds, flash_seconds):
    """Make the start-up benchmark of prefill report these times for our attention and for flash attention.

    The real timing code still runs, so that it is tested, but only on a short document and the PyTorch kernels.
    """
    durations = iter([our_seconds, flash_seconds])
    measure = selection._prefill_seconds
    plain = PlainKernels(DEVICE, torch.float32)

    def prefill_seconds(kernels, plan, config):
        assert measure(plain, plain.plan_attention, config) > 0
        return next(durations)

    monkeypatch.setattr(selection, "_TIMED_DOCUMENT_TOKENS", 8)
    monkeypatch.setattr(selection, "_prefill_seconds", prefill_seconds)


@pytest.mark.skipif(HAS_GPU, reason="a stand-in takes the place of flash attention")
@pytest.mark.parametrize(("flash_seconds", "is_adopted"), slow_after(1, [(0.5, True), (0.95, False)]))
def test_flash_attention_is_used_for_prefill_only_if_it_is_clearly_faster(
    tiny_model, monkeypatch, flash_seconds, is_adopted
):
    flash_calls = []

    def recorded_flash(*arguments, **keywords):
        flash_calls.append(arguments)
        return flash_stand_in(*arguments, **keywords)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", recorded_flash)
    pretend_prefill_takes(monkeypatch, our_seconds=1, flash_seconds=flash_seconds)
    kernels = triton_kernels((4, 2, 16))
    config = read_config(find_checkpoint(str(tiny_model), revision=None))

    def uses_flash(num_rows):
        flash_calls.clear()
        segment = Segment(row_start=0, own_end=num_rows, row_end=num_rows, slot=0, position=0, length=num_rows)
        attend = kernels.plan_attention(Step(positions=np.arange(num_rows), segments=np.array([segment])), NO_WINDOW)
        attend(torch.ones(num_rows, 4, 16), torch.ones(2, 2, 40, 16))
        return bool(flash_calls)

    selection.add_flash_attention(kernels, config, notify=pytest.fail)
    assert kernels.name == ("triton+flash" if is_adopted else "triton")
    assert not uses_flash(num_rows=1)
    assert uses_flash(num_rows=40) == is_adopted


def test_cuda_calls_fit_the_signatures_of_the_oldest_and_the_installed_torch():
    calls = list(torch_signatures.cuda_calls())
    assert {"graph", "Event.record", "mem_get_info"} <= {call.name for call in calls}
    for call in calls:
        arguments = [None] * call.num_positional
        keywords = dict.fromkeys(call.keywords)
        # OLDEST holds each parameter list as text, so make a lambda of it to get a signature.
        oldest = inspect.signature(eval(f"lambda {torch_signatures.OLDEST[call.name]}: None"))
        oldest.bind(*arguments, **keywords)

        installed = inspect.signature(attrgetter(call.name)(torch.cuda))
        is_method = "." in call.name
        if is_method:
            arguments.insert(0, "self")
        installed.bind(*arguments, **keywords)
