"""Escapes table cells and inserts image placeholders before the chat template is applied. `wording.py` calls it.

A cell is a value from the user's table that a task's template has put into the text. Whatever looks like a control
token in a cell is hidden, so that the model reads it as plain text (see `control_tokens.py`).
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from batchrun.core.requests import Query


def escape_cells_and_insert_images(query: Query, hide: Callable[[str], str], picture: str = "") -> Query:
    """Return the query with `hide` applied to its cells, and the placeholder `picture` at each image in its messages.

    A task's own wording may use control tokens, but the cells inserted into it may not. `query.data_spans` gives the
    cells' character offsets, under the keys "system", "prompt", and "0", "1", ... for the messages.
    """
    data_spans = query.data_spans or {}

    def prepared(key: str, text: str | None, image_offsets: Sequence[int] = ()) -> str | None:
        if text is None:
            return None
        cell_bounds = data_spans.get(key, ())  # A cell's start, its end, the next cell's start, and so on.
        # Split the text at every cell boundary and image, so that each piece is wholly inside or outside a cell.
        cuts = sorted({0, *cell_bounds, *image_offsets})
        pieces = []
        text_end = max(len(text), cuts[-1])
        for start, end in pairwise([*cuts, text_end]):
            num_images = image_offsets.count(start)
            pieces.append(picture * num_images)
            # Starts and ends alternate, so a piece is inside a cell if an odd number of them are at or before it.
            is_in_cell = bisect_right(cell_bounds, start) % 2 == 1
            pieces.append(hide(text[start:end]) if is_in_cell else text[start:end])
        return "".join(pieces)

    # `image.at` is an offset into the text of all the messages, joined with a one-character separator.
    messages = []
    message_start = 0
    for index, message in enumerate(query.messages or []):
        message_end = message_start + len(message["content"])
        offsets = [image.at - message_start for image in query.images if message_start <= image.at <= message_end]
        messages.append(message | {"content": prepared(str(index), message["content"], offsets)})
        message_start = message_end + 1

    settings: Any = query.settings
    settings = replace(settings, system=prepared("system", settings.system))
    return replace(query, settings=settings, prompt=prepared("prompt", query.prompt), messages=messages or None)
