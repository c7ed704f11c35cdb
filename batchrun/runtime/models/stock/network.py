"""Runs a stock model in the fastest of three ways that agrees with its whole prompts."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batchrun.errors import one_line
from batchrun.runtime.config import DecoderConfig, ModelConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.self_check import SAMPLING, TYPICAL, is_within_rounding
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.stock.model import StockModel
from batchrun.runtime.models.stock.packed import Packed
from batchrun.runtime.models.stock.padded import Padded, Rereading
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import Step

Way = Packed | Padded | Rereading


class StockNetwork:
    state_bytes = 0
    can_run_ahead = False
    writes_itself = False

    @torch.inference_mode()
    def __init__(
        self,
        config: ModelConfig,
        model: StockModel,
        select_kernels: Callable[[DecoderConfig, list[str]], PlainKernels],
        notify: Callable[[str], None],
    ) -> None:
        """`select_kernels` checks some operations at the shapes of a config."""
        self.model, self.devices, self._select = model, {model.device: 1.0}, select_kernels
        self._first_token = config.vocab_size // 3
        self.num_logits = len(self._whole([self._first_token] * 2))
        self.head_kernels = select_kernels(replace(TYPICAL, vocab_size=self.num_logits, delta=None), SAMPLING)
        notify(f"{config.family} models take the general path, which is slower than the tuned one")
        self._way = self._fastest_way(notify)
        self.can_share, self.name = self._way.can_share, f"{self._way.name} {str(model.dtype).removeprefix('torch.')}"
        self.slot_bytes = sum(each.nbytes for layer in self.new_cache(1, 0).layers for each in layer)

    def new_cache(self, num_slots: int, num_states: int) -> Cache:
        return self._way.new_cache(num_slots)

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        return self._way.workspace_slots(step_tokens) * self.slot_bytes + 8 * step_tokens * self.num_logits

    def logits(self, rows: Tensor) -> Tensor:
        return rows

    def forward(self, step: Step, cache: Cache) -> Tensor:
        return self._way.forward(step, cache)

    def _fastest_way(self, notify: Callable[[str], None]) -> Way:
        """A model's own code can raise anything."""
        endings = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 8, 9, 10, 11], [12, 13, 14, 15, 16], [12, 17, 18, 19, 20]]
        prompts = [tuple(self._first_token + token for token in each) for each in endings]
        expected = {prompt: self._whole(list(prompt)) for prompt in prompts}
        own_attention = self.model.module.config._attn_implementation
        with contextlib.suppress(Exception):
            return self._checked(Packed(self.model, self._attention_kernels), expected)
        self.model.module.set_attn_implementation(own_attention)
        try:
            return self._checked(Padded(self.model), expected)
        except Exception as error:
            notify(f"this model's cache cannot be shared, so nothing is reused, which is far slower: {one_line(error)}")
            return Rereading(self.model)

    def _attention_kernels(self, heads: tuple[int, int, int]) -> PlainKernels:
        config = replace(TYPICAL, num_heads=heads[0], num_kv_heads=heads[1], head_dim=heads[2], delta=None)
        return self._select(config, ["plan_attention"])

    def _checked(self, way: Way, expected: dict[tuple[int, ...], Tensor]) -> Way:
        """Compares branches of unlike pasts and lengths with their whole prompts, in one step and in several."""
        for step_tokens in (64, 14):
            scheduler, cache = Scheduler[tuple[int, ...]](64, step_tokens, 8), way.new_cache(64)
            for prompt in expected:
                scheduler.add(prompt, list(prompt))
            while not scheduler.is_idle:
                step, ready = scheduler.schedule()
                for sequence, got in zip(ready, way.forward(step, cache).float(), strict=True):
                    if not is_within_rounding(got, expected[sequence.task], self.model.dtype):
                        raise ValueError("a branch disagreed with its whole prompt in the start-up check")
                    scheduler.finish(sequence)
        return way

    def _whole(self, prompt: list[int]) -> Tensor:
        return self.model.logits(self.model.tensor([prompt]), [[0], [len(prompt) - 1]])[0].float()
