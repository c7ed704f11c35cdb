"""Describes what produced a row: the model, and the software and hardware that ran it.

Each row stores its identity's fingerprint, and the output folder stores the identities themselves.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

Facts = dict[str, str | None]

_SHA256_HEX_LENGTH = 64
_MAX_CHARACTERS_SHOWN = 40


@dataclass(frozen=True)
class Identity:
    """What a row's answer depends on, as named values such as the weights' digest or a library's version."""

    model: Facts  # The model identity. Rows that differ in this answer different questions.
    numerics: Facts  # Rows that differ in this differ only in rounding.

    @classmethod
    def from_stored(cls, content: dict[str, Facts]) -> "Identity":
        """Return the identity whose `json` has been parsed into `content`."""
        return cls(model=content["meaning"], numerics=content["numerics"])

    @cached_property
    def json(self) -> bytes:
        """The stored form, which is also what the fingerprint hashes. Its keys are part of the output's format."""
        return json.dumps({"meaning": self.model, "numerics": self.numerics}, sort_keys=True).encode()

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.json).hexdigest()


def differences(stored: Facts, current: Facts) -> list[str]:
    """Describe each fact that has changed, for a message.

    An absent fact equals None, so a release can add one without outdating stored results.
    """
    descriptions = []
    for name in sorted(stored.keys() | current.keys()):
        old_value = stored.get(name)
        new_value = current.get(name)
        if old_value == new_value:
            continue
        if len(old_value or "") == _SHA256_HEX_LENGTH:  # A hash would tell the reader nothing.
            descriptions.append(name)
        else:
            descriptions.append(f"{name} ({_shortened(old_value)} then, {_shortened(new_value)} now)")
    return descriptions


def _shortened(value: str | None) -> str:
    return str(value)[:_MAX_CHARACTERS_SHOWN]
