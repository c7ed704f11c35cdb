"""Runs a stock model with its own attention, on padded batches of a step's branches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.stock.model import StockModel
from batchrun.runtime.scheduling.step import Step, in_waves, joined_spans

_BATCH_TOKENS = 1 << 15  # Past and new together, with padding.
# From these lengths on, Llama 4, Doge and DeepSeek-V3.2 go by the length of the cache, which padding would change.
_HORIZONS = ("floor_scale", "keep_window_size", "index_topk")


class _Branch(NamedTuple):
    rows: range
    slots: list[int]  # Of its whole path. The rows' are last.


def _branches(step: Step) -> Iterator[list[_Branch]]:
    """In waves: each needs the keys of the one before."""
    spans, runs = joined_spans(step)
    for wave in in_waves(spans):
        bounds = zip(wave.tolist(), spans[wave, :2].tolist(), strict=True)
        yield [_Branch(range(*rows), runs[at].slots_before(step.positions[rows[1] - 1] + 1)) for at, rows in bounds]


def _batches(branches: Iterable[_Branch], by_new_tokens: bool, horizon: float = math.inf) -> Iterator[list[_Branch]]:
    """Branches whose lengths are within a factor of two. Where padding could reach `horizon`, they need none."""
    alike: dict[tuple[Any, int], list[_Branch]] = defaultdict(list)
    for each in branches:
        bits = max((len(each.slots) - 1).bit_length(), 7)
        is_near = 2 << bits >= horizon
        alike[
            (len(each.rows), len(each.slots)) if is_near else len(each.rows).bit_length() * by_new_tokens, bits
        ].append(each)
    for (_, length_bits), group in alike.items():
        size = max((_BATCH_TOKENS if by_new_tokens else _BATCH_TOKENS // 16) >> length_bits, 1)
        yield from (group[at : at + size] for at in range(0, len(group), size))


def _rows_to_read(step: Step, batch: list[_Branch]) -> dict[int, int]:
    """With the place of each one's branch. Asked for no logits, a model gives them all, so there is one at least."""
    read = set(step.logit_rows.tolist())
    return {row: at for at, each in enumerate(batch) for row in each.rows if row in read} or {batch[0].rows[0]: 0}


def _stacked(step: Step, logits: dict[int, Tensor]) -> Tensor:
    return torch.stack([logits[row] for row in step.logit_rows.tolist()]) if len(step.logit_rows) else torch.empty(0)


def horizon_of(model: StockModel) -> float:
    text = model.module.config.get_text_config()
    return min(filter(None, (getattr(text, name, None) for name in _HORIZONS)), default=math.inf)


class _Gathering(DynamicLayer):
    """Stores a batch's new keys and values in their slots, and gives each branch those of its path."""

    def __init__(self, stored: list[Tensor], slots: Tensor, new: tuple[Tensor, Tensor], num_past: int) -> None:
        """`slots` is [branches, past and new tokens]. `new` has the branch and column of each real new token."""
        super().__init__()
        self._stored, self._slots, self._new, self._length = stored, slots, new, num_past

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for stored, given in zip(self._stored, (keys, values), strict=True):
            stored[self._slots[:, self._length :][self._new]] = given.transpose(1, 2)[self._new]
        self.keys, self.values = (
            each[self._slots[:, None], torch.arange(each.shape[1], device=each.device)[:, None]]
            for each in self._stored
        )
        self.is_initialized, self._length = True, self._slots.shape[1]
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length


class Padded:
    """Stock attention needs each branch's keys side by side, so every layer gathers them once in a step."""

    can_share, name = True, "stock"

    def __init__(self, model: StockModel) -> None:
        self._model, probe = model, DynamicCache()
        model.logits(model.tensor([[0] * 3]), [[0], [2]], probe)
        self._shapes = [[each[0, :, 2].shape for each in (layer.keys, layer.values)] for layer in probe.layers]
        if not self._shapes:
            raise ValueError("it keeps no keys and values")
        self._horizon = horizon_of(model)

    def new_cache(self, num_slots: int) -> Cache:
        options: dict[str, Any] = {"dtype": self._model.dtype, "device": self._model.device}
        return Cache([[torch.empty((num_slots, *shape), **options) for shape in layer] for layer in self._shapes])

    def workspace_slots(self, step_tokens: int) -> int:
        return 2 * _BATCH_TOKENS

    def forward(self, step: Step, cache: Cache) -> Tensor:
        logits, inputs = dict[int, Tensor](), self._model.inputs(step)
        for batch in (batch for wave in _branches(step) for batch in _batches(wave, True, self._horizon)):
            read = _rows_to_read(step, batch)
            places = [[*read.values()], [row - batch[at].rows.start for row, at in read.items()]]
            logits.update(zip(read, self._extend(inputs, batch, cache, places), strict=True))
        return _stacked(step, logits)

    def _extend(
        self, inputs: tuple[Tensor, Tensor], batch: list[_Branch], cache: Cache, places: list[list[int]]
    ) -> Tensor:
        """The past is padded on the left and the new tokens on the right, so no padding lies within a window.

        Padding repeats a real slot, since one that was never written may hold NaN.
        """
        tensor = self._model.tensor
        starts, num_new, lengths = np.array([(x.rows.start, len(x.rows), len(x.slots)) for x in batch]).T[..., None]
        num_past = int((lengths - num_new).max())
        columns = np.arange(-num_past, num_new.max())
        within = columns + lengths - num_new
        slots = [np.take(each.slots, at, mode="clip") for each, at in zip(batch, within, strict=True)]
        rows = starts + np.minimum(columns[num_past:], num_new - 1)
        gathered, (branch, column) = tensor(slots), tensor(np.nonzero(columns[num_past:] < num_new))
        past = DynamicCache()
        past.layers += [_Gathering(layer, gathered, (branch, column), num_past) for layer in cache.layers]
        tokens, positions = (each[tensor(rows)] for each in inputs)
        return self._model.logits(tokens, places, past, positions, attention_mask=tensor(within >= 0))


class Rereading:
    """For a model whose cache holds anything but keys and values. It reads its whole text again for every token."""

    can_share, name = False, "stock-uncached"

    def __init__(self, model: StockModel) -> None:
        self._model = model

    def new_cache(self, num_slots: int) -> Cache:
        return Cache([[torch.empty(num_slots, dtype=torch.int64, device=self._model.device)]])

    def workspace_slots(self, step_tokens: int) -> int:
        return 0

    def forward(self, step: Step, cache: Cache) -> Tensor:
        tokens, read, logits = cache.layers[0][0], set(step.logit_rows.tolist()), dict[int, Tensor]()
        tokens[self._model.tensor(step.slots)] = self._model.tensor(step.token_ids)
        ending = (each for wave in _branches(step) for each in wave if each.rows[-1] in read)
        for batch in _batches(ending, False, horizon_of(self._model)):
            rows, columns = _rows_to_read(step, batch), range(max(len(each.slots) for each in batch))
            padded = self._model.tensor([np.take(each.slots, columns, mode="clip") for each in batch])
            mask = self._model.tensor([np.less(columns, len(each.slots)) for each in batch])  # Not all are causal.
            places = [[*rows.values()], step.positions[[*rows]]]
            found = self._model.logits(tokens[padded], places, attention_mask=mask)
            logits.update(zip(rows, found, strict=True))
        return _stacked(step, logits)
