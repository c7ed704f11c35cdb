"""Marks in the high bits of token ids, for the radix tree.

The tree shares the KV cache of equal tokens. Marks keep apart tokens that have the same id but other keys and values.
"""

from batchrun.runtime.prompts.renderer import Prompt

ID_BITS = (1 << 31) - 1  # The mask that takes all marks off.
DRAWN = 1 << 31  # The token is still on the device. The id is its place among those of the previous step.
ADAPTED = 1 << 32  # The token is computed with the adapter.
# The bits from here up tell pictures apart, whose tokens all have the same id. They stop short of an int64's sign.
_PICTURE_SHIFT = 33
_NUM_PICTURE_MARKS = (1 << 30) - 1


def marked_ids(prompt: Prompt, adapted_from: int | None) -> list[int]:
    """Return a prompt's ids with their marks. The adapter, if any, applies from the position `adapted_from`."""
    token_ids = list(prompt.token_ids)
    for start, picture in prompt.pictures:
        mark = _picture_mark(picture.serial)
        end = start + len(picture.token_ids)
        token_ids[start:end] = [token | mark for token in picture.token_ids]
    if adapted_from is not None:
        token_ids[adapted_from:] = [token | ADAPTED for token in token_ids[adapted_from:]]
    return token_ids


def _picture_mark(serial: int) -> int:
    """Return the mark of the picture with this serial number. It is never zero."""
    return (serial % _NUM_PICTURE_MARKS + 1) << _PICTURE_SHIFT
