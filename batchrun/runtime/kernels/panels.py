"""Packs weights into the layout of the CPU's matrix products, and calls those products.

A word is four bytes: one float, two bfloat16 values, or several codes (quantised weights of 4 or 8 bits). A panel holds
the weights of a few adjacent outputs as [words of input, outputs], so that a product reads memory sequentially. The C++
code that fills and reads the panels is in csrc/product.h.

A gated product computes activation(gate) * up. Its weight has two rows per output: all gate rows, then all up rows.
"""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from batchrun.runtime.config import Nonlinearities
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.plain import Weight
from batchrun.runtime.kernels.quantised import FP4, FP8, INT4, INT8, Quantised

_WORD_BYTES = 4
_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 64 << 20  # A slab is a region of huge pages that several matrices share.
_MIN_BYTES_IN_SLAB = _HUGE_PAGE_BYTES // 8  # Smaller matrices get an ordinary allocation.


class Gate(IntEnum):
    """The activation of a gated product, as in csrc/rowwise.h."""

    UNGATED = 0
    SILU = 1
    GELU = 2
    CLAMPED = 3

    @classmethod
    def of(cls, nonlinearities: Nonlinearities) -> "Gate":
        if nonlinearities.is_clamped:
            return cls.CLAMPED
        return cls.GELU if nonlinearities.is_gelu else cls.SILU


class _Stored(IntEnum):
    """How a matrix's weights are stored, as in csrc/product.h."""

    ALIKE = 0  # The weights have the same dtype as the inputs.
    BFLOAT16 = 1  # The weights are bfloat16, and the inputs are fp32.
    INT4 = 2
    INT8 = 3
    FP8 = 4
    DYNAMIC_INT8 = 5
    FP4 = 6


_STORED_BY_CODE_TYPE = {INT4: _Stored.INT4, INT8: _Stored.INT8, FP8: _Stored.FP8, FP4: _Stored.FP4}


