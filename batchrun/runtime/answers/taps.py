"""Packs a prompt's hidden states as safetensors: one file for its document, and one for the rest."""

import torch
from safetensors.torch import save

from batchrun.core.requests import content_hash
from batchrun.core.settings.table import Settings
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Cache
from batchrun.runtime.prompts.renderer import Prompt

_REMEMBERED = 4096


class Taps:
    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        self._decoder, self._cache = decoder, cache
        self._given: dict[str, None] = {}

    def files(self, prompt: Prompt, slots: list[int], settings: Settings) -> dict[str, bytes | None]:
        """By name. A document's content is given only the first time."""
        cut, end = prompt.prefix_length, len(prompt.token_ids)
        pictures = [(start, each.image.sha256, each.image.page) for start, each in prompt.pictures]
        files: dict[str, bytes | None] = {}
        for rows in [slice(0, cut), slice(cut, end)] if cut else [slice(0, end)]:
            made_from = [prompt.token_ids[: rows.stop], rows.start, pictures, settings.tap_layers, settings.tap_norm]
            name = content_hash(made_from)[:32]
            files[name] = None if name in self._given else self._pack(prompt, slots, rows, settings)
        self._given |= dict.fromkeys(files)
        while len(self._given) > _REMEMBERED:
            del self._given[next(iter(self._given))]
        return files

    def _pack(self, prompt: Prompt, slots: list[int], rows: slice, settings: Settings) -> bytes:
        decoder, residuals = self._decoder, self._cache.residuals
        states = {str(layer): residuals[layer + 1][slots[rows]] for layer in settings.tap_layers}
        if settings.tap_norm == "final":
            states = {name: decoder.final_normed(each) for name, each in states.items()}
        states["final"] = decoder.final_normed(residuals[decoder.config.num_layers][slots[rows]])
        tensors = {name: each.to("cpu", decoder.kernels.dtype) for name, each in states.items()}
        metadata = {"first_position": str(rows.start)}
        if rows.stop == len(prompt.token_ids) and prompt.text is not None:
            metadata["prompt"] = prompt.text
        return save(tensors | {"token_ids": torch.tensor(prompt.token_ids[rows])}, metadata)

    def first_pass(self, branch: Branch) -> dict[str, bytes | None]:
        """Pass 1's logits at each place where a token of the answer was read."""
        decoder, path = self._decoder, branch.path
        written = branch.generation.token_ids if branch.generation else [0]
        slots = path.leaf.slots_before(path.prompt_length + len(written) - 1)
        states = self._cache.residuals[decoder.config.num_layers // 2][slots[-len(written) :]]
        logits = decoder.logits(decoder.final_normed(states).to(decoder.kernels.dtype))
        name = content_hash(["pass1", branch.prompt.token_ids, written[:-1]])[:32]
        return {name: save({"pass1_logits": logits.float().cpu()}, {"first_position": str(path.prompt_length - 1)})}
