"""What produced a row."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property

Facts = dict[str, str | None]


@dataclass(frozen=True)
class Identity:
    """Rows of another meaning answer another question. Rows with other numerics differ only in rounding."""

    meaning: Facts
    numerics: Facts

    @cached_property
    def json(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.json).hexdigest()


def differences(stored: Facts, current: Facts) -> list[str]:
    """In words. An absent fact equals None, so a release can add one without outdating stored results."""

    def describe(name: str) -> str:
        old, new = (str(facts.get(name))[:40] for facts in (stored, current))
        is_hash = len(stored.get(name) or "") == 64
        return name if is_hash else f"{name} ({old} then, {new} now)"

    return [describe(name) for name in sorted(stored.keys() | current.keys()) if stored.get(name) != current.get(name)]