class Matrix(ctypes.Structure):
    """A mirror of `Matrix` in csrc/product.h, which documents the fields. Its raw pointers keep no tensor alive."""

    _fields_ = (
        ("panels", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("group_scales", ctypes.c_void_p),
        ("group_offsets", ctypes.c_void_p),
        ("balance", ctypes.c_void_p),
        ("words", ctypes.c_int),
        ("width", ctypes.c_int),
        ("gate", ctypes.c_int),
        ("stored", ctypes.c_int),
        ("depth", ctypes.c_int),
        ("group_words", ctypes.c_int),
        ("ends_with_gelu", ctypes.c_int),
    )


def fits_panels(weight: Weight, dtype: torch.dtype) -> bool:
    """Return whether the weight can be packed as it is.

    Each row, and each quantisation group, must fill a whole number of words. The columns must not be permuted.
    """
    if isinstance(weight, DynamicInt8):
        return True  # Its rows are already padded.
    num_inputs = weight.shape[1]
    if isinstance(weight, Quantised):
        codes_per_word = _WORD_BYTES * weight.codes_per_byte
        fills_whole_words = num_inputs % codes_per_word == 0 and weight.group % codes_per_word == 0
        return weight.columns is None and fills_whole_words
    return num_inputs * dtype.itemsize % _WORD_BYTES == 0


class Packer:
    """Copies matrices into panels.

    Large matrices are placed end to end in huge pages, because each decode step reads through all of the weights.
    """

    def __init__(self, pack: Callable[..., None], panel_width: int, threads: int) -> None:
        self._pack = pack
        self._panel_width = panel_width
        self._threads = threads
        self._free_slab = torch.empty(0, dtype=torch.uint8)

    def packed(self, rows: Tensor, is_gated: bool) -> Tensor:
        """Pack a matrix [outputs, ...] into panels, and return them as bytes. Each row must fill whole words."""
        row_bytes = rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1)
        bytes_per_row = row_bytes.shape[1]
        rows_per_output = 2 if is_gated else 1
        width = len(rows) // rows_per_output
        outputs_per_panel = self._panel_width // rows_per_output
        num_panels = math.ceil(width / outputs_per_panel)
        panels = self._allocate(num_panels * self._panel_width * bytes_per_row)
        # Packing only tests whether `gate` is zero, so a bool can stand in for the activation.
        layout = Matrix(panels=panels.data_ptr(), words=bytes_per_row // _WORD_BYTES, width=width, gate=is_gated)
        self._pack(row_bytes.data_ptr(), ctypes.byref(layout), self._threads)
        return panels

    def _allocate(self, num_bytes: int) -> Tensor:
        if num_bytes < _MIN_BYTES_IN_SLAB:
            return torch.empty(num_bytes, dtype=torch.uint8)
        if num_bytes > len(self._free_slab):
            self._free_slab = _map_huge_pages(max(num_bytes, _SLAB_BYTES))
        allocated = self._free_slab[:num_bytes]
        self._free_slab = self._free_slab[num_bytes:]
        return allocated


def _map_huge_pages(num_bytes: int) -> Tensor:
    """Allocate at least `num_bytes` bytes, aligned to the start of a huge page."""
    memory = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Some systems have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    slab = torch.frombuffer(memory, dtype=torch.uint8)
    bytes_to_boundary = -slab.data_ptr() % _HUGE_PAGE_BYTES
    return slab[bytes_to_boundary:]


class _Unpacked(NamedTuple):
    """The parts of a dense or quantised weight, ready to be packed."""

    rows: Tensor  # The weights or codes [outputs, ...], in the dtype in which they will be stored.
    stored: _Stored
    depth: int  # The number of inputs.
    factors: dict[str, Tensor | None]  # Scales and offsets [outputs, ...], keyed by their field names in `Matrix`.


def _unpacked(weight: Weight, input_dtype: torch.dtype) -> _Unpacked:
    if isinstance(weight, DynamicInt8):
        # The `vpdpbusd` instruction needs unsigned weights. Flipping the top bit adds 128, which the kernel undoes.
        unsigned = weight.integers.view(torch.uint8) ^ 128
        return _Unpacked(unsigned, _Stored.DYNAMIC_INT8, len(weight.balance), {"scales": weight.scales})
    depth = weight.shape[1]
    if isinstance(weight, Quantised):
        scales_field = "scales" if weight.has_per_output_scale else "group_scales"
        factors = {scales_field: weight.scales, "group_offsets": weight.offsets}
        return _Unpacked(weight.codes.view(torch.uint8), _STORED_BY_CODE_TYPE[weight.codes.dtype], depth, factors)
    # With fp32 inputs, bfloat16 weights stay at half the size, provided that they pair up into whole words.
    is_narrower_than_inputs = weight.dtype == torch.bfloat16 and input_dtype != torch.bfloat16
    if is_narrower_than_inputs and depth % 2 == 0:
        return _Unpacked(weight, _Stored.BFLOAT16, depth, {})
    return _Unpacked(weight.to(input_dtype), _Stored.ALIKE, depth, {})


class PanelProduct:
    """A linear layer that owns its packed weights. Calling it maps [rows, inputs] to [rows, outputs]."""

    def __init__(
        self,
        packer: Packer,
        multiply: Callable[..., None],
        weight: Weight,
        bias: Tensor | None,
        gate: Gate,
        dtype: torch.dtype,
    ) -> None:
        """Pack the weight and bias for inputs of type `dtype`.

        `multiply` is the C++ product. It takes pointers to the inputs, the `Matrix` and the output, then a row count.
        """
        rows, stored, depth, factors = _unpacked(weight, dtype)
        is_gated = gate != Gate.UNGATED
        self._multiply = multiply
        self._dtype = dtype
        self._depth = depth
        self._width = len(rows) // 2 if is_gated else len(rows)

        # This keeps alive the tensors that `self.matrix` points to. The keys are field names of `Matrix`.
        self._tensors: dict[str, Tensor] = {}
        for field, values in {"bias": bias, **factors}.items():
            if values is not None:
                self._tensors[field] = packer.packed(values.float().reshape(len(rows), -1), is_gated)
        self._tensors["panels"] = packer.packed(rows, is_gated)
        if isinstance(weight, DynamicInt8):
            self._tensors["balance"] = weight.balance

        words = rows.shape[1] * rows.itemsize // _WORD_BYTES
        # This is the number of words that share a scale. Without quantisation groups, it is the whole row.
        group_words = words * weight.group // depth if isinstance(weight, Quantised) else words
        pointers = {field: tensor.data_ptr() for field, tensor in self._tensors.items()}
        self.matrix = Matrix(
            **pointers, words=words, width=self._width, gate=gate, stored=stored, depth=depth, group_words=group_words
        )
        self._matrix_pointer = ctypes.byref(self.matrix)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != self._dtype or inputs.shape[1:] != (self._depth,):
            raise ValueError(f"the product takes {self._dtype} rows of {self._depth} values")
        inputs = inputs.contiguous()
        num_rows = inputs.shape[0]
        output = inputs.new_empty((num_rows, self._width))
        self._multiply(inputs.data_ptr(), self._matrix_pointer, output.data_ptr(), num_rows)
        return output
