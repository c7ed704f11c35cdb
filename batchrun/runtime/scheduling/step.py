"""Describes one packed forward pass as integer arrays. The scheduler builds it, and the model and kernels read it.

A step has one row for each token that it computes, whichever sequence that belongs to. The rows are in depth-first
order of the radix tree, so all the rows below a node are adjacent. Two tables describe them:

- Segments are for attention. Each is a range of the KV cache, with the range of rows that attend to it. So a shared
  prefix is read once for all the sequences below it.
- Spans are for recurrent layers. Each covers the rows of one node, and names the recurrent state that they start from.

A "slot" is an index into the KV cache, or into the pool of recurrent states.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchrun.runtime.scheduling.tree import FIRST_STAGE, RadixNode

NO_STATE = -1
NO_PARENT = -1


class Segment(NamedTuple):
    """Adjacent keys in the KV cache, and the adjacent rows of the step that attend to them.

    Rows [row_start, own_end) are the segment's own last tokens, so they attend to it causally. Rows [own_end, row_end)
    belong to its descendants in the radix tree, so they attend to all of its keys.
    """

    row_start: int
    own_end: int
    row_end: int
    slot: int  # The KV cache slot of its first key.
    position: int  # The position of its first key in the sequence.
    length: int  # The number of keys.


class Span(NamedTuple):
    """The rows of one radix node. Its recurrent state starts as a copy of slot `source`, and ends in slot `target`."""

    row_start: int
    row_end: int
    source: int  # This is NO_STATE if the state starts from zeros.
    target: int  # This is NO_STATE if nothing will read the final state.
    parent: int = NO_PARENT  # The index of the parent node's span, if the parent also computes tokens in this step.


# Columns of `Step.segments` and `Step.spans`.
SEGMENT_ROW_START = Segment._fields.index("row_start")
SEGMENT_OWN_END = Segment._fields.index("own_end")
SEGMENT_ROW_END = Segment._fields.index("row_end")
SEGMENT_SLOT = Segment._fields.index("slot")
SEGMENT_LENGTH = Segment._fields.index("length")
SPAN_ROW_START = Span._fields.index("row_start")
SPAN_ROW_END = Span._fields.index("row_end")
SPAN_PARENT = Span._fields.index("parent")


def _empty_table(*row_shape: int) -> Callable[[], np.ndarray]:
    """Return a factory of integer arrays that have no rows."""
    return partial(np.empty, (0, *row_shape), np.int64)


@dataclass
class Step:
    """The inputs of one forward pass."""

    # [rows]: each row's token, its position in its sequence, and the KV cache slot that it writes.
    token_ids: np.ndarray = field(default_factory=_empty_table())
    positions: np.ndarray = field(default_factory=_empty_table())
    slots: np.ndarray = field(default_factory=_empty_table())
    # [segments, 6] and [spans, 5], with the fields of Segment and Span as columns.
    segments: np.ndarray = field(default_factory=_empty_table(len(Segment._fields)))
    spans: np.ndarray = field(default_factory=_empty_table(len(Span._fields)))
    # The radix node of each span.
    nodes: list[RadixNode] = field(default_factory=list)
    # The rows whose logits are read.
    logit_rows: np.ndarray = field(default_factory=_empty_table())
    # The batch slots of the sequences that only decode one token. The first logit rows are theirs.
    batch_slots: np.ndarray = field(default_factory=_empty_table())
    # A sequence that does not end in this step, but has logits to read already. The last logit rows are its own.
    partly_read: Any = None
    # Which layers the step runs. `tree.py` lists the stages.
    stage: int = FIRST_STAGE
    # The tokens sampled in the previous step, as a tensor that is still on the device. An entry of `token_ids` with the
    # DRAWN bit set (see `prompts/marks.py`) is a placeholder, whose low bits are an index into this tensor.
    drawn: Any = None

    def segment_list(self) -> list[Segment]:
        """Return the table of segments as named tuples."""
        return list(map(Segment._make, self.segments.tolist()))


def span_list(spans: np.ndarray) -> list[Span]:
    """Return a table of spans as named tuples."""
    return list(map(Span._make, spans.tolist()))


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's group and its index within that group, where group i has `counts[i]` items.

    For example, [2, 3] gives [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2].
    """
    groups = np.repeat(np.arange(len(counts)), counts)
    first_items = counts.cumsum() - counts
    return groups, np.arange(len(groups)) - first_items[groups]


