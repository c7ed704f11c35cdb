"""Compiles every Triton kernel for a given GPU architecture, at the shapes of real models. No GPU is needed.

Usage: python -m tests.support.triton_compile CAPABILITY

It prints, as JSON, a record for each compiled kernel: its name, its constants, its bytes of shared memory and of
spilled registers, and the number of instructions in its inner loop.
"""

import gc
import json
import sys
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from batchrun.runtime.kernels.quantised import FP4, FP8, INT4, INT8, Quantised
from batchrun.runtime.kernels.self_check import OPERATIONS, TYPICAL, _Exercises
from batchrun.runtime.kernels.triton.card import Card
from batchrun.runtime.kernels.triton.launches import TritonKernels
from batchrun.runtime.kernels.triton.stack import Routes, Stack
from batchrun.runtime.kernels.triton.ways import WIDENED, loads_of
from batchrun.runtime.models.families import FAMILIES
from benchmarks.random_models import SHAPES
from tests.support import sass

MODELS = ["qwen3-8b", "gpt-oss-20b", "gemma-4-e2b"]
# Each has a type of code, a group size (0 for a whole row), and whether it has offsets.
FORMATS = {
    "int8": (INT8, 0, False),
    "awq": (INT4, 128, True),
    "fp8": (FP8, 128, False),
    "Q4_K": (INT4, 32, True),
    "Q6_K": (INT8, 16, False),
}
# These are (number of experts, outputs, inputs) in Qwen3-8B, Qwen3-30B-A3B and gpt-oss-20b.
DENSE_SHAPE = (1, 4096, 12288)
EXPERT_SHAPE = (128, 1536, 2048)
MXFP4_SHAPE = (32, 5760, 2880)


def compile_in_place_of_launching(capability):
    """Make every launch only compile its kernel, and return a dict that collects a record for each."""
    records = {}
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        options["warmup"] = True  # In Triton, a warm-up compiles the kernel without running it.
        compiled = launch(kernel, *arguments, **options)
        if compiled.hash not in records:
            records[compiled.hash] = {
                "kernel": kernel.__name__,
                "constants": {name: value for name, value in options.items() if name.isupper()},
                "warps": compiled.metadata.num_warps,
                "shared_bytes": compiled.metadata.shared,
                "spilled_bytes": sass.spilled_bytes(compiled.asm["cubin"]),
                "loop_instructions": sass.inner_loop_instructions(compiled.asm["cubin"]),
            }

    triton.JITFunction.run = compile_only
    # Triton asks its driver which GPU to compile for, so give it a fake one.
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, warp_size=32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    return records


def compile_operations(card, config):
    """Call every operation on the self-check's inputs for this model, with each tiling of attention."""
    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16, card, config.heads, config.nonlinearities)
    exercises = _Exercises(kernels, config)
    for operation in set(OPERATIONS) - {"quantised_linear", "experts"}:  # `compile_products` has their real shapes.
        list(getattr(exercises, operation)())  # It is a generator, so nothing is launched until it is read.
    for kind in config.layer_kinds:
        planner = kernels.attention_planner(kind.heads)
        for tiling in planner.wide_tilings:
            planner.wide_tiling = tiling
            list(exercises.plan_attention())


def stack_of(card, shape, code_type=None, group=0, has_offsets=False):
    """Return a stack of this shape that takes no memory."""
    count, outputs, inputs = shape
    matrix = torch.empty(outputs, inputs, dtype=torch.bfloat16, device="meta")
    if code_type:
        bytes_per_row = inputs // 2 if code_type in (INT4, FP4) else inputs
        codes = torch.empty(outputs, bytes_per_row, dtype=torch.uint8, device="meta").view(code_type)
        scales = torch.empty(outputs, inputs // (group or inputs), device="meta")
        matrix = Quantised(codes, scales, scales if has_offsets else None, group or inputs)
    biases = torch.empty(count, outputs, dtype=torch.bfloat16, device="meta") if code_type == FP4 else None
    return Stack([matrix] * count, torch.bfloat16, card.has_fp8, biases)


def compile_products(card):
    """Multiply each format in every way that can be chosen for it."""
    cases = [(shape, form) for shape in (DENSE_SHAPE, EXPERT_SHAPE) for form in FORMATS.values()]
    for shape, form in [*cases, (EXPERT_SHAPE, ()), (MXFP4_SHAPE, (FP4, 32))]:
        count, _, depth = shape
        stack = stack_of(card, shape, *form)
        inputs = torch.empty(1024, depth, dtype=torch.bfloat16, device="meta")
        routes = Routes.of(torch.zeros(1024, dtype=torch.int64), count) if count > 1 else None
        for way in {way for load in loads_of(torch.bfloat16, has_experts=count > 1) for way in load.ways}:
            if way is WIDENED:
                stack.multiply_widened(inputs)
            else:
                stack.multiply(inputs, way, routes)
                if card.is_hopper:  # The same loop without widening shows how many instructions that takes.
                    dense = stack_of(card, shape)
                    dense._step = max(stack._step, 32)  # With 16, a dense loop compiles badly.
                    dense.multiply(inputs, way, routes)


def main(capability):
    records = compile_in_place_of_launching(capability)
    card = Card(capability, processors=100)
    compile_operations(card, TYPICAL)
    for name in MODELS:
        hf_config = AutoConfig.for_model(**SHAPES[name])
        compile_operations(card, FAMILIES[hf_config.model_type].describe(hf_config))
    compile_products(card)
    print(json.dumps(list(records.values())))


if __name__ == "__main__":
    gc.disable()
    main(int(sys.argv[1]))
