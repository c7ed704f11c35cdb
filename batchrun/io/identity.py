"""Describes what produced a row: the model, and the software and hardware that ran it.

This description is the row's "identity", and its SHA-256 is the "fingerprint". Each row stores only the fingerprint,
and the output folder stores the identities themselves.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

Facts = dict[str, str | None]  # Named values, such as the digest of the weights or the version of a library.

_SHA256_HEX_LENGTH = 64
_MAX_CHARACTERS_SHOWN = 40


@dataclass(frozen=True)
class Identity:
    """Everything that a row's answer depends on, apart from the request itself."""

    model: Facts  # These define the model, so changing one changes what answers mean. The stored key is "meaning".
    numerics: Facts  # These describe the software and hardware, so changing one only affects rounding.
    student: Facts | None = None  # For a row that a student answered in the model's place, these describe the student.

    @classmethod
    def from_stored(cls, content: dict[str, Facts]) -> "Identity":
        """Build an identity from its parsed JSON. This is the inverse of the `json` property."""
        return cls(model=content["meaning"], numerics=content["numerics"], student=content.get("student"))

    @cached_property
    def json(self) -> bytes:
        """The stored form, which is also what the fingerprint hashes. Its keys are part of the output's format."""
        content = {"meaning": self.model, "numerics": self.numerics}
        if self.student:
            content["student"] = self.student
        return json.dumps(content, sort_keys=True).encode()

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.json).hexdigest()


def differences(stored: Facts, current: Facts) -> list[str]:
    """Describe each fact that has changed, for a message.

    A missing fact counts as None, so a release can add a new fact without invalidating stored results.
    """
    descriptions = []
    for name in sorted(stored.keys() | current.keys()):
        old_value = stored.get(name)
        new_value = current.get(name)
        if old_value == new_value:
            continue
        if len(old_value or "") == _SHA256_HEX_LENGTH:  # The value is a hash, which would tell the user nothing.
            descriptions.append(name)
        else:
            descriptions.append(f"{name} ({_shortened(old_value)} then, {_shortened(new_value)} now)")
    return descriptions


def _shortened(value: str | None) -> str:
    return str(value)[:_MAX_CHARACTERS_SHOWN]
