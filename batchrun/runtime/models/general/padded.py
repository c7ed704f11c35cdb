"""Two ways to run a transformers model with its own attention, on padded batches. `network.py` chooses one.

`Padded` keeps keys and values in batchrun's KV cache. `Rereading` recomputes them for every new token.

A step is one forward pass, with a row for each new token. A slot is one token's place in the cache. Both classes split
a step into "branches", which are runs of adjacent rows from one sequence, and batch the branches of similar length.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from batchrun.runtime.models.general.model import GeneralModel
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.scheduling.step import Step, in_waves, joined_spans

_BATCH_TOKENS = 1 << 15  # The token budget of a batch. It counts cached tokens, new tokens and padding.
_UNCACHED_BATCH_TOKENS = _BATCH_TOKENS // 16  # The budget is smaller without a cache, as every token is computed.
_MIN_LENGTH_BITS = 7  # All branches of up to 2**7 tokens fall into the same length bucket.
# Config options of Llama 4, Doge and DeepSeek-V3.2. Each is a length (the "horizon") from which the model's results
# depend on the length of its cache, so that padding would change them.
_HORIZON_OPTIONS = ("floor_scale", "keep_window_size", "index_topk")


class _Branch(NamedTuple):
    """Consecutive rows of a step that belong to one sequence."""

    rows: range
    slots: list[int]  # The slots of the whole sequence so far. The slots of `rows` come last.


def horizon_of(model: GeneralModel) -> float:
    """Return the length from which padding would change a model's results. For most models it is infinite."""
    text_config = model.module.config.get_text_config()
    lengths = [getattr(text_config, name, None) for name in _HORIZON_OPTIONS]
    return min((length for length in lengths if length), default=math.inf)


def _waves_of_branches(step: Step) -> Iterator[list[_Branch]]:
    """Yield a step's branches in groups ("waves"), each of which needs the keys that earlier groups compute.

    For example, a shared prefix is in one wave, and the branches that continue it are in the next.
    """
    spans, nodes = joined_spans(step)
    for wave in in_waves(spans):
        branches = []
        row_ranges = spans[wave, :2].tolist()
        for index, (row_start, row_end) in zip(wave.tolist(), row_ranges, strict=True):
            length = step.positions[row_end - 1] + 1
            branches.append(_Branch(range(row_start, row_end), nodes[index].slots_before(length)))
        yield branches


def _batches(branches: Iterable[_Branch], horizon: float, *, is_cached: bool) -> Iterator[list[_Branch]]:
    """Yield batches of branches whose lengths are within a factor of two.

    With a cache, their numbers of new tokens are also within a factor of two. If padding could take a branch to the
    length `horizon`, it is batched only with branches of exactly its size, so that no padding is needed.
    """
    groups: dict[tuple[Any, int], list[_Branch]] = defaultdict(list)
    for branch in branches:
        # 2**length_bits is the branch's length, rounded up to a power of two.
        length_bits = max((len(branch.slots) - 1).bit_length(), _MIN_LENGTH_BITS)
        max_padded_length = 2 << length_bits  # The cached and the new tokens may each be padded to 2**length_bits.
        size_key: Any = None
        if max_padded_length >= horizon:
            size_key = (len(branch.rows), len(branch.slots))
        elif is_cached:
            size_key = len(branch.rows).bit_length()
        groups[size_key, length_bits].append(branch)

    batch_tokens = _BATCH_TOKENS if is_cached else _UNCACHED_BATCH_TOKENS
    for (_, length_bits), group in groups.items():
        batch_size = max(batch_tokens >> length_bits, 1)
        for start in range(0, len(group), batch_size):
            yield group[start : start + batch_size]


def _rows_to_read(step: Step, batch: list[_Branch]) -> dict[int, int]:
    """Return the rows of a batch that need logits, each with the index of its branch.

    If no row does, return the first row anyway, because a model that is asked for no logits returns all of them.
    """
    logit_rows = set(step.logit_rows.tolist())
    branch_of_row = {}
    for index, branch in enumerate(batch):
        branch_of_row.update({row: index for row in branch.rows if row in logit_rows})
    return branch_of_row or {batch[0].rows[0]: 0}


def _stack_logits(step: Step, logits_by_row: dict[int, Tensor]) -> Tensor:
    """Stack the logits in the order of `step.logit_rows`."""
    if not len(step.logit_rows):
        return torch.empty(0)
    return torch.stack([logits_by_row[row] for row in step.logit_rows.tolist()])


class _GatheringLayer(DynamicLayer):
    """One layer of a transformers cache, backed by batchrun's KV cache."""

    def __init__(self, stored: list[Tensor], slots: Tensor, new_tokens: tuple[Tensor, Tensor], num_past: int) -> None:
        """`stored` has the keys and the values, each [slots, heads, dim]. `slots` is [branches, past and new tokens].

        `new_tokens` has the branch and the column of each new token that is not padding.
        """
        super().__init__()
        self._stored = stored
        self._slots = slots
        self._new_tokens = new_tokens
        self._length = num_past

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Store the new keys and values [branches, heads, new tokens, dim], and return past and new ones together."""
        new_slots = self._slots[:, self._length :][self._new_tokens]
        stored_keys, stored_values = self._stored
        stored_keys[new_slots] = keys.transpose(1, 2)[self._new_tokens]
        stored_values[new_slots] = values.transpose(1, 2)[self._new_tokens]
        self.keys = self._gather(stored_keys)
        self.values = self._gather(stored_values)
        self.is_initialized = True
        self._length = self._slots.shape[1]
        return self.keys, self.values

    def _gather(self, stored: Tensor) -> Tensor:
        """Copy each branch's keys or values out of the cache, as [branches, heads, tokens, dim]."""
        heads = torch.arange(stored.shape[1], device=stored.device)
        return stored[self._slots[:, None], heads[:, None]]

    def get_seq_length(self) -> int:
        return self._length


