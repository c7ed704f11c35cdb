"""The tree shares tokens that are equal. Marks in an id's high bits keep apart those that only look so."""

from batchrun.runtime.prompts.renderer import Prompt

ID_BITS = (1 << 31) - 1
DRAWN = 1 << 31  # The token is still on the device. The id is its place among those of the previous step.
ADAPTED = 1 << 32
_PICTURE_SHIFT = 33


def _picture_mark(serial: int) -> int:
    """Every picture's tokens have the same id."""
    return (serial % ((1 << 30) - 1) + 1) << _PICTURE_SHIFT


def marked_ids(prompt: Prompt, adapted_from: int | None) -> list[int]:
    ids = list(prompt.token_ids)
    for start, picture in prompt.pictures:
        mark = _picture_mark(picture.serial)
        ids[start : start + len(picture.token_ids)] = [token | mark for token in picture.token_ids]
    if adapted_from is not None:
        ids[adapted_from:] = [token | ADAPTED for token in ids[adapted_from:]]
    return ids
