"""Weights in the layout of csrc/product.h, and the products on them."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20


class _Matrix(ctypes.Structure):  # As in csrc/product.h.
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "scales", "bias")),
        *((name, ctypes.c_int) for name in ("words", "width", "is_gated")),
    )


class Packer:
    """Large weights lie end to end in huge pages, since a decode step streams through all of them."""

    def __init__(self, pack: Callable[..., None], panel: int, threads: int) -> None:
        self._pack, self._panel, self._threads = pack, panel, threads
        self._slab = torch.empty(0, dtype=torch.uint8)

    def packed(self, rows: Tensor, is_gated: bool) -> Tensor:
        rows = rows.contiguous().flatten().view(torch.uint8).view(len(rows), -1)
        width, outputs = len(rows) // (1 + is_gated), self._panel // (1 + is_gated)
        panels = self._allocate(-(-width // outputs) * self._panel * rows.shape[1])
        layout = _Matrix(panels.data_ptr(), None, None, rows.shape[1] // 4, width, is_gated)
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
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        is_gated: bool,
        inputs: tuple[torch.dtype, int],
    ) -> None:
        self._multiply, self._width = multiply, len(weight) // (1 + is_gated)
        self._dtype, self._depth = inputs
        columns = (None if each is None else packer.packed(each.float()[:, None], is_gated) for each in (scales, bias))
        self._kept = packer.packed(weight, is_gated), *columns
        pointers = (None if each is None else each.data_ptr() for each in self._kept)
        words = weight.shape[1] * weight.itemsize // 4
        self._matrix = ctypes.byref(_Matrix(*pointers, words, self._width, is_gated))

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != self._dtype or inputs.shape[1:] != (self._depth,):
            raise ValueError(f"the product takes {self._dtype} rows of {self._depth} values")
        rows, inputs = inputs.shape[0], inputs.contiguous()
        output = inputs.new_empty((rows, self._width))
        self._multiply(inputs.data_ptr(), self._matrix, output.data_ptr(), rows)
        return output