def bidirectional_step(lengths: np.ndarray) -> Step:
    """Return the step in which sequences of these lengths lie end to end, and each token attends to all of its own.

    For that, each row is listed as if it belonged to a descendant, and stood at its sequence's last position.
    """
    ends = lengths.cumsum()
    starts = ends - lengths
    segments = np.stack([starts, starts, ends, starts, np.zeros_like(starts), lengths], axis=1)
    return Step(positions=np.repeat(lengths - 1, lengths), slots=np.arange(ends[-1]), segments=segments)


def only_rows(step: Step, rows: np.ndarray) -> Step:
    """Return a step with just the tables that attention layers need for `rows`, which must be sorted.

    No row counts as a segment's own token in the result, so each row is listed as if it belonged to a descendant.
    """
    segments = step.segments.copy()
    # SEGMENT_ROW_START appears twice on purpose: it sets `own_end` to `row_start`.
    bounds = segments[:, [SEGMENT_ROW_START, SEGMENT_ROW_START, SEGMENT_ROW_END]]
    segments[:, : SEGMENT_ROW_END + 1] = rows.searchsorted(bounds)  # Each bound becomes an index into `rows`.
    has_rows = segments[:, SEGMENT_ROW_START] < segments[:, SEGMENT_ROW_END]
    return Step(
        token_ids=step.token_ids[rows],
        positions=step.positions[rows],
        slots=step.slots[rows],
        segments=segments[has_rows],
    )


def in_waves(spans: np.ndarray) -> list[np.ndarray]:
    """Group span indices into "waves": first the spans without a parent, then their children, and so on.

    The spans of one wave do not depend on each other, so they can run in parallel.
    """
    parents = spans[:, SPAN_PARENT]
    has_parent = parents >= 0
    waves = []
    is_in_wave = ~has_parent
    while is_in_wave.any():
        waves.append(np.flatnonzero(is_in_wave))
        is_in_wave = is_in_wave[parents] & has_parent  # The next wave is the children of this one.
    return waves


def split_off_lone_tokens(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the other spans, and then those of one token that have neither a parent nor a child, as in decoding."""
    parents = spans[:, SPAN_PARENT]
    is_lone = (spans[:, SPAN_ROW_END] - spans[:, SPAN_ROW_START] == 1) & (parents < 0)
    is_lone[parents[parents >= 0]] = False
    others = spans[~is_lone]
    new_indices = (~is_lone).cumsum() - 1
    others[:, SPAN_PARENT] = np.where(others[:, SPAN_PARENT] < 0, NO_PARENT, new_indices[others[:, SPAN_PARENT]])
    return others, spans[is_lone]


def joined_spans(step: Step) -> tuple[np.ndarray, list[RadixNode]]:
    """Merge each span that is an only child into its parent, so that one model call can compute the whole chain.

    Return the merged spans, and the last radix node of each.
    """
    parents = step.spans[:, SPAN_PARENT]
    num_children = np.bincount(parents[parents >= 0], minlength=len(parents))
    starts_chain = (parents < 0) | (num_children[parents] != 1)
    # In depth-first order an only child comes right after its parent, so a chain ends just before the next one starts.
    chain_ends = np.flatnonzero(np.roll(starts_chain, -1))
    chain_of_span = starts_chain.cumsum() - 1

    joined = step.spans[starts_chain]
    joined[:, SPAN_ROW_END] = step.spans[chain_ends, SPAN_ROW_END]
    parent_spans = joined[:, SPAN_PARENT]
    joined[:, SPAN_PARENT] = np.where(parent_spans < 0, NO_PARENT, chain_of_span[parent_spans])
    last_nodes = [step.nodes[span] for span in chain_ends.tolist()]
    return joined, last_nodes
