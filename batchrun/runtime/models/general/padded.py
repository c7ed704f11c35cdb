"""Two ways of running a model of transformers with its own attention, on padded batches. `network.py` chooses one.

`Padded` keeps keys and values in batchrun's KV cache, and `Rereading` keeps nothing. Both split a step into branches,
each of which is the adjacent rows of one sequence, and batch the branches that are of similar length.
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

_BATCH_TOKENS = 1 << 15  # Past and new together, with padding.
_UNCACHED_BATCH_TOKENS = _BATCH_TOKENS // 16  # Where every token is computed.
_MIN_LENGTH_BITS = 7  # All branches of up to 128 tokens count as being of one length.
# From these lengths on, Llama 4, Doge and DeepSeek-V3.2 go by the length of the cache, which padding would change.
_HORIZON_OPTIONS = ("floor_scale", "keep_window_size", "index_topk")


class _Branch(NamedTuple):
    """Consecutive rows of a step that belong to one sequence."""

    rows: range
    slots: list[int]  # Of its whole path. Those of its rows are last.


def horizon_of(model: GeneralModel) -> float:
    """Return the length from which padding would change a model's results. For most it is infinite."""
    text_config = model.module.config.get_text_config()
    lengths = [getattr(text_config, name, None) for name in _HORIZON_OPTIONS]
    return min((length for length in lengths if length), default=math.inf)


def _waves_of_branches(step: Step) -> Iterator[list[_Branch]]:
    """Yield a step's branches in waves. Each wave needs the keys of the one before."""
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

    With a cache, so are their numbers of new tokens. Where padding could reach `horizon`, they need no padding.
    """
    groups: dict[tuple[Any, int], list[_Branch]] = defaultdict(list)
    for branch in branches:
        length_bits = max((len(branch.slots) - 1).bit_length(), _MIN_LENGTH_BITS)
        max_padded_length = 2 << length_bits  # The past and the new tokens are each padded.
        shape: Any = None
        if max_padded_length >= horizon:
            shape = (len(branch.rows), len(branch.slots))
        elif is_cached:
            shape = len(branch.rows).bit_length()
        groups[shape, length_bits].append(branch)

    batch_tokens = _BATCH_TOKENS if is_cached else _UNCACHED_BATCH_TOKENS
    for (_, length_bits), group in groups.items():
        batch_size = max(batch_tokens >> length_bits, 1)
        for start in range(0, len(group), batch_size):
            yield group[start : start + batch_size]


def _rows_to_read(step: Step, batch: list[_Branch]) -> dict[int, int]:
    """Return the rows of a batch that need logits, each with the index of its branch.

    There is at least one, since a model that is asked for no logits gives them all.
    """
    logit_rows = set(step.logit_rows.tolist())
    branch_of_row = {}
    for index, branch in enumerate(batch):
        branch_of_row.update({row: index for row in branch.rows if row in logit_rows})
    return branch_of_row or {batch[0].rows[0]: 0}


def _stacked(step: Step, logits_by_row: dict[int, Tensor]) -> Tensor:
    if not len(step.logit_rows):
        return torch.empty(0)
    return torch.stack([logits_by_row[row] for row in step.logit_rows.tolist()])


class _GatheringLayer(DynamicLayer):
    """A layer of transformers' cache. It stores new keys and values in their slots, and gathers each branch's."""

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
        """Take the new keys and values [branches, heads, new tokens, dim], and return them after the past ones."""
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
        heads = torch.arange(stored.shape[1], device=stored.device)
        return stored[self._slots[:, None], heads[:, None]]

    def get_seq_length(self) -> int:
        return self._length


class Padded:
    """A model's own attention needs each branch's keys side by side, so every layer gathers them once in a step."""

    can_share = True
    name = "stock"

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
        return 2 * _BATCH_TOKENS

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
        return _stacked(step, logits_by_row)

    def _run_batch(
        self, batch: list[_Branch], tokens: Tensor, positions: Tensor, cache: KVCache, places: list[list[int]]
    ) -> Tensor:
        """Run a batch, given the tokens and positions of the whole step, and return the logits at `places`.

        `places` is two lists: the branch of each wanted token, and its column among that branch's new tokens.

        The past is padded on the left and the new tokens on the right, so no padding lies within a window.
        Padding repeats a real slot, since one that was never written may hold NaN.
        """
        upload = self._model.tensor
        # These three are [branches, 1].
        first_rows = np.array([[branch.rows.start] for branch in batch])
        num_new = np.array([[len(branch.rows)] for branch in batch])
        num_past = np.array([[len(branch.slots)] for branch in batch]) - num_new

        max_past = int(num_past.max())
        new_columns = np.arange(num_new.max())
        path_indices = np.arange(-max_past, len(new_columns)) + num_past  # Negative in the padding on the left.
        padded_slots = []
        for branch, indices in zip(batch, path_indices, strict=True):
            padded_slots.append(np.take(branch.slots, indices, mode="clip"))
        slots = upload(padded_slots)
        new_branches, real_columns = upload(np.nonzero(new_columns < num_new))
        past = DynamicCache()
        past.layers += [_GatheringLayer(layer, slots, (new_branches, real_columns), max_past) for layer in cache.layers]

        rows = upload(first_rows + np.minimum(new_columns, num_new - 1))  # Padding repeats a branch's last row.
        mask = upload(path_indices >= 0)
        return self._model.logits(tokens[rows], places, cache=past, positions=positions[rows], attention_mask=mask)


class Rereading:
    """For a model whose cache holds anything but keys and values. It reads its whole text again for every token.

    The slots hold only token ids.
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
        return _stacked(step, logits_by_row)
