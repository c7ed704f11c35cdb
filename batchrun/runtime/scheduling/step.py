"""One packed forward pass, as tables of integers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchrun.runtime.scheduling.tree import Run


class Segment(NamedTuple):
    """Adjacent cached keys, and the adjacent rows of the step that attend to them.

    Rows `row_start` to `own_end` are the segment's own last tokens, so they attend causally. Rows `own_end` to
    `row_end` belong to its descendants and come after all of its keys.
    """

    row_start: int
    own_end: int
    row_end: int
    slot: int
    position: int
    length: int


class Span(NamedTuple):
    """The rows of one run. Its recurrent state starts as a copy of slot `source`, and ends in slot `target`."""

    row_start: int
    row_end: int
    source: int  # -1 for zeros.
    target: int  # -1 if nothing will read it.
    parent: int = -1  # The span of this step that ends just before it, if any.


def _no_rows(*columns: int) -> Callable[[], np.ndarray]:
    return partial(np.empty, (0, *columns), np.int64)


@dataclass
class Step:
    """One row per token, in depth-first order, which makes the rows below any run adjacent."""

    token_ids: np.ndarray = field(default_factory=_no_rows())
    positions: np.ndarray = field(default_factory=_no_rows())
    slots: np.ndarray = field(default_factory=_no_rows())
    segments: np.ndarray = field(default_factory=_no_rows(len(Segment._fields)))
    spans: np.ndarray = field(default_factory=_no_rows(len(Span._fields)))
    runs: list[Run] = field(default_factory=list)  # One for each span.
    logit_rows: np.ndarray = field(default_factory=_no_rows())
    # Of the sequences that only decode one token. The first logit rows are theirs.
    lanes: np.ndarray = field(default_factory=_no_rows())
    stage: int = 0
    drawn: Any = None  # The tensor that tokens with the mark DRAWN point into.

    def each_segment(self) -> list[Segment]:
        return list(map(Segment._make, self.segments.tolist()))


def each_span(spans: np.ndarray) -> list[Span]:
    return list(map(Span._make, spans.tolist()))


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` items of each owner i: every item's owner, and its number among that owner's."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def only_rows(step: Step, rows: np.ndarray) -> Step:
    """What attention needs for those rows alone, which are in order. None of them counts as a segment's own."""
    segments = step.segments.copy()
    segments[:, :3] = rows.searchsorted(segments[:, [0, 0, 2]])
    return Step(positions=step.positions[rows], segments=segments[segments[:, 0] < segments[:, 2]])


def in_waves(spans: np.ndarray) -> list[np.ndarray]:
    """The spans' indices. Each comes a wave after its parent, so those of one wave can run side by side."""
    parents, waves = spans[:, 4], []
    is_in_wave = parents < 0
    while is_in_wave.any():
        waves.append(np.flatnonzero(is_in_wave))
        is_in_wave = is_in_wave[parents] & (parents >= 0)
    return waves


def joined_spans(step: Step) -> tuple[np.ndarray, list[Run]]:
    """The step's spans and their last runs, each only child joined to its parent, which saves a pass."""
    parents = step.spans[:, 4]
    num_children = np.bincount(parents[parents >= 0], minlength=len(parents))
    is_first = (parents < 0) | (num_children[parents] != 1)
    joined, last = step.spans[is_first], np.flatnonzero(np.roll(is_first, -1))
    joined[:, 1] = step.spans[last, 1]
    joined[:, 4] = np.where(joined[:, 4] < 0, -1, (is_first.cumsum() - 1)[joined[:, 4]])
    return joined, [step.runs[index] for index in last.tolist()]