class Padded:
    """Runs the model with a KV cache.

    The model's attention needs each branch's keys in one contiguous tensor, so every layer gathers them in each step.
    """

    can_share = True  # Sequences can share the cache of a common prefix.
    name = "stock"  # This means transformers' own modules. The name is stored as part of the model identity.

    def __init__(self, model: GeneralModel) -> None:
        """Learn the shapes of a token's keys and values from a trial run of three tokens."""
        self._model = model
        trial_cache = DynamicCache()
        model.logits(model.tensor([[0, 0, 0]]), places=[[0], [2]], cache=trial_cache)
        # Keys and values are [sequences, heads, tokens, dim], so these are the [heads, dim] of the last token.
        self._shapes = [[layer.keys[0, :, 2].shape, layer.values[0, :, 2].shape] for layer in trial_cache.layers]
        if not self._shapes:
            raise ValueError("it keeps no keys and values")
        self._horizon = horizon_of(model)

    def new_cache(self, num_slots: int) -> KVCache:
        def new_tensor(shape: torch.Size) -> Tensor:
            return torch.empty((num_slots, *shape), dtype=self._model.dtype, device=self._model.device)

        layers = [[new_tensor(key_shape), new_tensor(value_shape)] for key_shape, value_shape in self._shapes]
        return KVCache(layers)

    def workspace_slots(self, step_tokens: int) -> int:
        """Return the number of tokens whose keys and values a step may hold outside the cache."""
        return 2 * _BATCH_TOKENS  # The cached and the new tokens are padded separately.

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        tokens, positions = self._model.inputs(step)
        logits_by_row: dict[int, Tensor] = {}
        for wave in _waves_of_branches(step):
            for batch in _batches(wave, self._horizon, is_cached=True):
                branch_of_row = _rows_to_read(step, batch)
                columns = [row - batch[index].rows.start for row, index in branch_of_row.items()]
                places = [list(branch_of_row.values()), columns]
                logits = self._run_batch(batch, tokens, positions, cache, places)
                logits_by_row.update(zip(branch_of_row, logits, strict=True))
        return _stack_logits(step, logits_by_row)

    def _run_batch(
        self, batch: list[_Branch], tokens: Tensor, positions: Tensor, cache: KVCache, places: list[list[int]]
    ) -> Tensor:
        """Run a batch, given the tokens and positions of the whole step, and return the logits at `places`.

        `places` is two lists: the branch of each wanted token, and its column among that branch's new tokens.

        The past is padded on the left and the new tokens on the right, so no padding separates two real tokens and
        takes up part of a sliding window. Padding repeats a real slot, since an unwritten slot may hold NaN.
        """
        upload = self._model.tensor
        # These three are [branches, 1].
        first_rows = np.array([[branch.rows.start] for branch in batch])
        num_new = np.array([[len(branch.rows)] for branch in batch])
        num_past = np.array([[len(branch.slots)] for branch in batch]) - num_new

        max_past = int(num_past.max())
        new_columns = np.arange(num_new.max())
        # For each branch and column, the index into `branch.slots`. It is negative in the padding on the left.
        slot_indices = np.arange(-max_past, len(new_columns)) + num_past
        padded_slots = []
        for branch, indices in zip(batch, slot_indices, strict=True):
            padded_slots.append(np.take(branch.slots, indices, mode="clip"))
        slots = upload(padded_slots)
        # The branch and the column of each new token that is not padding.
        branch_ids, real_columns = upload(np.nonzero(new_columns < num_new))
        past = DynamicCache()
        past.layers += [_GatheringLayer(layer, slots, (branch_ids, real_columns), max_past) for layer in cache.layers]

        rows = upload(first_rows + np.minimum(new_columns, num_new - 1))  # Padding repeats a branch's last row.
        mask = upload(slot_indices >= 0)
        return self._model.logits(tokens[rows], places, cache=past, positions=positions[rows], attention_mask=mask)


class Rereading:
    """Runs the whole sequence again for every new token. It suits models that cache more than keys and values.

    The cache slots hold only token ids.
    """

    can_share = False
    name = "stock-uncached"

    def __init__(self, model: GeneralModel) -> None:
        self._model = model

    def new_cache(self, num_slots: int) -> KVCache:
        return KVCache([[torch.empty(num_slots, dtype=torch.int64, device=self._model.device)]])

    def workspace_slots(self, step_tokens: int) -> int:
        return 0

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        upload = self._model.tensor
        tokens = cache.layers[0][0]
        tokens[upload(step.slots)] = upload(step.token_ids)
        logit_rows = set(step.logit_rows.tolist())
        branches_to_read = []
        for wave in _waves_of_branches(step):
            branches_to_read += [branch for branch in wave if branch.rows[-1] in logit_rows]

        logits_by_row: dict[int, Tensor] = {}
        for batch in _batches(branches_to_read, horizon_of(self._model), is_cached=False):
            branch_of_row = _rows_to_read(step, batch)
            columns = range(max(len(branch.slots) for branch in batch))
            slots = upload([np.take(branch.slots, columns, mode="clip") for branch in batch])
            # The padding on the right is masked, since not all models are causal.
            mask = upload([np.less(columns, len(branch.slots)) for branch in batch])
            places = [list(branch_of_row.values()), step.positions[list(branch_of_row)]]
            logits = self._model.logits(tokens[slots], places, attention_mask=mask)
            logits_by_row.update(zip(branch_of_row, logits, strict=True))
        return _stack_logits(step, logits_by_row)
