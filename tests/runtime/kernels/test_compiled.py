"""Compiles the Triton kernels for real GPUs at real shapes, and examines the binaries. No GPU is needed."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

from batchrun.runtime.kernels.triton import attention, delta, product, rowwise, sampling
from tests.support.torch_signatures import ROOT

pytestmark = pytest.mark.slow

# The kibibytes of shared memory that one program may use, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
# In each cycle, one of an H100's processors does this many multiply-adds in bf16, and issues this many instructions.
MULTIPLY_ADDS_PER_CYCLE = 2048
WARP_INSTRUCTIONS_PER_CYCLE = 4
DECODING_TILE_ROWS = 16  # These tiles are for up to 32 rows, where the time goes on reading the weights.


@cache
def compiled_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.triton_compile", str(capability)]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def public_kernel_names():
    names = set()
    for module in (attention, delta, product, rowwise, sampling):
        for name, member in vars(module).items():
            is_kernel = hasattr(member, "fn")  # triton.jit keeps the Python function there.
            if is_kernel and not name.startswith("_"):
                names.add(name)
    return names


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_within_shared_memory_and_spills_no_registers(capability):
    records = compiled_for(capability)
    assert {record["kernel"] for record in records} == public_kernel_names()
    assert [record for record in records if record["shared_bytes"] > SHARED_KIB[capability] << 10] == []
    assert [record for record in records if record["spilled_bytes"]] == []


def test_no_product_of_a_prefill_compiles_to_more_widening_than_its_tensor_cores_take_cycles():
    """Widening is all that a quantised product's inner loop has beyond that of the same product with dense weights."""
    products = [record for record in compiled_for(90) if record["kernel"] == "multiply"]
    prefills = [record for record in products if record["constants"]["ROWS"] > DECODING_TILE_ROWS]
    assert {record["constants"]["CODE"] for record in prefills} == {"dense", "int4", "int8", "fp4", "fp8"}

    def shape_of(record):
        *tile, step = (record["constants"][name] for name in ("EXPERTS", "WIDTH", "ROWS", "OUTPUTS", "STEP"))
        return *tile, max(step, 32)

    def issue_cycles_per_tensor_cycle(record):
        constants = record["constants"]
        tensor_cycles = constants["ROWS"] * constants["OUTPUTS"] * constants["STEP"] / MULTIPLY_ADDS_PER_CYCLE
        return record["loop_instructions"] * record["warps"] / WARP_INSTRUCTIONS_PER_CYCLE / tensor_cycles

    dense = {shape_of(record): record for record in prefills if record["constants"]["CODE"] == "dense"}
    for record in prefills:
        without_widening = issue_cycles_per_tensor_cycle(dense[shape_of(record)])
        assert without_widening <= 1
        assert issue_cycles_per_tensor_cycle(record) - without_widening <= 1, record
