"""Runs a stock model in the fastest of three ways that agrees with its whole prompts."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from batchrun.core.errors import one_line
from batchrun.runtime.config import DecoderConfig, ModelConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.self_check import SAMPLING, TYPICAL, is_within_rounding
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.stock.model import StockModel
from batchrun.runtime.models.stock.packed import Packed
from batchrun.runtime.models.stock.padded import Padded, Rereading, horizon_of
from batchrun.runtime.models.stock.pictures import StockPictures
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.pictures import PictureReader, sample_image
from batchrun.runtime.prompts.renderer import Prompt, Renderer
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
        renderer: Renderer,
        notify: Callable[[str], None],
    ) -> None:
        """`select_kernels` checks some operations at the shapes of a config."""
        self.model, self.devices, self._select = model, {model.device: 1.0}, select_kernels
        self._first_token = config.vocab_size // 3
        self.num_logits = len(self._whole([self._first_token] * 2))
        self.head_kernels = select_kernels(replace(TYPICAL, vocab_size=self.num_logits, delta=None), SAMPLING)
        notify(f"{config.family} models take the general path, which is slower than the tuned one")
        own_attention = model.attention
        self._way = self._fastest_way(renderer.max_length, notify)
        if renderer.pictures:
            try:
                self._take_pictures(renderer.pictures, own_attention)
            except Exception as error:  # A model's own code can raise anything.
                model.pictures = renderer.pictures = None
                renderer.no_pictures = f"batchrun cannot give this model images ({one_line(error)})"
                notify(f"only text can be used: {renderer.no_pictures}")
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

    def _fastest_way(self, max_length: int, notify: Callable[[str], None]) -> Way:
        """A model's own code can raise anything."""
        # Doge breaks ties among the keys that it keeps by their number, so a prefix depends on what follows it.
        if (window := getattr(self.model.module.config, "keep_window_size", None) or max_length) < max_length:
            notify(f"nothing is reused, which is far slower: sharing this model's cache needs --max-length {window}")
            return Rereading(self.model)
        endings = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 8, 9, 10, 11], [12, 13, 14, 15, 16], [12, 17, 18, 19, 20]]
        prompts = [tuple(self._first_token + token for token in each) for each in endings]
        expected = [(Prompt(None, list(prompt), 1), self._whole(list(prompt))) for prompt in prompts]
        own_attention = self.model.attention
        with contextlib.suppress(Exception):
            if horizon_of(self.model) == math.inf:  # Packed rows have no cache whose length they could go by.
                return self._checked(Packed(self.model, self._attention_kernels), expected)
        self.model.set_attention(own_attention)
        try:
            return self._checked(Padded(self.model), expected)
        except Exception as error:
            notify(f"this model's cache cannot be shared, so nothing is reused, which is far slower: {one_line(error)}")
            return Rereading(self.model)

    def _attention_kernels(self, heads: tuple[int, int, int]) -> PlainKernels:
        config = replace(TYPICAL, num_heads=heads[0], num_kv_heads=heads[1], head_dim=heads[2], delta=None)
        return self._select(config, ["plan_attention"])

    def _take_pictures(self, reader: PictureReader, own_attention: str) -> None:
        """Raises an exception unless a prompt with a picture gives what the model's own forward pass does."""
        if not self._way.can_share:
            raise ValueError("its cache cannot be shared")
        pictures, picture, attention = (
            StockPictures(self.model.module, reader),
            reader.picture(sample_image()),
            self.model.attention,
        )
        stock, text = self.model.module.config, [self._first_token + token for token in range(3)]
        start, end = ([getattr(stock, f"vision_{x}_token_id")] if reader.has_grid else [] for x in ("start", "end"))
        ids = [*text, *start, *picture.token_ids, *end, *text]
        self.model.set_attention(own_attention)
        try:
            whole = self._whole(ids, **pictures.whole_inputs(ids, picture))
        finally:
            self.model.set_attention(attention)
        self.model.pictures = pictures
        self._checked(
            self._way, [(Prompt(None, ids, 1, pictures=[(len(text + start), picture)]), whole)], [len(ids) // 2]
        )

    def _checked(self, way: Way, expected: list[tuple[Prompt, Tensor]], step_sizes: Iterable[int] = (64, 14)) -> Way:
        """Compares branches of unlike pasts and lengths with their whole prompts, in one step and in several."""
        num_slots = sum(len(prompt.token_ids) for prompt, _ in expected)
        for step_tokens in step_sizes:
            scheduler, cache = Scheduler[Tensor](num_slots, step_tokens, 8), way.new_cache(num_slots)
            for prompt, whole in expected:
                scheduler.add(whole, marks.marked_ids(prompt, None), origin=prompt)
            while not scheduler.is_idle:
                step, ready = scheduler.schedule()
                for sequence, got in zip(ready, way.forward(step, cache).float(), strict=True):
                    if not is_within_rounding(got, sequence.task, self.model.dtype):
                        raise ValueError("a branch disagreed with its whole prompt in the start-up check")
                    scheduler.finish(sequence)
        return way

    def _whole(self, prompt: list[int], **inputs: Tensor) -> Tensor:
        return self.model.logits(self.model.tensor([prompt]), [[0], [len(prompt) - 1]], **inputs)[0].float()
