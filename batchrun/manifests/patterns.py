"""From what --manifest names to files."""

import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path

from batchrun.errors import Refusal


def is_pattern(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def matching_files(patterns: Iterable[Path]) -> list[Path]:
    """A saved Hugging Face dataset stands for its files, in order."""
    found: dict[str, Path] = {}
    for pattern in patterns:
        paths = (
            [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]
            if is_pattern(pattern)
            else [pattern]
        )
        if not paths:
            raise Refusal(f"no manifest matches {pattern}")
        for path in (file for each in paths for file in (_dataset_files(each) if each.is_dir() else [each])):
            if not os.path.isfile(path):
                raise Refusal(
                    f"manifest {path} {'is not a regular file' if os.path.exists(path) else 'does not exist'}"
                )
            if not os.access(path, os.R_OK):
                raise Refusal(f"cannot read manifest {path}: permission denied")
            found.setdefault(os.path.abspath(path), path)
    return list(found.values())


def _dataset_files(folder: Path) -> list[Path]:
    try:
        if (folder / "dataset_dict.json").exists():
            first, *others = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if others:
                splits = ", ".join([first, *others])
                raise Refusal(f"manifest {folder} has the splits {splits}; name one, like {folder / first}")
            return _dataset_files(folder / first)
        state = json.loads((folder / "state.json").read_bytes())
        if files := [folder / each["filename"] for each in state["_data_files"]]:
            return files
        raise Refusal(f"manifest {folder} has no requests")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(
            f"manifest {folder} is a folder, but no dataset that save_to_disk wrote; name its files, with a pattern "
            f"like '{folder}/*.parquet'"
        ) from error
