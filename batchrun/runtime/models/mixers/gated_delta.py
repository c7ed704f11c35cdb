"""Qwen3.5's recurrent replacement for attention: a short causal convolution, then the gated delta rule in fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.delta import DeltaRule, History
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.mixers.mixer import Mixer, State, StepTables
from batchrun.runtime.models.projections import LayerSource
from batchrun.runtime.scheduling.step import Step


class DeltaPlan(NamedTuple):
    """The set-up that all gated-delta layers share in one forward pass."""

    history: History  # Finds the inputs that the convolution sees before each row.
    delta_rule: DeltaRule


class GatedDelta(Mixer):
    """One gated-delta layer. A sequence's state is the convolution's latest inputs, and a matrix for each head."""

    name = "gated_delta"
    state = State.RECURRENT

    def __init__(self, source: LayerSource, input_size: int) -> None:
        config = source.config
        assert config.delta is not None
        shape = config.delta
        self._shape = shape
        self._kernels = source.kernels
        self._epsilon = config.norm_epsilon

        value_size = shape.value_heads * shape.value_dim
        sizes = {
            "in_proj_qkv": shape.channels,
            "in_proj_z": value_size,  # The output gates.
            "in_proj_b": shape.value_heads,  # How strongly a token updates the state (beta in the paper).
            "in_proj_a": shape.value_heads,  # How much the state decays at a token.
        }
        self._split_sizes = list(sizes.values())
        self._input_projection = source.projection("linear_attn", input_size, sizes)
        self.output = source.projection("linear_attn", value_size, {"out_proj": config.hidden_size})

        filters = source.tensor("linear_attn.conv1d.weight", shape.channels, 1, shape.kernel_size)
        self._convolution = filters[:, 0].T.contiguous()  # [kernel_size, channels]
        self._decay_rate = source.tensor("linear_attn.A_log", shape.value_heads).exp()
        self._decay_bias = source.tensor("linear_attn.dt_bias", shape.value_heads)
        self._norm = source.tensor("linear_attn.norm.weight", shape.value_dim)
        self.state_bytes = sum(tensor.nbytes for tensor in self.new_cache(num_slots=0, num_states=1))

    @staticmethod
    def plan(config: DecoderConfig, kernels: PlainKernels, step: Step, layers: list[int]) -> DeltaPlan:
        assert config.delta is not None
        history = History(step.spans, config.delta.kernel_size, kernels.tables)
        return DeltaPlan(history, kernels.plan_delta_rule(step.spans, config.delta))

    def new_cache(self, num_slots: int, num_states: int) -> list[Tensor]:
        shape = self._shape
        device = self._kernels.device
        return [
            torch.empty((num_states, shape.kernel_size - 1, shape.channels), dtype=self._kernels.dtype, device=device),
            torch.empty((num_states, shape.value_heads, shape.key_dim, shape.value_dim), device=device),
        ]

    def __call__(self, hidden: Tensor, cache: list[Tensor], tables: StepTables) -> Tensor:
        kernels = self._kernels
        recent_inputs, states = cache
        history, delta_rule = tables.plans[self.name]

        projected = self._input_projection(hidden, tables.adapted)
        qkv, gates, strength, decay = projected.split(self._split_sizes, dim=1)
        # `advance` also updates `recent_inputs`. `history.taps` has the indices of the inputs that each row convolves.
        convolution_inputs = history.advance(qkv, recent_inputs)
        convolved = kernels.convolve(convolution_inputs, history.taps, self._convolution)
        log_decay = -self._decay_rate * kernels.softplus(decay.float() + self._decay_bias)
        head_outputs = delta_rule(convolved, log_decay, kernels.sigmoid(strength.float()), states)
        return kernels.norm_and_gate(head_outputs, gates.contiguous(), self._norm, self._epsilon)
