"""The CPU's fast path: our compiled kernels in csrc/. No row's result depends on other rows, or on threads."""

import ctypes
import importlib.util
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.config import DeltaShape, Nonlinearities
from batchrun.runtime.kernels.delta import DeltaRule
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.panels import Gate, Matrix, Packer, PanelProduct, fits_panels
from batchrun.runtime.kernels.plain import (
    USUAL,
    Attention,
    Experts,
    HeadNorms,
    Linear,
    Placement,
    PlainKernels,
    Weight,
    in_turn,
)
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload

MAX_HEAD_DIM = 256  # As in csrc/attention.h.

_C_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "f": ctypes.c_float}


def has_native_bf16() -> bool:
    return "avx512_bf16" in supported_variants()


def has_int8_dots() -> bool:
    return "avx512_vnni" in supported_variants()


def has_matrix_units() -> bool:
    """Also asks the system to let this process use them."""
    return has_native_bf16() and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def supported_variants() -> list[str]:
    """The vector builds that can run here, fastest first. ATEN_CPU_CAPABILITY limits them, as it does PyTorch."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability != "AVX512":
        return ["avx2"] if capability == "AVX2" else []
    has_vnni = torch.cpu._is_vnni_supported()
    has_bf16 = has_vnni and torch.cpu._is_avx512_bf16_supported()
    return [*["avx512_bf16"] * has_bf16, *["avx512_vnni"] * has_vnni, "avx512", "avx2"]


def variants_for(dtype: torch.dtype) -> list[str]:
    """The builds that can run here in that type, fastest first."""
    if dtype == torch.bfloat16:
        return ["amx"] * has_matrix_units() + ["avx512_bf16"] * has_native_bf16()
    return supported_variants()


def library_path(variant: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._cpu_{variant}")
    return spec.origin if spec else None


class NativeKernels(PlainKernels):
    """Passes bare pointers: every tensor must be contiguous, and of the type that PlainKernels documents."""

    def __init__(self, variant: str, path: str, dtype: torch.dtype, nonlinearities: Nonlinearities = USUAL) -> None:
        super().__init__(torch.device("cpu"), dtype, nonlinearities)
        self._activation = Gate.GELU if nonlinearities.is_gelu else Gate.SILU
        self.name = f"native-{variant}"
        self._threads = torch.get_num_threads()
        library = ctypes.CDLL(path)

        def bind(name: str, signature: str, dtype: torch.dtype = dtype) -> Callable[..., None]:
            function = getattr(library, f"{name}_{str(dtype).removeprefix('torch.')}")
            function.argtypes, function.restype = [_C_TYPES[letter] for letter in signature], None
            return function

        self._add_and_norm = bind("add_and_norm", "ppppiifi")
        self._gate = bind("gate", "ppiiii")
        self._rotate_and_store = bind("rotate_and_store", "pppppppppiiiilfi")
        self._attend = bind("attend", "ppppppiiiiilifi")
        self._convolve = bind("convolve", "ppppiiii")
        self._norm_and_gate = bind("norm_and_gate", "ppppiifi")
        self._delta_rule = bind("delta_rule", "ppppppiiiiiii")
        self._sampling_weights = bind("sampling_weights", "pppiii", torch.float32)
        self._random_bits = bind("random_bits", "pppiii", torch.int64)
        self._packer = Packer(bind("pack", "ppi", torch.float32), library.panel_width(), self._threads)
        self._multiply = partial(bind("multiply", "ipppi"), self._threads)
        self._multiply_wide = partial(bind("multiply", "ipppi", torch.float32), self._threads)
        self._mix_experts = bind("mix_experts", "pppppiiii")

    def linear(self, weight: Tensor, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if fits_panels(weight, self.dtype):
            return self._on_panels(weight, bias, is_gated)
        product = self._on_panels(F.pad(weight, (0, 1)), bias, is_gated)
        return lambda inputs: product(F.pad(inputs, (0, 1)))

    def wide_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return PanelProduct(self._packer, self._multiply_wide, weight.float(), bias, Gate.UNGATED, torch.float32)

    def quantised_linear(self, weight: Quantised, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if fits_panels(weight, self.dtype):
            return self._on_panels(weight, bias, is_gated)
        return self.linear(weight.float(), bias, is_gated)

    def dynamic_int8_linear(self, weight: DynamicInt8, bias: Tensor | None, is_gated: bool = False) -> Linear:
        return self._on_panels(weight, bias, is_gated)

    def _on_panels(self, weight: Weight, bias: Tensor | None, is_gated: bool) -> Linear:
        gate = self._activation if is_gated else Gate.UNGATED
        return PanelProduct(self._packer, self._multiply, weight, bias, gate, self.dtype)

    def experts(self, weights: Iterable[tuple[Weight, Weight]]) -> Experts:
        def made(weight: Weight, is_gated: bool) -> Linear:
            return (self._on_panels if fits_panels(weight, self.dtype) else self.product)(weight, None, is_gated)

        products = [(made(first, True), made(second, False)) for first, second in weights]
        matrices = [each.matrix for pair in products for each in pair if isinstance(each, PanelProduct)]
        if len(matrices) < 2 * len(products):
            return in_turn(products)
        table = (Matrix * len(matrices))(*matrices)

        def mix(inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            output, count = torch.empty_like(inputs), len(products)  # Naming them keeps their panels alive.
            self._mix_experts(*_pointers(inputs, chosen, shares, output), table, *chosen.shape, count, self._threads)
            return output

        return mix

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output = torch.empty_like(update)
        self._add_and_norm(*_pointers(residual, update, weight, output), *residual.shape, epsilon, self._threads)
        return output

    def gate(self, gate_up: Tensor) -> Tensor:
        output = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
        self._gate(*_pointers(gate_up, output), *output.shape, self._activation, self._threads)
        return output

    # PyTorch's own versions of these two round a tensor's last few values differently. Its exp and log1p do not.
    def sigmoid(self, values: Tensor) -> Tensor:
        return values.float().neg().exp_().add_(1).reciprocal_().to(values.dtype)

    def softplus(self, values: Tensor) -> Tensor:
        return values.abs().neg_().exp_().log1p_().add_(values.clamp(min=0))

    def rotate_and_store(self, qkv: Tensor, cache: Tensor, placement: Placement, norms: HeadNorms | None) -> Tensor:
        _, kv_heads, num_slots, dim = cache.shape
        rows, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
        queries = qkv.new_empty((rows, heads, dim))
        self._rotate_and_store(
            *_pointers(qkv, queries, cache[0], cache[1], placement.slots, placement.cos, placement.sin),
            *(_pointers(norms.query, norms.key) if norms else (None, None)),
            *(rows, heads, kv_heads, dim, num_slots, norms.epsilon if norms else 0.0, self._threads),
        )
        return queries

    def convolve(self, table: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        output = torch.empty((len(taps), table.shape[1]))
        self._convolve(*_pointers(table, taps, weight, output), len(taps), *weight.shape, self._threads)
        return output

    def norm_and_gate(self, heads: Tensor, gates: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, dim = torch.empty_like(gates), len(weight)
        self._norm_and_gate(*_pointers(heads, gates, weight, output), heads.numel() // dim, dim, epsilon, self._threads)
        return output

    def plan_delta_rule(self, spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        if shape.value_dim % 16:  # Not whole vectors.
            return super().plan_delta_rule(spans, shape)
        bounds = upload(spans[:, :4], self.device, np.int32)

        def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
            output, decay = torch.empty((len(mixed), shape.value_heads, shape.value_dim)), log_decay.exp().contiguous()
            self._delta_rule(
                *_pointers(mixed, decay, strength := strength.contiguous(), states, output, bounds),
                *(len(spans), len(mixed), shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim),
                self._threads,
            )
            return output

        return run

    def sampling_weights(self, logits: Tensor, filters: np.ndarray) -> Tensor:
        given = logits.float().contiguous(), upload(filters, self.device, np.float32), torch.empty(logits.shape)
        self._sampling_weights(*_pointers(*given), *logits.shape, self._threads)
        return given[-1]

    def random_bits(self, streams: np.ndarray, count: int) -> Tensor:
        given, output = upload(streams, self.device), torch.empty((len(streams), count), dtype=torch.int64)
        self._random_bits(*_pointers(given, self.jump_table(count), output), *output.shape, self._threads)
        return output

    def plan_attention(self, step: Step, window: int) -> Attention:
        positions, segments = (upload(each, self.device, np.int32) for each in (step.positions, step.segments))

        def attend(queries: Tensor, cache: Tensor) -> Tensor:
            _, kv_heads, num_slots, dim = cache.shape
            output = torch.empty_like(queries)
            self._attend(
                *_pointers(queries, cache[0], cache[1], output, positions, segments),
                *(len(step.segments), *queries.shape[:2], kv_heads, dim, num_slots, window),
                *(self.nonlinearities.score_cap, self._threads),
            )
            return output

        return attend


def _pointers(*tensors: Tensor) -> list[int]:
    if not all(map(Tensor.is_contiguous, tensors)):
        raise ValueError("the native kernels need contiguous tensors")
    return [tensor.data_ptr() for tensor in tensors]
