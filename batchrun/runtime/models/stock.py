"""The general path: any causal model of transformers, with its stock modules, over the same tree and cache."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils.logging import disable_progress_bar

from batchrun.errors import one_line
from batchrun.runtime.kernels.self_check import is_within_rounding
from batchrun.runtime.models.config import ModelConfig
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.weights import PRECISIONS
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.scheduler import Scheduler
from batchrun.runtime.step import Span, Step, in_waves, joined_spans

_BATCH_TOKENS = 1 << 15  # Past and new together, with padding.


class StockNetwork:
    """Branches run as padded batches, each with a copy of its path's keys and values.

    A model whose cache holds anything else cannot share. It reads its whole text again for every token.
    """

    state_bytes = 0
    can_run_ahead = False
    writes_itself = False

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        notify: Callable[[str], None],
    ) -> None:
        self.device, self._dtype, self._config = device, dtype, config
        self.devices = {device: 1.0}
        self._model = _load(config, recipe, device, dtype)
        accepted = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"
        self._optional = {"position_ids", "logits_to_keep"} & accepted.keys()
        self._shapes: list[list[torch.Size]] = []  # Per layer, of one token's keys and values.
        notify(f"{config.family} models take the general path, which is slower than the tuned one")
        try:
            self.can_share = True
            self._check_sharing()
        except Exception as error:  # A model's own code can raise anything.
            self.can_share, self._shapes = False, []
            notify(f"this model's cache cannot be shared, so nothing is reused, which is far slower: {one_line(error)}")
        self.name = f"stock{'' if self.can_share else '-uncached'} {str(dtype).removeprefix('torch.')}"
        self.slot_bytes = sum(each.nbytes for layer in self.new_cache(1, 0).layers for each in layer)

    def new_cache(self, num_slots: int, num_states: int) -> Cache:
        if not self.can_share:
            return Cache([[torch.empty(num_slots, dtype=torch.int64, device=self.device)]])
        options: dict[str, Any] = {"dtype": self._dtype, "device": self.device}
        return Cache([[torch.empty((num_slots, *shape), **options) for shape in layer] for layer in self._shapes])

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        return 3 * _BATCH_TOKENS * self.slot_bytes + 8 * step_tokens * self._config.vocab_size

    def logits(self, rows: Tensor) -> Tensor:
        return rows

    def forward(self, step: Step, cache: Cache) -> Tensor:
        spans, read = joined_spans(step), set(step.logit_rows)
        logits: dict[int, Tensor] = {}
        if self.can_share:
            batches = [batch for wave in in_waves(spans) for batch in _batches(step, wave, by_new_tokens=True)]
        else:
            cache.layers[0][0][step.slots] = torch.tensor(step.token_ids, device=self.device)
            batches = [*_batches(step, [span for span in spans if span.row_end - 1 in read], by_new_tokens=False)]
        for batch in batches:
            rows = {row: at for at, span in enumerate(batch) for row in range(*span[:2]) if row in read}
            rows = rows or {batch[0].row_start: 0}  # Asked for no logits, a model gives them all.
            columns = [row - batch[at].row_start if self.can_share else step.positions[row] for row, at in rows.items()]
            places = self._tensor([[*rows.values()], columns])
            run = self._extend if self.can_share else self._reread
            logits.update(zip(rows, run(step, batch, cache, places), strict=True))
        return torch.stack([logits[row] for row in step.logit_rows]) if step.logit_rows else torch.empty(0)

    def _extend(self, step: Step, batch: list[Span], cache: Cache, places: Tensor) -> Tensor:
        """The past is padded on the left and the new tokens on the right, so no padding lies within a window."""
        pasts = [_slots_before(span, step.positions[span.row_start]) for span in batch]
        width = max(map(len, pasts))
        past = self._tensor([[-1] * (width - len(each)) + each for each in pasts])
        starts, ends = self._tensor([span[:2] for span in batch]).T
        rows = starts[:, None] + torch.arange(int((ends - starts).max()), device=self.device)
        is_real, rows = rows < ends[:, None], rows.minimum(ends[:, None] - 1)
        tokens, positions, slots = self._tensor([step.token_ids, step.positions, step.slots])[:, rows]

        copy = DynamicCache()
        for index, layer in enumerate(cache.layers if width else []):
            copy.update(
                *(each[past].masked_fill_((past < 0)[..., None, None], 0).transpose(1, 2) for each in layer), index
            )
        mask = torch.cat([past >= 0, torch.ones_like(is_real)], 1).long()
        inputs = {"attention_mask": mask, "use_cache": True, self._cache_argument: copy}
        logits = self._run(tokens, places, inputs, position_ids=positions)
        for layer, grown in zip(cache.layers, copy.layers, strict=True):
            for stored, new in zip(layer, (grown.keys, grown.values), strict=True):
                stored[slots[is_real]] = new[:, :, width:].transpose(1, 2)[is_real]
        return logits

    def _reread(self, step: Step, batch: list[Span], cache: Cache, places: Tensor) -> Tensor:
        paths = [_slots_before(span, step.positions[span.row_end - 1] + 1) for span in batch]
        padded = self._tensor([path + path[-1:] * (max(map(len, paths)) - len(path)) for path in paths])
        return self._run(cache.layers[0][0][padded], places, {"use_cache": False})

    def _run(self, tokens: Tensor, places: Tensor, inputs: dict[str, Any], **optional: Tensor) -> Tensor:
        """The logits at `places`: their rows of the batch, and their columns."""
        rows, read = places
        if "logits_to_keep" in self._optional:
            optional["logits_to_keep"], read = read.unique(return_inverse=True)
        accepted = {name: value for name, value in optional.items() if name in self._optional}
        return self._model(input_ids=tokens, **inputs, **accepted).logits[rows, read]

    @torch.inference_mode()
    def _check_sharing(self) -> None:
        """Learns the cache's shapes, then compares branches of unlike pasts and lengths with whole prompts."""
        start, probe = self._config.vocab_size // 3, DynamicCache()
        self._model(input_ids=self._tensor([[start] * 3]), use_cache=True, **{self._cache_argument: probe})
        self._shapes = [[each[0, :, 2].shape for each in (layer.keys, layer.values)] for layer in probe.layers]
        if not self._shapes:
            raise ValueError("it keeps no keys and values")
        prompts = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 8, 9, 10, 11], [12, 13, 14, 15, 16], [12, 17, 18, 19, 20]]
        scheduler: Scheduler[list[int]] = Scheduler(64, 64, 8)
        for prompt in ([start + token for token in each] for each in prompts):
            scheduler.add(prompt, prompt, 1)
        step, ready = scheduler.schedule()
        for sequence, got in zip(ready, self.forward(step, self.new_cache(64, 0)).float(), strict=True):
            whole = self._model(input_ids=self._tensor([sequence.task]), use_cache=False).logits[0, -1].float()
            if not is_within_rounding(got, whole, self._dtype):
                raise ValueError("a branch disagreed with its whole prompt in the start-up check")

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)


