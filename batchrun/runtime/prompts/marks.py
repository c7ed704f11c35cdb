"""Defines "marks": flags in the high bits of the int64 token ids that the scheduler's radix tree stores.

The tree shares the KV cache between sequences that start with the same ids. But equal ids can have different keys and
values, for example with and without an adapter. Marking such ids makes them unequal, so that they are not shared.
"""

from batchrun.runtime.prompts.renderer import Prompt

ID_BITS = (1 << 31) - 1  # `marked_id & ID_BITS` removes all marks.
# The token was sampled in the previous step, and has not reached the host yet. In place of its id, the low bits hold
# its index among the tokens that the step sampled.
DRAWN = 1 << 31
ADAPTED = 1 << 32  # The token is computed with the adapter.
LONG = 1 << 33  # The token is part of a sequence that is long enough for LongRoPE's second frequencies.
# All pictures use the same image token, so bits 34 to 62 say which picture a token belongs to. Bit 63 is the sign.
_PICTURE_SHIFT = 34
_NUM_PICTURE_MARKS = (1 << 29) - 1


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


def marked_if_long(token_ids: list[int], long_rope_after: int) -> list[int]:
    """Mark all of a sequence's tokens if there are over `long_rope_after`. Their positions reveal any later ones."""
    if len(token_ids) <= long_rope_after:
        return token_ids
    return [token | LONG for token in token_ids]


def _picture_mark(serial: int) -> int:
    """Return the mark of the picture with this serial number. It is never zero, which would mean no picture."""
    return (serial % _NUM_PICTURE_MARKS + 1) << _PICTURE_SHIFT
