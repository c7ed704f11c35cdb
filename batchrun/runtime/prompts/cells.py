"""Prepares a prompt or a chat for the chat template, if it holds a table's cells or images. `wording.py` calls it.

A cell is a value from the user's table that a task's template has put into the text. Whatever looks like a control
token in a cell is hidden, so that the model reads it as plain text (see `control_tokens.py`).
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from batchrun.core.requests import Query


def as_given_to_template(query: Query, hide: Callable[[str], str], picture: str = "") -> Query:
    """Return the query with control tokens hidden in its cells, and with the text `picture` for each image of a chat.

    A prompt's own wording may hold control tokens, but the cells that a task put into it may not. `query.data_spans`
    says where they are, under the keys "system", "prompt", and each message's index.
    """
    data_spans = query.data_spans or {}

    def prepared(key: str, text: str | None, image_places: Sequence[int] = ()) -> str | None:
        if text is None:
            return None
        cell_bounds = data_spans.get(key, ())  # A cell's start, its end, the next cell's start, and so on.
        cuts = sorted({0, *cell_bounds, *image_places})
        pieces = []
        text_end = max(len(text), cuts[-1])
        for start, end in pairwise([*cuts, text_end]):
            num_images = image_places.count(start)
            pieces.append(picture * num_images)
            is_in_cell = bisect_right(cell_bounds, start) % 2 == 1  # An odd number of bounds lies behind.
            pieces.append(hide(text[start:end]) if is_in_cell else text[start:end])
        return "".join(pieces)

    # `image.at` is an offset into all the messages' texts, joined with one character between each and the next.
    messages = []
    message_start = 0
    for index, message in enumerate(query.messages or []):
        message_end = message_start + len(message["content"])
        places = [image.at - message_start for image in query.images if message_start <= image.at <= message_end]
        messages.append(message | {"content": prepared(str(index), message["content"], places)})
        message_start = message_end + 1

    settings: Any = query.settings
    settings = replace(settings, system=prepared("system", settings.system))
    return replace(query, settings=settings, prompt=prepared("prompt", query.prompt), messages=messages or None)
