"""Puts pictures into a step: their features from the stock vision tower, and their three-axis positions."""

from collections.abc import Callable, Iterator
from itertools import compress, count
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.prompts.pictures import Picture, PictureReader
from batchrun.runtime.scheduling.step import Span, Step
from batchrun.runtime.transfers import upload


class VisionTower:
    def __init__(self, config: DecoderConfig, weights: Weights, reader: PictureReader, kernels: PlainKernels) -> None:
        from transformers import AutoModel  # Slow to import.

        self._reader, self._kernels = reader, kernels
        self.module = AutoModel.from_config(config.stock.vision_config, dtype=kernels.dtype).eval()
        for name, tensor in self.module.state_dict().items():
            tensor.copy_(weights.take(f"model.visual.{name}", *tensor.shape))
        self.module.to(kernels.device)

    def features(self, picture: Picture) -> Tensor:
        inputs, device = self._reader.pixels(picture), self._kernels.device
        patches = upload(inputs["pixel_values"], device, "float32").to(self._kernels.dtype)
        return self.module(patches, grid_thw=upload(inputs["image_grid_thw"], device)).pooler_output


def write_features(step: Step, embeddings: Tensor, token_id: int, features_of: Callable[[Picture], Tensor]) -> None:
    """Into the rows of pictures whose token is `token_id`. Other tokens of theirs mark tiles, and keep their own."""
    for span, position, start, picture in _pictures_before(step):
        places = start + np.flatnonzero(np.equal(picture.token_ids, token_id))
        first, end = places.searchsorted([position, position + span.row_end - span.row_start])
        if first < end:
            if picture.features is None:
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # Its convolution would use TF32.
                    picture.features = features_of(picture)
            rows = upload(places[first:end] + span.row_start - position, embeddings.device)
            embeddings[rows] = picture.features[first:end].to(embeddings.dtype)


def rope_positions(step: Step) -> Tensor:
    """Time, row and column [rows, 3]. A picture advances the text's position by its longer side, not by its tokens."""
    indices = torch.tensor(step.positions)
    positions = indices[:, None].repeat(1, 3)
    for span, _, start, picture in _pictures_before(step):
        assert picture.grid is not None
        rows, size, columns = slice(span.row_start, span.row_end), len(picture.token_ids), picture.grid[1]
        within = indices[rows] - start
        grid = torch.stack([0 * within, within // columns, within % columns], 1)
        positions[rows] += (grid - within[:, None]) * ((within >= 0) & (within < size))[:, None]
        positions[rows] += (max(picture.grid) - size) * (within >= size)[:, None]
    return positions


def _pictures_before(step: Step) -> Iterator[tuple[Span, int, int, Picture]]:
    """Each span and its position, with each picture that starts before its end, and where."""
    for index in compress(count(), map(attrgetter("origin"), step.runs)):
        span = Span(*step.spans[index].tolist())
        for start, picture in step.runs[index].origin.pictures:
            if start <= step.positions[span.row_end - 1]:
                yield span, int(step.positions[span.row_start]), start, picture
