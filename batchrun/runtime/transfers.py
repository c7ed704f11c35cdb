"""Copies between the host and a device that make neither wait for the other.

The engine plans the next step while a GPU runs the last one, so one blocking copy would leave the GPU idle.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _host_tensor(values: Any, device: torch.device, dtype: Any) -> Tensor:
    """Return the values as a tensor on the host, ready to be copied to `device`. `dtype` is a NumPy type."""
    host = torch.from_numpy(np.ascontiguousarray(values, dtype))
    if device.type == "cuda":
        return host.pin_memory()  # A copy from pageable memory may wait for the GPU.
    return host


def upload(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    """Start copying a list or an array to the device, and return the tensor there."""
    return _host_tensor(values, device, dtype).to(device, non_blocking=True)


def take_rows(table: Tensor, rows: list[int] | np.ndarray) -> Tensor:
    """Return `table[rows]`. If those are all the rows in order, the result is the table itself and not a copy."""
    if len(rows) == len(table) and np.array_equal(rows, np.arange(len(table))):
        return table
    return table.index_select(0, upload(rows, table.device))


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `device` is the current GPU. Triton launches on that one, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Download:
    """A copy of some named tensors from one device to the host. It starts when the object is made."""

    def __init__(self, **tensors: Tensor) -> None:
        self._copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        self._arrived = None
        device = next(iter(tensors.values())).device
        if device.type == "cuda":
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(device))

    def wait(self) -> dict[str, np.ndarray]:
        """Return the arrays by name. This waits for these tensors only, and not for work launched after them."""
        if self._arrived:
            self._arrived.synchronize()
        return {name: copy.numpy() for name, copy in self._copies.items()}


class DoesNotFit(Exception):
    """A step's tables are not of the shapes that a CUDA graph was captured with."""


class Tables:
    """Uploads the integer tables that describe a step: into new tensors, or into those that a CUDA graph reads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Tensor] | None = None
        self._num_used = 0
        self._is_allocating = False

    @property
    def is_fixed(self) -> bool:
        """Whether uploads go into a graph's static buffers at present."""
        return self._buffers is not None

    @contextlib.contextmanager
    def fixed(self, buffers: list[Tensor]) -> Iterator[None]:
        """Make the uploads inside this context fill `buffers` in turn, and raise DoesNotFit unless they match.

        An empty list is given a new buffer for each upload, which is how a graph gets its buffers.
        """
        self._buffers = buffers
        self._num_used = 0
        self._is_allocating = not buffers
        try:
            yield
            if self._num_used != len(buffers):
                raise DoesNotFit
        finally:
            self._buffers = None

    def upload(self, values: Any, dtype: Any = np.int64, room: int | None = None) -> Tensor:
        """Return the table on the device.

        With `room`, a fixed table may vary in length up to that. What its buffer holds past the length is stale.
        """
        if self._buffers is None:
            return upload(values, self._device, dtype)
        host = _host_tensor(values, self._device, dtype)
        capacity = len(host) if room is None else room
        shape = (capacity, *host.shape[1:])
        if self._is_allocating:
            self._buffers.append(torch.zeros(shape, dtype=host.dtype, device=self._device))
        if self._num_used == len(self._buffers):
            raise DoesNotFit
        buffer = self._buffers[self._num_used]
        if buffer.shape != shape or len(host) > capacity:
            raise DoesNotFit
        self._num_used += 1
        buffer[: len(host)].copy_(host, non_blocking=True)
        return buffer
