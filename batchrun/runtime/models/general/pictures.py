"""Gives pictures to a model that transformers runs, by putting their features among the embeddings of the text."""

import inspect
from typing import Any

import torch
from torch import Tensor

from batchrun.runtime.models.vision import rope_positions, write_features
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.pictures import Picture, PictureReader
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload


class GeneralPictures:
    """Embeds a step itself, since the model would expect each of its pictures whole."""

    def __init__(self, module: Any, reader: PictureReader) -> None:
        self._module = module
        self.reader = reader

    def inputs(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return the step's embeddings [rows, hidden], and its positions: [rows] or [rows, 3]."""
        device = self._module.device
        token_ids = upload(step.token_ids & marks.ID_BITS, device)
        embeddings = self._module.get_input_embeddings()(token_ids)
        write_features(step, embeddings, self.reader.token_id, self._features)
        positions = rope_positions(step) if self.reader.has_grid else step.positions
        return embeddings, upload(positions, device)

    def whole_inputs(self, token_ids: list[int], picture: Picture) -> dict[str, Tensor]:
        """Return what the model's processor would give it besides the tokens of a whole prompt."""
        inputs = self._pixels(picture)
        is_image = upload([token_ids], self._module.device) == self.reader.token_id
        parameters = inspect.signature(self._module.forward).parameters
        for name in ("mm_token_type_ids", "token_type_ids"):
            if name in parameters:
                inputs[name] = is_image.long()
        return inputs

    def _pixels(self, picture: Picture) -> dict[str, Tensor]:
        """Return the image processor's tensors, on the model's device and in its precision."""
        inputs = {}
        for name, value in self.reader.pixels(picture).items():
            if isinstance(value, Tensor):
                dtype = self._module.dtype if value.is_floating_point() else None
                inputs[name] = value.to(self._module.device, dtype)
        return inputs

    def _features(self, picture: Picture) -> Tensor:
        """Return a picture's embeddings [image tokens, hidden]. Models give them in one tensor or in several."""
        pixels = self._pixels(picture)
        output = self._module.get_image_features(**pixels, return_dict=True).pooler_output
        parts = [output] if isinstance(output, Tensor) else output
        return torch.cat([part.flatten(0, -2) for part in parts])
