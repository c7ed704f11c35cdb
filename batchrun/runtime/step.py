"""One packed forward pass, laid out from the runs that take part in it."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchrun.runtime.tree import Run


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
    run: Run | None = None


@dataclass
class Step:
    """One row per token, in depth-first order, which makes the rows below any run adjacent."""

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    stage: int = 0
    drawn: Any = None  # The tensor that tokens with the mark DRAWN point into.


def only_rows(step: Step, rows: list[int]) -> Step:
    """What attention needs for those rows alone, which are in order. None of them counts as a segment's own."""
    narrowed = Step(positions=[step.positions[row] for row in rows])
    for segment in step.segments:
        start, end = bisect_left(rows, segment.row_start), bisect_left(rows, segment.row_end)
        if start < end:
            narrowed.segments.append(segment._replace(row_start=start, own_end=start, row_end=end))
    return narrowed


def in_waves(spans: list[Span]) -> list[list[Span]]:
    """Each span comes a wave after its parent, so those of one wave can run side by side."""
    depths: list[int] = []
    waves: list[list[Span]] = []
    for span in spans:
        depths.append(0 if span.parent < 0 else depths[span.parent] + 1)
        if depths[-1] == len(waves):
            waves.append([])
        waves[depths[-1]].append(span)
    return waves


def joined_spans(step: Step) -> list[Span]:
    """The step's spans, each only child joined to its parent, which saves a pass through the model."""
    children = [span.parent for span in step.spans]
    joined: list[Span] = []
    place: dict[int, int] = {-1: -1}
    for index, span in enumerate(step.spans):
        if span.parent >= 0 and children.count(span.parent) == 1 and joined[-1].row_end == span.row_start:
            joined[-1] = joined[-1]._replace(row_end=span.row_end, run=span.run)
        else:
            joined.append(span._replace(parent=place[span.parent]))
        place[index] = len(joined) - 1
    return joined


def lay_out(root: Run, work: dict[Run, int], read: dict[Run, int], stage: int) -> Step:
    """The step that computes the next `work[run]` tokens of each run, with logits for `read[run]` of them."""
    children: dict[Run | None, list[Run]] = {}
    linked: set[Run] = set()
    for scheduled in work:
        for run in scheduled.lineage():
            if run in linked:
                break
            linked.add(run)
            children.setdefault(run.parent, []).append(run)

    step = Step(stage=stage)
    span_of: dict[Run | None, int] = {}
    # A run is pushed to be entered, and its segment's index to be closed once its descendants have their rows.
    stack: list[Run | int] = list(reversed(children.get(root, [])))
    while stack:
        top = stack.pop()
        if isinstance(top, int):
            step.segments[top] = step.segments[top]._replace(row_end=len(step.slots))
            continue
        run, slot, row_start = top, top.slot, len(step.slots)
        assert slot is not None
        length = 0
        while True:
            start = run.num_computed[stage]
            end = start + work.get(run, 0)
            if end > start:
                source = _state_of(run if start else run.parent)
                target = -1 if end == run.size and run in read else _state_of(run)
                span_of[run], row = len(step.spans), len(step.slots)
                step.spans.append(Span(row, row + end - start, source, target, span_of.get(run.parent, -1), run))
                step.token_ids += run.tokens[start:end]
                step.positions += range(run.position + run.num_pruned + start, run.position + run.num_pruned + end)
                step.slots += range(slot + length + start, slot + length + end)
            length += end
            below = children.get(run, [])
            if len(below) != 1 or below[0].slot != slot + length:
                break
            run = below[0]  # An only child in the next slots extends the segment.
        if below:
            stack += [len(step.segments), *reversed(below)]
        step.segments.append(Segment(row_start, len(step.slots), len(step.slots), slot, top.position, length))
    for run, count in read.items():
        end = step.spans[span_of[run]].row_end
        step.logit_rows += range(end - count, end)
    return step


def _state_of(run: Run | None) -> int:
    return -1 if run is None or run.state is None else run.state