def _load(config: ModelConfig, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Any:
    disable_progress_bar()
    stored = PRECISIONS[recipe.precision]
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            recipe.checkpoint.folder,
            dtype=stored,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # transformers validates with many kinds of exception.
        raise recipe.checkpoint.refusal(one_line(error)) from error
    if missing := sorted(report["missing_keys"]):
        raise recipe.checkpoint.refusal(f"the weight {missing[0]} is missing")
    if dtype != stored:
        model.to(dtype)
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.clone()  # Or it may map the file, and follow a later edit.
    return model.eval()


def _batches(step: Step, spans: list[Span], by_new_tokens: bool) -> Iterator[list[Span]]:
    """Spans whose lengths are within a factor of two of each other."""
    alike: dict[tuple[int, int], list[Span]] = defaultdict(list)
    for span in spans:
        new = span.row_end - span.row_start if by_new_tokens else 0
        alike[new.bit_length(), max(step.positions[span.row_end - 1].bit_length(), 7)].append(span)
    for (_, length_bits), group in alike.items():
        size = max((_BATCH_TOKENS if by_new_tokens else _BATCH_TOKENS // 16) >> length_bits, 1)
        yield from (group[at : at + size] for at in range(0, len(group), size))


def _slots_before(span: Span, position: int) -> list[int]:
    assert span.run is not None
    return span.run.slots_before(position)
