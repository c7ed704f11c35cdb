"""The weights that tests/fixtures/quantised holds in packed form. They follow from their names alone."""

import random

import torch

# The bits, the size of a group, and whether the groups are in the order of the activations.
FIXTURES = {"gptq": (4, 32, False), "gptq-act-order": (4, 16, True), "gptq-v2-8": (8, 32, False), "awq": (4, 32, False)}
SHAPE = {"num_hidden_layers": 1, "intermediate_size": 96}
MODULES = {f"self_attn.{name}_proj": (64 if name in "qo" else 32, 64) for name in "qkvo"}
MODULES |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}


def on_grid(fixture, module):
    """A weight, its scales and zero points [outputs, groups], and each input's group."""
    (bits, group, is_shuffled), (outputs, inputs) = FIXTURES[fixture], MODULES[module]
    chance, groups = random.Random(fixture + module), [at // group for at in range(inputs)]

    def integers(columns, end):
        return torch.tensor([[int(chance.random() * end) for _ in range(columns)] for _ in range(outputs)])

    if is_shuffled:
        order = random.Random(inputs + ("v_proj" in module))  # Inputs that are shared have one order, but for one.
        groups.sort(key=lambda _: order.random())
    scales = (8 + integers(inputs // group, 8)) / 2 ** (bits + 5)
    zeros = integers(inputs // group, 2**bits)
    return (integers(inputs, 2**bits) - zeros[:, groups]) * scales[:, groups], scales, zeros, torch.tensor(groups)
