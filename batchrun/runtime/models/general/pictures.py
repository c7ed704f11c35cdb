"""Feeds pictures to a transformers model by writing their features into the text embeddings."""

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
    """Computes the input embeddings of a step (one forward pass) outside the model.

    The model's own forward pass expects all of a picture's tokens at once, but a step may hold only some of them.
    """

    def __init__(self, module: Any, reader: PictureReader) -> None:
        self._module = module
        self.reader = reader

    def inputs(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return the step's embeddings [rows, hidden] and positions.

        The positions are [rows], or [rows, 3] for a model that gives each token a time, a row and a column.
        """
        device = self._module.device
        token_ids = upload(step.token_ids & marks.ID_BITS, device)  # Clear the flags that are kept in the high bits.
        embeddings = self._module.get_input_embeddings()(token_ids)
        write_features(step, embeddings, self.reader.token_id, self._features)
        positions = rope_positions(step) if self.reader.has_grid else step.positions
        return embeddings, upload(positions, device)

    def whole_inputs(self, token_ids: list[int], picture: Picture) -> dict[str, Tensor]:
        """Return the inputs, other than token ids, that the model's own forward pass needs for a whole prompt.

        The start-up check uses them to compute its reference logits.
        """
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
        """Return a picture's embeddings [image tokens, hidden]. The model may return one tensor or several."""
        pixels = self._pixels(picture)
        output = self._module.get_image_features(**pixels, return_dict=True).pooler_output
        parts = [output] if isinstance(output, Tensor) else output
        return torch.cat([part.flatten(0, -2) for part in parts])
