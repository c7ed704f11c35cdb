"""Prepares the texts of a prompt or a chat that hold a table's cells, or images."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from batchrun.core.requests import Query


def as_given_to_template(query: Query, hide: Callable[[str], str], picture: str = "") -> Query:
    """A prompt's own wording may hold control tokens, and the cells that a task put into it may not.

    `picture` stands for each image of a chat.
    """

    def hidden(key: str, text: Any, places: Sequence[int] = ()) -> Any:
        if text is None:
            return None
        bounds = (query.data_spans or {}).get(key, ())
        cuts = pairwise([*sorted({0, *bounds, *places}), None])
        return "".join(
            picture * places.count(x) + (hide(text[x:y]) if bisect_right(bounds, x or 0) % 2 else text[x:y])
            for x, y in cuts
        )

    messages, start = [], 0
    for at, message in enumerate(query.messages or []):
        end = start + len(message["content"])
        places = [image.at - start for image in query.images if start <= image.at <= end]
        messages.append(message | {"content": hidden(str(at), message["content"], places)})
        start = end + 1
    settings: Any = query.settings
    settings = replace(settings, system=hidden("system", settings.system))
    return replace(query, settings=settings, prompt=hidden("prompt", query.prompt), messages=messages or None)
