"""Puts pictures into a step: their features from transformers' vision tower, and their three-axis positions.

A step is one forward pass, and a span is its rows that belong to one radix node (see `scheduling/step.py`). A long
prompt is computed over several steps, so a span may hold only a part of a picture.
"""

from collections.abc import Callable, Iterator
from itertools import compress, count
from operator import attrgetter
from typing import NamedTuple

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
    """The vision model of a tuned family, which is run as transformers wrote it."""

    def __init__(self, config: DecoderConfig, weights: Weights, reader: PictureReader, kernels: PlainKernels) -> None:
        from transformers import AutoModel  # Slow to import.

        self._reader = reader
        self._kernels = kernels
        self.module = AutoModel.from_config(config.hf_config.vision_config, dtype=kernels.dtype).eval()
        for name, tensor in self.module.state_dict().items():
            tensor.copy_(weights.take(f"model.visual.{name}", *tensor.shape))
        self.module.to(kernels.device)

    def features(self, picture: Picture) -> Tensor:
        """Return a picture's embeddings [image tokens, hidden]."""
        inputs = self._reader.pixels(picture)
        device = self._kernels.device
        patches = upload(inputs["pixel_values"], device, "float32").to(self._kernels.dtype)
        return self.module(patches, grid_thw=upload(inputs["image_grid_thw"], device)).pooler_output


class _SeenPicture(NamedTuple):
    """A picture that starts before the end of one of a step's spans."""

    span: Span
    span_position: int  # Of the span's first token in its prompt.
    picture: Picture
    picture_position: int


def write_features(step: Step, embeddings: Tensor, token_id: int, features_of: Callable[[Picture], Tensor]) -> None:
    """Write pictures' features into the rows of `embeddings` whose token is `token_id`.

    A picture's other tokens mark its tiles, and keep their own embeddings. Its features are computed only once.
    """
    for span, span_position, picture, picture_position in _seen_pictures(step):
        feature_positions = picture_position + np.flatnonzero(np.equal(picture.token_ids, token_id))
        span_end = span_position + span.row_end - span.row_start
        first, end = feature_positions.searchsorted([span_position, span_end])
        if first == end:
            continue
        if picture.features is None:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # Its convolution would use TF32.
                picture.features = features_of(picture)
        rows = upload(feature_positions[first:end] - span_position + span.row_start, embeddings.device)
        embeddings[rows] = picture.features[first:end].to(embeddings.dtype)


def rope_positions(step: Step) -> Tensor:
    """Return each row's time, row and column: [rows, 3]. For text the three are equal.

    A picture advances the position of the text after it by its longer side, and not by its number of tokens.
    """
    token_positions = torch.tensor(step.positions)
    positions = token_positions[:, None].repeat(1, 3)
    for span, _, picture, picture_position in _seen_pictures(step):
        assert picture.grid is not None
        rows = slice(span.row_start, span.row_end)
        num_tokens = len(picture.token_ids)
        num_columns = picture.grid[1]
        offsets = token_positions[rows] - picture_position
        is_inside = (offsets >= 0) & (offsets < num_tokens)
        is_after = offsets >= num_tokens
        coordinates = torch.stack([torch.zeros_like(offsets), offsets // num_columns, offsets % num_columns], 1)
        positions[rows] += torch.where(is_inside[:, None], coordinates - offsets[:, None], 0)
        positions[rows] += torch.where(is_after[:, None], max(picture.grid) - num_tokens, 0)
    return positions


def _seen_pictures(step: Step) -> Iterator[_SeenPicture]:
    """Yield, for each of the step's spans, the pictures of its prompt that start before the span ends."""
    # A node's `origin` is its prompt, if that has pictures. This skips the other nodes without a Python loop.
    origins = map(attrgetter("origin"), step.nodes)
    indices_with_origin = compress(count(), origins)
    for index in indices_with_origin:
        span = Span(*step.spans[index].tolist())
        for picture_position, picture in step.nodes[index].origin.pictures:
            if picture_position <= step.positions[span.row_end - 1]:
                yield _SeenPicture(span, int(step.positions[span.row_start]), picture, picture_position)
