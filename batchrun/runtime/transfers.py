"""Copies between the host and a device that make neither wait for the other."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _staged(values: Any, device: torch.device, dtype: Any) -> Tensor:
    host = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return host.pin_memory() if device.type == "cuda" else host  # A copy from pageable memory may wait for the GPU.


def upload(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    return _staged(values, device, dtype).to(device, non_blocking=True)


def take_rows(table: Tensor, rows: list[int] | np.ndarray) -> Tensor:
    if len(rows) == len(table) and np.array_equal(rows, np.arange(len(table))):
        return table
    return table.index_select(0, upload(rows, table.device))


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Download:
    """Starts copying tensors of one device to the host."""

    def __init__(self, **tensors: Tensor) -> None:
        self._copies = {name: each.to("cpu", non_blocking=True) for name, each in tensors.items()}
        self._arrived = None
        device = next(iter(tensors.values())).device
        if device.type == "cuda":
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(device))

    def wait(self) -> dict[str, np.ndarray]:
        """For these tensors only, and not for work that was launched after them."""
        if self._arrived:
            self._arrived.synchronize()
        return {name: each.numpy() for name, each in self._copies.items()}


class DoesNotFit(Exception):
    """A step's tables are not of the shapes that a graph was captured with."""


class Tables:
    """Uploads the integer tables that describe a step: into new tensors, or into those that a CUDA graph reads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Tensor] | None = None
        self._used = 0
        self._may_grow = False

    @property
    def is_fixed(self) -> bool:
        return self._buffers is not None

    @contextlib.contextmanager
    def fixed(self, buffers: list[Tensor]) -> Iterator[None]:
        """Uploads fill `buffers` in turn. An empty list is first given a buffer for each upload."""
        self._buffers, self._used, self._may_grow = buffers, 0, not buffers
        try:
            yield
            if self._used != len(buffers):
                raise DoesNotFit
        finally:
            self._buffers = None

    def upload(self, values: Any, dtype: Any = np.int64, room: int | None = None) -> Tensor:
        """A table with `room` may vary in length up to that. What a fixed one holds past its length is stale."""
        if self._buffers is None:
            return upload(values, self._device, dtype)
        host = _staged(values, self._device, dtype)
        shape = (len(host) if room is None else room, *host.shape[1:])
        if self._may_grow:
            self._buffers.append(torch.zeros(shape, dtype=host.dtype, device=self._device))
        if self._used == len(self._buffers) or self._buffers[self._used].shape != shape or len(host) > shape[0]:
            raise DoesNotFit
        buffer = self._buffers[self._used]
        self._used += 1
        buffer[: len(host)].copy_(host, non_blocking=True)
        return buffer
