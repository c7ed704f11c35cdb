"""Runs architectures that batchrun does not implement itself, using transformers. This is the "general path".

There are three strategies for batching and caching. From fastest to slowest, they are:

- `Packed` concatenates all sequences without padding, and replaces the model's attention with batchrun's.
- `Padded` runs padded batches with the model's own attention, on keys and values gathered from batchrun's cache.
- `Rereading` has no KV cache, and runs the whole sequence again for every token.

At start-up, the first two are checked in turn against the model's plain forward pass over whole prompts. The first
that agrees is used, and Rereading is the fallback.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from batchrun.core.errors import one_line
from batchrun.runtime.config import DecoderConfig, Feature, ModelConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.self_check import SAMPLING, TYPICAL, is_within_rounding
from batchrun.runtime.models.general.model import GeneralModel
from batchrun.runtime.models.general.packed import HeadShape, Packed
from batchrun.runtime.models.general.padded import Padded, Rereading, horizon_of
from batchrun.runtime.models.general.pictures import GeneralPictures
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.pictures import PictureReader, sample_image
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import Step

Strategy = Packed | Padded | Rereading
_Expected = list[tuple[Prompt, Tensor]]  # Each prompt is paired with the correct logits for its last token.

# The start-up check's prompts, as offsets from one ordinary token id. They share prefixes and differ in length.
_CHECK_PROMPTS = ([1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 8, 9, 10, 11], [12, 13, 14, 15, 16], [12, 17, 18, 19, 20])
# The check runs once with each limit on tokens per forward pass: 64 fits all prompts in one pass, and 14 splits them.
_CHECK_STEP_SIZES = (64, 14)
_CHECK_MAX_BATCH = 8
_BYTES_PER_LOGIT = 8  # This allows for two fp32 copies of each logit.


class GeneralNetwork:
    """Implements the `Network` protocol (see `models/network.py`) for a transformers model.

    The model applies its own LM head, so `forward` already returns logits, and `logits` has nothing left to do.
    """

    features: frozenset[Feature] = frozenset()
    state_bytes = 0  # No recurrent state is cached.
    can_run_ahead = False  # Each forward pass needs the previous one's sampled tokens on the host.
    has_own_decoding_loop = False  # The engine runs the decoding loop, not the model.

    @torch.inference_mode()
    def __init__(
        self,
        config: ModelConfig,
        model: GeneralModel,
        select_kernels: Callable[[DecoderConfig, list[str]], PlainKernels],
        renderer: Renderer,
        notify: Callable[[str], None],
    ) -> None:
        """Choose a strategy, and check whether the model can take images.

        `select_kernels(config, operations)` returns kernels whose named operations passed a self-check at the tensor
        shapes of `config`.
        """
        self.model = model
        self.devices = {model.device: 1.0}
        self.layer_kernels: list[PlainKernels] = []
        self._select_kernels = select_kernels
        # Special tokens lie at either end of a vocabulary, so this id is an ordinary token to use in test prompts.
        self._ordinary_token = config.vocab_size // 3
        # Measure the number of logits with a short prompt, since it may differ from the config's vocab_size.
        self.num_logits = len(self._reference_logits([self._ordinary_token] * 2))
        # TYPICAL is a stand-in config for the kernels' self-check. Only its vocabulary size matters for sampling.
        self.head_kernels = select_kernels(replace(TYPICAL, vocab_size=self.num_logits, delta=None), SAMPLING)
        notify(f"{config.family} models take the general path, which is slower than the tuned one")

        own_attention = model.attention
        self._strategy = self._fastest_strategy(renderer.max_length, notify)
        if renderer.pictures:
            try:
                self._enable_pictures(renderer.pictures, own_attention)
            except Exception as error:  # A model's own code can raise anything.
                model.pictures = None
                renderer.pictures = None
                renderer.no_pictures = f"batchrun cannot give this model images ({one_line(error)})"
                notify(f"only text can be used: {renderer.no_pictures}")

        self.can_share = self._strategy.can_share
        dtype_name = str(model.dtype).removeprefix("torch.")
        self.name = f"{self._strategy.name} {dtype_name}"
        # Measure the cache size per token by allocating a cache for one token.
        one_slot = self.new_cache(num_slots=1, num_states=0)
        self.slot_bytes = sum(tensor.nbytes for layer in one_slot.layers for tensor in layer)

    def new_cache(self, num_slots: int, num_states: int) -> KVCache:
        return self._strategy.new_cache(num_slots)

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        keys_and_values = self._strategy.workspace_slots(step_tokens) * self.slot_bytes
        return keys_and_values + _BYTES_PER_LOGIT * step_tokens * self.num_logits

    def logits(self, rows: Tensor) -> Tensor:
        return rows

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        return self._strategy.forward(step, cache)

    def _fastest_strategy(self, max_length: int, notify: Callable[[str], None]) -> Strategy:
        """Return the fastest strategy that passes the check. Any exception counts as a failure of that strategy."""
        # The Doge architecture attends to only keep_window_size keys, and how it breaks ties depends on the total
        # number of keys. Past that length, a prefix's result depends on what follows it, so it cannot be cached.
        window = getattr(self.model.module.config, "keep_window_size", None)
        if window and window < max_length:
            notify(f"nothing is reused, which is far slower: sharing this model's cache needs --max-length {window}")
            return Rereading(self.model)

        expected = []
        for offsets in _CHECK_PROMPTS:
            token_ids = [self._ordinary_token + offset for offset in offsets]
            prompt = Prompt(text=None, token_ids=token_ids, max_tokens=1)
            expected.append((prompt, self._reference_logits(token_ids)))

        own_attention = self.model.attention
        with contextlib.suppress(Exception):
            # Some models, such as Llama 4, change their attention once their cache reaches a certain length (the
            # "horizon"). Packed gives the model no cache, so it works only for models without a horizon.
            if horizon_of(self.model) == math.inf:
                packed = Packed(self.model, self._attention_kernels)
                self._check(packed, expected)
                return packed
        self.model.set_attention(own_attention)  # Packed may have replaced the model's attention.
        try:
            padded = Padded(self.model)
            self._check(padded, expected)
        except Exception as error:
            notify(f"this model's cache cannot be shared, so nothing is reused, which is far slower: {one_line(error)}")
            return Rereading(self.model)
        return padded

    def _attention_kernels(self, shape: HeadShape) -> PlainKernels:
        config = replace(
            TYPICAL, num_heads=shape.num_heads, num_kv_heads=shape.num_kv_heads, head_dim=shape.head_dim, delta=None
        )
        return self._select_kernels(config, ["plan_attention"])

    def _enable_pictures(self, reader: PictureReader, own_attention: str) -> None:
        """Turn on image input, and raise an exception unless a test image gives the same logits as the plain model."""
        if not self._strategy.can_share:
            raise ValueError("its cache cannot be shared")
        pictures = GeneralPictures(self.model.module, reader)
        picture = reader.picture(sample_image())
        text = [self._ordinary_token + offset for offset in range(3)]
        before = text
        after = text
        if reader.has_grid:  # Models with three-axis positions, such as Qwen2-VL, need markers around an image.
            config = self.model.module.config
            before = [*text, config.vision_start_token_id]
            after = [config.vision_end_token_id, *text]
        token_ids = [*before, *picture.token_ids, *after]

        # Compute the reference with the model's own attention, and then switch back to the strategy's.
        chosen_attention = self.model.attention
        self.model.set_attention(own_attention)
        try:
            reference = self._reference_logits(token_ids, **pictures.whole_inputs(token_ids, picture))
        finally:
            self.model.set_attention(chosen_attention)
        self.model.pictures = pictures
        prompt = Prompt(text=None, token_ids=token_ids, max_tokens=1, pictures=[(len(before), picture)])
        # A limit of half the prompt's length splits the image across forward passes.
        self._check(self._strategy, [(prompt, reference)], step_sizes=[len(token_ids) // 2])

    def _check(self, strategy: Strategy, expected: _Expected, step_sizes: Iterable[int] = _CHECK_STEP_SIZES) -> None:
        """Run the prompts through a scheduler, and raise ValueError unless each gives its expected logits."""
        num_slots = sum(len(prompt.token_ids) for prompt, _ in expected)
        for step_tokens in step_sizes:
            scheduler = Scheduler[Tensor](num_slots, step_tokens, _CHECK_MAX_BATCH)
            cache = strategy.new_cache(num_slots)
            for prompt, reference in expected:
                # The scheduler hands `task` back with the sequence, so use it to carry the expected logits.
                scheduler.add(task=reference, prompt=marks.marked_ids(prompt, adapted_from=None), origin=prompt)
            while not scheduler.is_idle:
                step, ready = scheduler.schedule()
                for sequence, logits in zip(ready, strategy.forward(step, cache).float(), strict=True):
                    if not is_within_rounding(logits, sequence.task, self.model.dtype):
                        raise ValueError("a branch disagreed with its whole prompt in the start-up check")
                    scheduler.finish(sequence)

    def _reference_logits(self, token_ids: list[int], **inputs: Tensor) -> Tensor:
        """Return the logits after a whole prompt, run alone and with no cache."""
        batch = self.model.tensor([token_ids])
        last_token = [[0], [len(token_ids) - 1]]  # This selects the last token of sequence 0.
        logits = self.model.logits(batch, last_token, **inputs)
        return logits[0].float()
