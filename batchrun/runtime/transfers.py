"""Non-blocking copies between the host and a device.

The engine plans the next step (one forward pass) while the GPU runs the previous one, so a single blocking copy would
leave the GPU idle. A step's "tables" are the integer index tensors that describe it to the kernels.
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
    """Return a context in which `device` is the current GPU.

    Triton launches kernels on the current GPU, regardless of which one holds their tensors.
    """
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Download:
    """An asynchronous copy of named tensors from one device to the host. The constructor starts it."""

    def __init__(self, **tensors: Tensor) -> None:
        self._copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        self._arrived = None  # On a GPU, this is a CUDA event that completes when the copies have finished.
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
    """A step's index tensors differ in number or shape from those that a CUDA graph was captured with."""


class Tables:
    """Uploads a step's index tensors, either into new tensors or into the static buffers that a CUDA graph reads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Tensor] | None = None  # The graph's static buffers. This is None outside `fixed`.
        self._num_used = 0  # The number of buffers filled so far, which is also the index of the next one.
        self._is_allocating = False  # Whether each upload creates its buffer first.

    @property
    def is_fixed(self) -> bool:
        """Whether uploads go into a graph's static buffers at present."""
        return self._buffers is not None

    @contextlib.contextmanager
    def fixed(self, buffers: list[Tensor]) -> Iterator[None]:
        """Direct the uploads inside this context into `buffers`, one buffer each and in order.

        Raise DoesNotFit if the uploads differ from the buffers in number or shape. If `buffers` is empty, each upload
        appends a new buffer to it instead. This is how a CUDA graph's buffers are first allocated.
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
        """Start copying the values to the device, and return the tensor there.

        `room` only matters inside `fixed`. It is the length of the buffer, so `values` may have any length up to it.
        The whole buffer is returned, and its entries beyond `len(values)` are stale.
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
