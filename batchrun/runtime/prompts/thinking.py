"""How a reasoning model marks its thought, and where a prompt leaves off with regard to one."""

from collections.abc import Callable
from typing import NamedTuple


class Markers(NamedTuple):
    opening: str
    closing: str
    before_closing: str = ""
    gap: str = ""  # Between the thought and the answer.

    @property
    def whole_closing(self) -> str:
        return self.before_closing + self.closing + self.gap


_KNOWN = (Markers("<think>", "</think>", "\n", "\n\n"), Markers("[THINK]", "[/THINK]"))


def markers_of(template: str, token_id: Callable[[str], int | None]) -> Markers | None:
    return next(
        (each for each in _KNOWN if each.closing in template or each.opening in template or token_id(each.closing)),
        None,
    )


def is_open_after(markers: Markers, text: str, reply: str) -> bool | None:
    """Whether a thought is open at the end of a prompt's text, which ends with `reply`. None if one may yet open."""
    if text.rstrip().endswith(markers.opening) or reply.rfind(markers.opening) > reply.rfind(markers.closing):
        return True
    return False if reply or text.rstrip().endswith(markers.closing) else None
