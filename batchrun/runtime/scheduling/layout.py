"""Lays out a step from the runs that take part in it. Decoding rows cost no Python each: they come as arrays."""

from typing import NamedTuple

import numpy as np

from batchrun.runtime.scheduling.step import Step, expand
from batchrun.runtime.scheduling.tree import Run

NO_RUN = -1


class Work(NamedTuple):
    """Runs that compute tokens in a step."""

    runs: np.ndarray
    # [runs, depth, 3]: the slot, position and length of each run from the root down to this one, and then NO_RUN.
    paths: np.ndarray
    counts: np.ndarray  # The run's last tokens, which are computed.
    links: np.ndarray  # [runs, 3]: a Span's source, target and parent. The parent is an index among these runs.
    token_ids: np.ndarray  # The computed tokens, run after run.


def path_to(run: Run, length: int) -> list[int]:
    """One row of `Work.paths`, flat and without padding, for a run's first `length` tokens."""
    path: list[int] = []
    for each in run.lineage():
        assert each.slot is not None
        # The keys that pruning has kept stand right before the newest, as far as masks can tell.
        path += length if each is run else len(each.tokens), each.position + each.num_pruned, each.slot
    return path[::-1]


def lay_out(counts: dict[Run, int], read: dict[Run, int], stage: int, decoding: Work | None = None) -> Step:
    """The step that computes the next `counts[run]` tokens of each run, with logits for `read[run]` of them.

    `decoding` has further runs. The logits of their last tokens come first.
    """
    parts = [_work_of(counts, stage)] if counts else []
    parts += [decoding] if decoding else []
    if not parts:
        return Step(stage=stage)
    work = parts[0] if len(parts) == 1 else _together(*parts)

    # A run's first slot names it, and a path sorts before those that go on from it. So this order is depth first.
    order = np.lexsort(work.paths[:, ::-1, 0].T)
    places, paths, sizes = order.argsort(), work.paths[order], work.counts[order]
    ends, depths = sizes.cumsum(), (paths[:, :, 0] != NO_RUN).sum(1)
    slot, position, length = paths[np.arange(len(paths)), depths - 1].T
    span, nth = expand(sizes)
    within = nth + (length - sizes)[span]

    spans = np.column_stack([ends - sizes, ends, work.links[order]])
    spans[:, 4] = np.where(spans[:, 4] < 0, -1, places[spans[:, 4]])
    last_rows = ends[places] - 1
    last_row_of = dict(zip(counts, last_rows[: len(counts)].tolist(), strict=True))
    read_rows = [last_row_of[run] - back for run, count in read.items() for back in reversed(range(count))]
    return Step(
        token_ids=work.token_ids[nth + (work.counts.cumsum() - work.counts)[order][span]],
        positions=position[span] + within,
        slots=slot[span] + within,
        segments=_joined(_segments(paths, depths, spans)),
        spans=spans,
        runs=work.runs[order].tolist(),
        logit_rows=np.append(last_rows[len(counts) :], np.array(read_rows, np.int64)),
        stage=stage,
    )


def _work_of(counts: dict[Run, int], stage: int) -> Work:
    index_of: dict[Run | None, int] = {run: index for index, run in enumerate(counts)}
    flat: list[int] = []
    bounds, links, token_ids = [0], [], []
    for run, count in counts.items():
        start = run.num_computed[stage]
        flat += path_to(run, start + count)
        bounds.append(len(flat) // 3)
        target = -1 if run.ends_path and start + count == run.size else _state_of(run)
        links.append((_state_of(run if start else run.parent), target, index_of.get(run.parent, -1)))
        token_ids += run.tokens[start : start + count]
    depths = np.diff(bounds)
    paths = np.full((len(counts), depths.max(), 3), NO_RUN)
    paths[expand(depths)] = np.reshape(flat, (-1, 3))
    runs = np.fromiter(counts, object, len(counts))
    return Work(runs, paths, np.array([*counts.values()]), np.array(links), np.array(token_ids))


def _state_of(run: Run | None) -> int:
    return -1 if run is None or run.state is None else run.state


def _together(first: Work, second: Work) -> Work:
    """No run of the second has a parent that works."""
    count, depth = len(first.runs), max(first.paths.shape[1], second.paths.shape[1])
    paths = np.full((count + len(second.runs), depth, 3), NO_RUN)
    paths[:count, : first.paths.shape[1]], paths[count:, : second.paths.shape[1]] = first.paths, second.paths
    counts, links, token_ids = map(np.concatenate, zip(first[2:], second[2:], strict=True))
    return Work(np.concatenate([first.runs, second.runs]), paths, counts, links, token_ids)


def _segments(paths: np.ndarray, depths: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """One for each run on the sorted paths, depth first. The paths through a run are adjacent."""
    names = paths[:, :, 0].T
    is_edge = np.ones((len(names), len(paths) + 1), bool)
    is_edge[:, 1:-1] = names[:, 1:] != names[:, :-1]
    is_run = names != NO_RUN
    depth, first = np.nonzero(is_edge[:, :-1] & is_run)
    last = np.nonzero(is_edge[:, 1:] & is_run)[1]
    row_start = spans[first, 0]
    own_end = np.where(depth == depths[first] - 1, spans[first, 1], row_start)
    return np.column_stack([row_start, own_end, spans[last, 1], paths[first, depth]])[first.argsort(kind="stable")]


def _joined(segments: np.ndarray) -> np.ndarray:
    """An only child in the next slots extends its parent's segment."""
    row_start, own_end, row_end, slot, position, length = segments.T
    is_edge = np.ones(len(segments) + 1, bool)
    is_edge[1:-1] = (row_start[1:] != own_end[:-1]) | (row_end[1:] != row_end[:-1])
    is_edge[1:-1] |= (slot[1:] != (slot + length)[:-1]) | (position[1:] != (position + length)[:-1])
    joined, last = segments[is_edge[:-1]], is_edge[1:]
    joined[:, 1], joined[:, 5] = own_end[last], (slot + length)[last] - joined[:, 3]
    return joined
