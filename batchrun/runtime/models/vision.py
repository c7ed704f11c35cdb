"""Adds pictures to a step: computes their embeddings ("features") and their three-axis RoPE positions.

A step is one forward pass, with a row for each token. A span is a run of its rows that belong to one node of the prefix
tree (see `scheduling/step.py`). A long prompt is computed over several steps, so a span may hold part of a picture.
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
    """The vision encoder of a model whose decoder batchrun implements. It runs transformers' own module."""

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


class _VisiblePicture(NamedTuple):
    """A picture that starts before the end of one of a step's spans."""

    span: Span
    span_position: int  # The position of the span's first token in the prompt.
    picture: Picture
    picture_position: int  # The position of the picture's first token in the prompt.


def write_features(step: Step, embeddings: Tensor, token_id: int, features_of: Callable[[Picture], Tensor]) -> None:
    """Write pictures' features into the rows of `embeddings` whose token is `token_id`.

    `token_id` is the model's image token. A picture's other tokens mark its tiles, and keep their text embeddings.
    Features are cached on the picture, so they are computed only once.
    """
    for span, span_position, picture, picture_position in _visible_pictures(step):
        feature_positions = picture_position + np.flatnonzero(np.equal(picture.token_ids, token_id))
        span_end = span_position + span.row_end - span.row_start
        # Features `first` to `end` are the ones that fall inside this span.
        first, end = feature_positions.searchsorted([span_position, span_end])
        if first == end:
            continue
        if picture.features is None:
            # By default, cuDNN would run the encoder's convolution in the less precise TF32.
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                picture.features = features_of(picture)
        rows = upload(feature_positions[first:end] - span_position + span.row_start, embeddings.device)
        embeddings[rows] = picture.features[first:end].to(embeddings.dtype)


def rope_positions(step: Step) -> Tensor:
    """Return each token's RoPE position as (time, row, column): [tokens, 3]. For text the three are equal.

    A picture advances the position by the longer side of its grid, rather than by its number of tokens. For example,
    a 2 x 3 picture at position 10 covers (10, 10, 10) to (10, 11, 12), and the next token is at (13, 13, 13).
    """
    token_positions = torch.tensor(step.positions)
    positions = token_positions[:, None].repeat(1, 3)
    for span, _, picture, picture_position in _visible_pictures(step):
        assert picture.grid is not None
        rows = slice(span.row_start, span.row_end)
        num_tokens = len(picture.token_ids)
        num_columns = picture.grid[1]
        offsets = token_positions[rows] - picture_position
        is_inside = (offsets >= 0) & (offsets < num_tokens)
        is_after = offsets >= num_tokens
        coordinates = torch.stack([torch.zeros_like(offsets), offsets // num_columns, offsets % num_columns], 1)
        # Inside the picture, replace a token's offset with its grid coordinates. After it, remove the surplus length.
        positions[rows] += torch.where(is_inside[:, None], coordinates - offsets[:, None], 0)
        positions[rows] += torch.where(is_after[:, None], max(picture.grid) - num_tokens, 0)
    return positions


def _visible_pictures(step: Step) -> Iterator[_VisiblePicture]:
    """Yield, for each of the step's spans, the pictures of its prompt that start before the span ends."""
    # A node's `origin` is its prompt if that has pictures, and None for plain text. This runs in every step, so `map`
    # and `compress` are used to skip the text-only nodes without a Python loop.
    origins = map(attrgetter("origin"), step.nodes)
    indices_with_origin = compress(count(), origins)
    for index in indices_with_origin:
        span = Span(*step.spans[index].tolist())
        for picture_position, picture in step.nodes[index].origin.pictures:
            if picture_position <= step.positions[span.row_end - 1]:
                yield _VisiblePicture(span, int(step.positions[span.row_start]), picture, picture_position)
