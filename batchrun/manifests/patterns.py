"""From what --manifest names to files."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from batchrun.errors import Refusal


def is_pattern(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def matching_files(patterns: Iterable[Path]) -> list[Path]:
    found: dict[str, Path] = {}
    for pattern in patterns:
        paths = (
            [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]
            if is_pattern(pattern)
            else [pattern]
        )
        if not paths:
            raise Refusal(f"no manifest matches {pattern}")
        for path in paths:
            if not os.path.isfile(path):
                raise Refusal(
                    f"manifest {path} {'is not a regular file' if os.path.exists(path) else 'does not exist'}"
                )
            if not os.access(path, os.R_OK):
                raise Refusal(f"cannot read manifest {path}: permission denied")
            found.setdefault(os.path.abspath(path), path)
    return list(found.values())
