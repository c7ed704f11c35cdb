"""Weights in the layout of csrc/product.h, and the products on them."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from enum import IntEnum

import torch
from torch import Tensor

from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.plain import Weight
from batchrun.runtime.kernels.quantised import FP8, INT4, INT8, Quantised

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20


Gate = IntEnum("Gate", "UNGATED SILU GELU", start=0)  # As in csrc/rowwise.h.
_Stored = IntEnum("_Stored", "ALIKE BFLOAT16 INT4 INT8 FP8 DYNAMIC_INT8", start=0)  # As in csrc/product.h.
_CODES = {INT4: _Stored.INT4, INT8: _Stored.INT8, FP8: _Stored.FP8}


class Matrix(ctypes.Structure):  # As in csrc/product.h.
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "scales", "bias", "group_scales", "group_offsets", "balance")),
        *((name, ctypes.c_int) for name in ("words", "width", "gate", "stored", "depth", "group_words")),
    )


def fits_panels(weight: Weight, dtype: torch.dtype) -> bool:
    """Whether its rows, and any groups, are whole words."""
    if not isinstance(weight, Quantised):
        return isinstance(weight, DynamicInt8) or weight.shape[1] * dtype.itemsize % 4 == 0
    per_word = 8 if weight.codes.dtype == INT4 else 4
    return weight.columns is None and weight.shape[1] % per_word == weight.group % per_word == 0


class Packer:
    """Large weights lie end to end in huge pages, since a decode step streams through all of them."""

    def __init__(self, pack: Callable[..., None], panel: int, threads: int) -> None:
        self._pack, self._panel, self._threads = pack, panel, threads
        self._slab = torch.empty(0, dtype=torch.uint8)

    def packed(self, rows: Tensor, is_gated: bool) -> Tensor:
        rows = rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1)
        width, outputs = len(rows) // (1 + is_gated), self._panel // (1 + is_gated)
        panels = self._allocate(-(-width // outputs) * self._panel * rows.shape[1])
        layout = Matrix(panels.data_ptr(), words=rows.shape[1] // 4, width=width, gate=is_gated)
        self._pack(rows.data_ptr(), ctypes.byref(layout), self._threads)
        return panels

    def _allocate(self, size: int) -> Tensor:
        if size < _HUGE_PAGE // 8:
            return torch.empty(size, dtype=torch.uint8)
        if size > len(self._slab):
            memory = mmap.mmap(-1, max(size, _SLAB_BYTES) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # A system without them.
                memory.madvise(mmap.MADV_HUGEPAGE)
            slab = torch.frombuffer(memory, dtype=torch.uint8)
            self._slab = slab[-slab.data_ptr() % _HUGE_PAGE :]
        taken, self._slab = self._slab[:size], self._slab[size:]
        return taken


class PanelProduct:
    """`multiply` takes the pointers to inputs, matrix and output, and the number of rows."""

    def __init__(
        self,
        packer: Packer,
        multiply: Callable[..., None],
        weight: Weight,
        bias: Tensor | None,
        gate: Gate,
        dtype: torch.dtype,
    ) -> None:
        """The inputs are of `dtype`."""
        floats, self._kept, group = {"bias": bias}, dict[str, Tensor](), None
        if isinstance(weight, DynamicInt8):
            rows, stored, depth = weight.integers.view(torch.uint8) ^ 128, _Stored.DYNAMIC_INT8, len(weight.balance)
            floats["scales"], self._kept["balance"] = weight.scales, weight.balance
        elif isinstance(weight, Quantised):
            rows, stored, depth, group = weight.codes, _CODES[weight.codes.dtype], weight.shape[1], weight.group
            floats["scales" if weight.is_by_output else "group_scales"] = weight.scales
            floats["group_offsets"] = weight.offsets
        else:
            depth = weight.shape[1]
            is_narrow = weight.dtype == torch.bfloat16 != dtype and depth % 2 == 0
            rows, stored = (weight, _Stored.BFLOAT16) if is_narrow else (weight.to(dtype), _Stored.ALIKE)
        arrays = {name: each.float().reshape(len(rows), -1) for name, each in floats.items() if each is not None}
        self._kept |= {name: packer.packed(each, bool(gate)) for name, each in (arrays | {"panels": rows}).items()}
        self._multiply, self._dtype, self._depth, self._width = multiply, dtype, depth, len(rows) // (2 if gate else 1)
        words = rows.shape[1] * rows.itemsize // 4
        self.matrix = Matrix(
            **{name: each.data_ptr() for name, each in self._kept.items()},
            **{"words": words, "width": self._width, "gate": gate, "stored": stored, "depth": depth},
            group_words=words * group // depth if group else words,
        )
        self._matrix = ctypes.byref(self.matrix)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != self._dtype or inputs.shape[1:] != (self._depth,):
            raise ValueError(f"the product takes {self._dtype} rows of {self._depth} values")
        rows, inputs = inputs.shape[0], inputs.contiguous()
        output = inputs.new_empty((rows, self._width))
        self._multiply(inputs.data_ptr(), self._matrix, output.data_ptr(), rows)
        return output
