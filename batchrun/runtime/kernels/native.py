"""The fast path on the CPU: ctypes bindings for the C++ kernels in csrc/.

A row (one token) gets the same result whatever else is in the batch, and however many threads run.

setup.py builds the same source once for each instruction set. Each such build is called a variant.
"""

import ctypes
import importlib.util
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.config import DeltaShape, Heads, Nonlinearities
from batchrun.runtime.kernels.delta import DeltaRule
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.greedy import Masks
from batchrun.runtime.kernels.panels import Gate, Matrix, Packer, PanelProduct, fits_panels
from batchrun.runtime.kernels.plain import (
    DEFAULT_NONLINEARITIES,
    Attention,
    ExpertBiases,
    Experts,
    HeadNorms,
    LayerNorm,
    Linear,
    Placement,
    PlainKernels,
    Weight,
    mix_one_expert_at_a_time,
)
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.scheduling.step import SPAN_PARENT, Step
from batchrun.runtime.transfers import upload

MAX_HEAD_DIM = 512  # As in csrc/attention.h.
_MAX_VECTOR_FLOATS = 16  # The number of floats in the widest vector register, that of AVX-512.
_NO_MASK = -1  # As in csrc/greedy.h.

_POINTER: type = ctypes.c_void_p
_INT: type = ctypes.c_int
_INT64: type = ctypes.c_int64
_FLOAT: type = ctypes.c_float
# The parameter types of each exported function, in order. See csrc/kernels.cpp for the parameters' names.
_PARAMETER_TYPES: dict[str, list[type]] = {
    "add_and_norm": 4 * [_POINTER] + [_INT, _INT, _FLOAT, _INT],
    "add_and_layer_norm": 5 * [_POINTER] + [_INT, _INT, _FLOAT, _INT],
    "gate": 2 * [_POINTER] + 4 * [_INT],
    "rotate_and_store": 9 * [_POINTER] + 4 * [_INT] + [_INT64, _FLOAT, _INT],
    "attend": 7 * [_POINTER] + 5 * [_INT] + [_INT64, _INT, _FLOAT, _INT],
    "convolve": 4 * [_POINTER] + 4 * [_INT],
    "norm_and_gate": 4 * [_POINTER] + [_INT, _INT, _FLOAT, _INT],
    "delta_rule": 6 * [_POINTER] + 7 * [_INT],
    "sampling_weights": 3 * [_POINTER] + 3 * [_INT],
    "best_tokens": 5 * [_POINTER] + 4 * [_INT],
    "random_bits": 3 * [_POINTER] + 3 * [_INT],
    "pack": [_POINTER, _POINTER, _INT],
    "multiply": [_INT, _POINTER, _POINTER, _POINTER, _INT],
    "mix_experts": 5 * [_POINTER] + 4 * [_INT],
}


def has_native_bf16() -> bool:
    return "avx512_bf16" in supported_variants()


def has_int8_dots() -> bool:
    return "avx512_vnni" in supported_variants()


def has_matrix_units() -> bool:
    """Return whether the processor has Intel's AMX. This also asks the system to let this process use it."""
    return has_native_bf16() and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def supported_variants() -> list[str]:
    """Return the AVX variants that this CPU can run, fastest first. Like torch, this obeys ATEN_CPU_CAPABILITY."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX2":
        return ["avx2"]
    if capability != "AVX512":
        return []
    variants = ["avx512", "avx2"]
    if torch.cpu._is_vnni_supported():
        variants.insert(0, "avx512_vnni")
        if torch.cpu._is_avx512_bf16_supported():
            variants.insert(0, "avx512_bf16")
    return variants


def variants_for(dtype: torch.dtype) -> list[str]:
    """Return the variants that this CPU can run for a model in `dtype`, fastest first."""
    if dtype != torch.bfloat16:
        return supported_variants()
    variants = []
    if has_matrix_units():
        variants.append("amx")
    if has_native_bf16():
        variants.append("avx512_bf16")
    return variants


def library_path(variant: str) -> str | None:
    """Return the path of a variant's shared library, or None if it was not built."""
    spec = importlib.util.find_spec(f"{__package__}._cpu_{variant}")
    return spec.origin if spec else None


