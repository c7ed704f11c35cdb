"""Builds the index arrays of a `Step` (one forward pass) from the radix nodes that have tokens to compute.

A "row" is one computed token. A "span" is the rows of one node. A "segment" is a range of KV cache slots together with
the rows that attend to it. `step.py` has the details, and `tree.py` lists the stages.

Each node is described by its path: the slot, position and length of every node from the root down to it. Sorting the
paths puts the rows in depth-first order, and each distinct node on the sorted paths becomes a segment. All of this is
vectorised, and decoding sequences arrive as arrays too, so no Python code runs for each decoding row.
"""

from typing import NamedTuple

import numpy as np

from batchrun.runtime.scheduling.step import (
    NO_PARENT,
    NO_STATE,
    SEGMENT_LENGTH,
    SEGMENT_OWN_END,
    SEGMENT_SLOT,
    SPAN_PARENT,
    SPAN_ROW_END,
    SPAN_ROW_START,
    Step,
    expand,
)
from batchrun.runtime.scheduling.tree import RadixNode

# A path has three numbers for each node: its first slot, its position and its length.
PATH_FIELDS = 3
PATH_SLOT = 0
PATH_LENGTH = 2
# Pads a path that is shorter than the longest.
NO_NODE = -1


class Work(NamedTuple):
    """Radix nodes that compute tokens in a step, in any order."""

    nodes: np.ndarray  # [nodes], of RadixNode objects.
    paths: np.ndarray  # [nodes, depth, PATH_FIELDS]: from the root down to the node itself, and then NO_NODE.
    counts: np.ndarray  # [nodes]: the number of tokens to compute, which are the last ones of the path.
    # [nodes, 3]: the recurrent state to start from, the state to write, and the index in `nodes` of the node's parent.
    links: np.ndarray
    token_ids: np.ndarray  # The tokens to compute, concatenated in the order of `nodes`.


def path_to(node: RadixNode, length: int) -> list[int]:
    """Return one row of `Work.paths`, flat and without padding, for a node's first `length` tokens."""
    backwards: list[int] = []
    for member in node.lineage():
        assert member.slot is not None
        num_tokens = length if member is node else len(member.tokens)
        # After KV cache pruning, attention masks treat the remaining keys as if they came right before the newest.
        position = member.position + member.num_pruned
        backwards += (num_tokens, position, member.slot)
    return backwards[::-1]  # This puts the topmost node first, and each node's fields in order: slot, position, length.


def lay_out(counts: dict[RadixNode, int], read: dict[RadixNode, int], stage: int, decoding: Work | None = None) -> Step:
    """Build the step that computes the next `counts[node]` tokens of each node, with logits for the last `read[node]`.

    `decoding` adds the sequences that decode a single token. Their logits come first.
    """
    if counts and decoding:
        work = _concatenate(_work_of(counts, stage), decoding)
    elif counts:
        work = _work_of(counts, stage)
    elif decoding:
        work = decoding
    else:
        return Step(stage=stage)

    # Sort the paths by their nodes' first slots, which identify the nodes. A path sorts before its extensions, so the
    # order is depth first. The depth axis is reversed because `np.lexsort` treats its last key as the primary one.
    sort_keys = work.paths[:, ::-1, PATH_SLOT].T
    order = np.lexsort(sort_keys)
    span_of_node = order.argsort()  # The inverse permutation.

    # These arrays have one entry for each span.
    paths = work.paths[order]
    span_sizes = work.counts[order]
    span_ends = span_sizes.cumsum()
    depths = (paths[:, :, PATH_SLOT] != NO_NODE).sum(1)
    last_nodes = paths[np.arange(len(paths)), depths - 1]
    node_slots, node_positions, node_lengths = last_nodes.T
    first_token_indices = (work.counts.cumsum() - work.counts)[order]
    spans = np.column_stack([span_ends - span_sizes, span_ends, work.links[order]])
    parent_nodes = spans[:, SPAN_PARENT]  # These are indices into `work.nodes`, to be turned into span indices.
    spans[:, SPAN_PARENT] = np.where(parent_nodes < 0, NO_PARENT, span_of_node[parent_nodes])

    # These arrays have one entry for each row.
    span_of_row, offset_in_span = expand(span_sizes)
    num_computed_before = node_lengths - span_sizes
    offset_in_node = offset_in_span + num_computed_before[span_of_row]

    return Step(
        token_ids=work.token_ids[offset_in_span + first_token_indices[span_of_row]],
        positions=node_positions[span_of_row] + offset_in_node,
        slots=node_slots[span_of_row] + offset_in_node,
        segments=_join_segments(_segments_of(paths, depths, spans)),
        spans=spans,
        nodes=work.nodes[order].tolist(),
        logit_rows=_logit_rows(counts, read, last_rows=span_ends[span_of_node] - 1),
        stage=stage,
    )


