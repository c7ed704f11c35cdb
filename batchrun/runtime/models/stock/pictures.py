"""Puts pictures into a stock model's steps: their features among the embeddings of the text."""

import inspect
from typing import Any

import torch
from torch import Tensor

from batchrun.runtime.models.vision import rope_positions, write_features
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.pictures import Picture, PictureReader
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload


class StockPictures:
    def __init__(self, module: Any, reader: PictureReader) -> None:
        self._module, self.reader = module, reader

    def inputs(self, step: Step) -> tuple[Tensor, Tensor]:
        """The step's embeddings, and its positions."""
        device = self._module.device
        embeddings = self._module.get_input_embeddings()(upload(step.token_ids & marks.ID_BITS, device))
        write_features(step, embeddings, self.reader.token_id, self._features)
        return embeddings, upload(rope_positions(step) if self.reader.has_grid else step.positions, device)

    def whole_inputs(self, token_ids: list[int], picture: Picture) -> dict[str, Tensor]:
        """What the model's processor would give it besides those tokens."""
        types = (upload([token_ids], self._module.device) == self.reader.token_id).long()
        accepted = inspect.signature(self._module.forward).parameters
        names = (name for name in ("mm_token_type_ids", "token_type_ids") if name in accepted)
        return self._pixels(picture) | dict.fromkeys(names, types)

    def _pixels(self, picture: Picture) -> dict[str, Tensor]:
        module = self._module
        given = {name: each for name, each in self.reader.pixels(picture).items() if isinstance(each, Tensor)}
        return {x: y.to(module.device, module.dtype if y.is_floating_point() else None) for x, y in given.items()}

    def _features(self, picture: Picture) -> Tensor:
        found = self._module.get_image_features(**self._pixels(picture), return_dict=True).pooler_output
        return torch.cat([each.flatten(0, -2) for each in ([found] if isinstance(found, Tensor) else found)])