def _bind(library: ctypes.CDLL, name: str, dtype: torch.dtype) -> Callable[..., None]:
    """Return the library's version of a function for one type, such as `gate_bfloat16`."""
    type_name = str(dtype).removeprefix("torch.")
    function = getattr(library, f"{name}_{type_name}")
    function.argtypes = _PARAMETER_TYPES[name]
    function.restype = None
    return function


def _pointers(*tensors: Tensor) -> list[int]:
    """Return the tensors' addresses. The caller must keep the tensors alive while a kernel uses them."""
    if not all(map(Tensor.is_contiguous, tensors)):
        raise ValueError("the native kernels need contiguous tensors")
    return [tensor.data_ptr() for tensor in tensors]


def _keys_and_values(cache: Tensor) -> list[int]:
    """Return the addresses of the two halves of a layer's KV cache. Indexing it would take several times as long."""
    (keys,) = _pointers(cache)
    return [keys, keys + cache.nbytes // 2]


class NativeKernels(PlainKernels):
    """Runs the operations that `PlainKernels` describes in one variant of the compiled library.

    It passes bare pointers, so every tensor must be contiguous, and of the type that `PlainKernels` documents.
    """

    def __init__(
        self, variant: str, path: str, dtype: torch.dtype, nonlinearities: Nonlinearities = DEFAULT_NONLINEARITIES
    ) -> None:
        super().__init__(torch.device("cpu"), dtype, nonlinearities)
        self.name = f"native-{variant}"
        self._activation = Gate.of(nonlinearities)
        self._threads = torch.get_num_threads()

        library = ctypes.CDLL(path)
        self._add_and_norm = _bind(library, "add_and_norm", dtype)
        self._add_and_layer_norm = _bind(library, "add_and_layer_norm", dtype)
        self._gate = _bind(library, "gate", dtype)
        self._rotate_and_store = _bind(library, "rotate_and_store", dtype)
        self._attend = _bind(library, "attend", dtype)
        self._convolve = _bind(library, "convolve", dtype)
        self._norm_and_gate = _bind(library, "norm_and_gate", dtype)
        self._delta_rule = _bind(library, "delta_rule", dtype)
        self._mix_experts = _bind(library, "mix_experts", dtype)
        self._best_tokens = {each: _bind(library, "best_tokens", each) for each in (dtype, torch.float32)}
        # The next three do not depend on the model's dtype, so the library exports only one version of each.
        self._sampling_weights = _bind(library, "sampling_weights", torch.float32)
        self._random_bits = _bind(library, "random_bits", torch.int64)
        self._packer = Packer(_bind(library, "pack", torch.float32), library.panel_width(), self._threads)
        self._multiply = partial(_bind(library, "multiply", dtype), self._threads)
        self._multiply_fp32 = partial(_bind(library, "multiply", torch.float32), self._threads)

    @property
    def keeps_same_bits(self) -> bool:
        return not self.failed

    def linear(self, weight: Tensor, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if fits_panels(weight, self.dtype):
            return self._packed_linear(weight, bias, is_gated)
        # Packed rows must be whole 4-byte words, so an odd number of bfloat16 inputs is padded with one zero.
        padded_product = self._packed_linear(F.pad(weight, (0, 1)), bias, is_gated)
        return lambda inputs: padded_product(F.pad(inputs, (0, 1)))

    def gelu_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        product = self.linear(weight, bias)
        if not isinstance(product, PanelProduct):
            return super().gelu_linear(weight, bias)
        product.matrix.ends_with_gelu = True
        return product

    def wide_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return PanelProduct(
            self._packer, self._multiply_fp32, weight.float(), bias, gate=Gate.UNGATED, dtype=torch.float32
        )

    def quantised_linear(self, weight: Quantised, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if fits_panels(weight, self.dtype):
            return self._packed_linear(weight, bias, is_gated)
        return self.linear(weight.float(), bias, is_gated)  # It cannot be packed as it is, so it is dequantised.

    def dynamic_int8_linear(self, weight: DynamicInt8, bias: Tensor | None, is_gated: bool = False) -> Linear:
        return self._packed_linear(weight, bias, is_gated)

    def _packed_linear(self, weight: Weight, bias: Tensor | None, is_gated: bool) -> Linear:
        """Pack the weight into panels, the layout that the C++ matrix product reads, and return its product."""
        gate = self._activation if is_gated else Gate.UNGATED
        return PanelProduct(self._packer, self._multiply, weight, bias, gate=gate, dtype=self.dtype)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], biases: ExpertBiases | None = None) -> Experts:
        products = []
        for expert, (gate_up_weight, down_weight) in enumerate(weights):
            gate_up = self._expert_product(gate_up_weight, biases.gate_up[expert] if biases else None, is_gated=True)
            down = self._expert_product(down_weight, biases.down[expert] if biases else None, is_gated=False)
            products.append((gate_up, down))
        matrices = []
        for gate_up, down in products:
            # The fused C++ kernel needs every expert's weights to be packed.
            if not isinstance(gate_up, PanelProduct) or not isinstance(down, PanelProduct):
                return mix_one_expert_at_a_time(products)
            matrices += [gate_up.matrix, down.matrix]
        matrix_array = (Matrix * len(matrices))(*matrices)

        def mix(inputs: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
            # `matrix_array` holds only raw pointers. Using `products` in this closure keeps the weights alive.
            num_experts = len(products)
            num_rows, num_chosen = chosen.shape
            output = torch.empty_like(inputs)
            pointers = _pointers(inputs, chosen, routing_weights, output)
            self._mix_experts(*pointers, matrix_array, num_rows, num_chosen, num_experts, self._threads)
            return output

        return mix

    def _expert_product(self, weight: Weight, bias: Tensor | None, is_gated: bool) -> Linear:
        if fits_panels(weight, self.dtype):
            return self._packed_linear(weight, bias, is_gated)
        return self.product(weight, bias, is_gated)

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        num_rows, size = residual.shape
        output = torch.empty_like(update)
        self._add_and_norm(*_pointers(residual, update, weight, output), num_rows, size, epsilon, self._threads)
        return output

    def add_and_layer_norm(self, residual: Tensor, update: Tensor, norm: LayerNorm) -> Tensor:
        num_rows, size = residual.shape
        output = residual if self.dtype == torch.float32 else torch.empty_like(update)
        pointers = _pointers(residual, update, norm.weight, norm.bias, output)
        self._add_and_layer_norm(*pointers, num_rows, size, norm.epsilon, self._threads)
        return output

    def gate(self, gate_up: Tensor) -> Tensor:
        num_rows = gate_up.shape[0]
        size = gate_up.shape[1] // 2
        output = gate_up.new_empty((num_rows, size))
        self._gate(*_pointers(gate_up, output), num_rows, size, self._activation, self._threads)
        return output

    # PyTorch's sigmoid and softplus round the last few values of a tensor differently from the rest, which would make a
    # row's result depend on its place in the batch. So they are rebuilt from exp and log1p, which round consistently.
    def sigmoid(self, values: Tensor) -> Tensor:
        # This is 1 / (1 + exp(-x)).
        return values.float().neg().exp_().add_(1).reciprocal_().to(values.dtype)

    def softplus(self, values: Tensor) -> Tensor:
        # This is log(1 + exp(-|x|)) + max(x, 0).
        return values.abs().neg_().exp_().log1p_().add_(values.clamp(min=0))

    def rotate_and_store(self, qkv: Tensor, cache: Tensor, placement: Placement, norms: HeadNorms | None) -> Tensor:
        _, kv_heads, num_slots, dim = cache.shape
        num_rows = qkv.shape[0]
        heads = qkv.shape[1] // dim - 2 * kv_heads  # A row of `qkv` holds the query, key and value heads.
        queries = qkv.new_empty((num_rows, heads, dim))
        pointers = _pointers(qkv, queries) + _keys_and_values(cache)
        pointers += _pointers(placement.slots, placement.cos, placement.sin)
        norm_pointers = _pointers(norms.query, norms.key) if norms else (None, None)
        epsilon = norms.epsilon if norms else 0.0
        self._rotate_and_store(
            *pointers, *norm_pointers, num_rows, heads, kv_heads, dim, num_slots, epsilon, self._threads
        )
        return queries

    def plan_attention(self, step: Step, window: int, heads: Heads | None = None) -> Attention:
        positions = upload(step.positions, self.device, np.int32)
        segments = upload(step.segments, self.device, np.int32)
        num_segments = len(step.segments)

        def attend(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
            num_rows, heads, _ = queries.shape
            _, kv_heads, num_slots, dim = cache.shape
            output = torch.empty_like(queries)
            self._attend(
                *_pointers(queries),
                *_keys_and_values(cache),
                output.data_ptr(),
                positions.data_ptr(),
                segments.data_ptr(),
                None if sinks is None else _pointers(sinks)[0],
                num_segments,
                num_rows,
                heads,
                kv_heads,
                dim,
                num_slots,
                window,
                self.nonlinearities.score_cap,
                self._threads,
            )
            return output

        return attend

    def convolve(self, table: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        num_rows = len(taps)
        kernel_size, channels = weight.shape
        output = torch.empty((num_rows, table.shape[1]))
        self._convolve(*_pointers(table, taps, weight, output), num_rows, kernel_size, channels, self._threads)
        return output

    def plan_delta_rule(self, spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        if shape.value_dim % _MAX_VECTOR_FLOATS:  # The kernel cannot handle a partly filled vector register.
            return super().plan_delta_rule(spans, shape)
        # Drop the last column, which gives each span's parent. The kernel runs spans in order, so it does not need it.
        span_table = upload(spans[:, :SPAN_PARENT], self.device, np.int32)

        def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
            num_rows = len(mixed)
            output = torch.empty((num_rows, shape.value_heads, shape.value_dim))
            decay = log_decay.exp().contiguous()
            strength = strength.contiguous()
            self._delta_rule(
                *_pointers(mixed, decay, strength, states, output, span_table),
                len(spans),
                num_rows,
                shape.key_heads,
                shape.value_heads,
                shape.key_dim,
                shape.value_dim,
                self._threads,
            )
            return output

        return run

    def norm_and_gate(self, heads: Tensor, gates: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        dim = len(weight)
        heads_in_all_rows = heads.numel() // dim
        output = torch.empty_like(gates)
        self._norm_and_gate(*_pointers(heads, gates, weight, output), heads_in_all_rows, dim, epsilon, self._threads)
        return output

    def best_tokens(self, logits: Tensor, masks: Masks | None = None) -> tuple[Tensor, Tensor]:
        num_rows, vocab_size = logits.shape
        logits = (logits if logits.dtype == self.dtype else logits.float()).contiguous()
        masks = masks or Masks(rows=[], bits=np.zeros((0, 0), np.int32))
        mask_of_row = np.full(num_rows, _NO_MASK)
        mask_of_row[masks.rows] = np.arange(len(masks.rows))
        tables = (upload(masks.bits, self.device, np.int32), upload(mask_of_row, self.device))
        largest_logits = torch.empty(num_rows)
        tokens = torch.empty(num_rows, dtype=torch.int64)
        pointers = _pointers(logits, *tables, largest_logits, tokens)
        self._best_tokens[logits.dtype](*pointers, num_rows, vocab_size, masks.bits.shape[1], self._threads)
        return largest_logits, tokens

    def sampling_weights(self, logits: Tensor, filters: np.ndarray) -> Tensor:
        num_rows, vocab_size = logits.shape
        logits = logits.float().contiguous()
        filter_table = upload(filters, self.device, np.float32)
        output = torch.empty((num_rows, vocab_size))
        self._sampling_weights(*_pointers(logits, filter_table, output), num_rows, vocab_size, self._threads)
        return output

    def random_bits(self, streams: np.ndarray, count: int) -> Tensor:
        stream_table = upload(streams, self.device)
        output = torch.empty((len(streams), count), dtype=torch.int64)
        self._random_bits(*_pointers(stream_table, self.jump_table(count), output), len(streams), count, self._threads)
        return output