def _logit_rows(counts: dict[RadixNode, int], read: dict[RadixNode, int], last_rows: np.ndarray) -> np.ndarray:
    """Return the rows whose logits are read: those of the decoding nodes, and then those that `read` asks for.

    `last_rows` has the last row of each node of `counts`, and then that of each decoding node.
    """
    last_row_of = dict(zip(counts, last_rows[: len(counts)].tolist(), strict=True))
    read_rows: list[int] = []
    for node, num_read in read.items():
        row_end = last_row_of[node] + 1
        read_rows.extend(range(row_end - num_read, row_end))
    decoding_rows = last_rows[len(counts) :]
    return np.append(decoding_rows, np.array(read_rows, np.int64))


def _work_of(counts: dict[RadixNode, int], stage: int) -> Work:
    """Describe as arrays the next `counts[node]` tokens that each node has to compute in this stage."""
    index_of: dict[RadixNode | None, int] = {node: index for index, node in enumerate(counts)}
    flat_paths: list[int] = []
    path_bounds = [0]
    links = []
    token_ids = []
    for node, count in counts.items():
        start = node.num_computed[stage]
        stop = start + count
        flat_paths += path_to(node, stop)
        path_bounds.append(len(flat_paths) // PATH_FIELDS)
        token_ids += node.tokens[start:stop]

        # A node that is partly computed resumes from its own recurrent state. A new one starts from its parent's.
        source_state = _state_of(node if start else node.parent)
        is_last_of_path = node.ends_path and stop == node.size  # Nothing follows, so the state need not be saved.
        target_state = NO_STATE if is_last_of_path else _state_of(node)
        links.append((source_state, target_state, index_of.get(node.parent, NO_PARENT)))

    depths = np.diff(path_bounds)
    paths = np.full((len(counts), depths.max(), PATH_FIELDS), NO_NODE)
    path_indices, node_depths = expand(depths)
    paths[path_indices, node_depths] = np.reshape(flat_paths, (-1, PATH_FIELDS))
    return Work(
        nodes=np.fromiter(counts, object, len(counts)),
        paths=paths,
        counts=np.array(list(counts.values())),
        links=np.array(links),
        token_ids=np.array(token_ids),
    )


def _state_of(node: RadixNode | None) -> int:
    if node is None or node.state is None:
        return NO_STATE
    return node.state


def _concatenate(first: Work, second: Work) -> Work:
    """Concatenate two `Work`s. No node of `second` may have a parent in the step, as its links are not renumbered."""
    num_first = len(first.nodes)
    first_depth = first.paths.shape[1]
    second_depth = second.paths.shape[1]
    paths = np.full((num_first + len(second.nodes), max(first_depth, second_depth), PATH_FIELDS), NO_NODE)
    paths[:num_first, :first_depth] = first.paths
    paths[num_first:, :second_depth] = second.paths
    return Work(
        nodes=np.concatenate([first.nodes, second.nodes]),
        paths=paths,
        counts=np.concatenate([first.counts, second.counts]),
        links=np.concatenate([first.links, second.links]),
        token_ids=np.concatenate([first.token_ids, second.token_ids]),
    )


def _segments_of(paths: np.ndarray, depths: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return a segment for each node on the sorted paths, depth first.

    The paths through one node are adjacent. So at each depth, a run of paths with the same slot stands for one node.
    """
    slots = paths[:, :, PATH_SLOT].T  # [depth, paths]
    is_node = slots != NO_NODE
    # Boundary i lies between path i - 1 and path i.
    is_boundary = np.ones((len(slots), len(paths) + 1), bool)
    is_boundary[:, 1:-1] = slots[:, 1:] != slots[:, :-1]
    node_depths, first_paths = np.nonzero(is_boundary[:, :-1] & is_node)
    _, last_paths = np.nonzero(is_boundary[:, 1:] & is_node)

    row_start = spans[first_paths, SPAN_ROW_START]
    row_end = spans[last_paths, SPAN_ROW_END]
    # A node computes tokens of its own if the first path through it ends there.
    has_own_rows = node_depths == depths[first_paths] - 1
    own_end = np.where(has_own_rows, spans[first_paths, SPAN_ROW_END], row_start)
    segments = np.column_stack([row_start, own_end, row_end, paths[first_paths, node_depths]])
    # The segments are ordered by depth so far. A stable sort by first path makes that depth-first order.
    return segments[first_paths.argsort(kind="stable")]


def _join_segments(segments: np.ndarray) -> np.ndarray:
    """Merge a segment into its parent if it is the only child and its slots and positions continue the parent's."""
    row_start, own_end, row_end, slot, position, length = segments.T
    slot_end = slot + length
    position_end = position + length

    # Boundary i lies between segment i - 1 and segment i.
    is_not_only_child = (row_start[1:] != own_end[:-1]) | (row_end[1:] != row_end[:-1])
    is_not_adjacent = (slot[1:] != slot_end[:-1]) | (position[1:] != position_end[:-1])
    is_boundary = np.ones(len(segments) + 1, bool)
    is_boundary[1:-1] = is_not_only_child | is_not_adjacent
    is_first = is_boundary[:-1]
    is_last = is_boundary[1:]

    joined = segments[is_first]
    joined[:, SEGMENT_OWN_END] = own_end[is_last]
    joined[:, SEGMENT_LENGTH] = slot_end[is_last] - joined[:, SEGMENT_SLOT]
    return joined
