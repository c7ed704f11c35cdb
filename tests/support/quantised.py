"""Regenerates the weights that tests/fixtures/quantised holds in packed form, seeded by fixture and module name.

Each fixture is one layer in the GPTQ or AWQ format. A weight is (code - zero) * scale, with one zero and one scale for
each group of inputs. The tests of quantised models compare the packed files with these weights.
"""

import random
from typing import NamedTuple

import torch


class Fixture(NamedTuple):
    bits: int
    group_size: int
    is_shuffled: bool = False  # With GPTQ's "act-order", the inputs of a group are scattered, not adjacent.


class QuantisedWeight(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    scales: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor  # [outputs, groups]
    group_of_input: torch.Tensor  # [inputs]


FIXTURES = {
    "gptq": Fixture(bits=4, group_size=32),
    "gptq-act-order": Fixture(bits=4, group_size=16, is_shuffled=True),
    "gptq-v2-8": Fixture(bits=8, group_size=32),
    "awq": Fixture(bits=4, group_size=32),
}
SHAPE = {"num_hidden_layers": 1, "intermediate_size": 96}  # These override the tiny test model's default config.
# This maps each linear module to its weight's shape, (outputs, inputs).
MODULES = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}


def on_grid(fixture, module):
    """Return a module's random weight, which lies on the fixture's quantisation grid and so has no rounding error."""
    bits, group_size, is_shuffled = FIXTURES[fixture]
    outputs, inputs = MODULES[module]
    rng = random.Random(fixture + module)

    def integers(columns, end):
        """Return a matrix [outputs, columns] of random integers from 0 to `end` - 1."""
        values = [int(rng.random() * end) for _ in range(outputs * columns)]
        return torch.tensor(values).view(outputs, columns)

    groups = [index // group_size for index in range(inputs)]
    if is_shuffled:
        # Seed with the input size, so that modules with the same input are shuffled alike. Only v_proj differs.
        order_rng = random.Random(inputs + 1 if "v_proj" in module else inputs)
        groups.sort(key=lambda _: order_rng.random())
    num_groups = inputs // group_size
    # A scale is an integer from 8 to 15 over a power of two. Its four significant bits fit any 16-bit float exactly.
    scales = (8 + integers(num_groups, 8)) / 2 ** (bits + 5)
    zeros = integers(num_groups, 2**bits)
    codes = integers(inputs, 2**bits)
    weight = (codes - zeros[:, groups]) * scales[:, groups]
    return QuantisedWeight(weight, scales, zeros, torch.tensor(groups))
