"""From what --manifest names to files."""

import glob
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mode

from batchrun.errors import Refusal
from batchrun.manifests.formats.files import DOCUMENT_SUFFIXES, files_below

_TABLE_SUFFIXES = {".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".arrow", ".feather", ".xlsx"}


def is_pattern(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def matching_files(patterns: Iterable[Path], warn: Callable[[str], None] = lambda warning: None) -> list[Path]:
    """A folder of tables stands for its files, in order. One of documents is a table itself."""
    found: dict[str, Path] = {}
    for pattern in patterns:
        paths = (
            [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]
            if is_pattern(pattern)
            else [pattern]
        )
        if not paths:
            raise Refusal(f"no manifest matches {pattern}")
        for path in (file for each in paths for file in (_files_of(each, warn) if each.is_dir() else [each])):
            if not (os.path.isfile(path) or os.path.isdir(path)):
                raise Refusal(
                    f"manifest {path} {'is not a regular file' if os.path.exists(path) else 'does not exist'}"
                )
            if not os.access(path, os.R_OK):
                raise Refusal(f"cannot read manifest {path}: permission denied")
            found.setdefault(os.path.abspath(path), path)
    return list(found.values())


def _files_of(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    """It is a folder of whichever kind of file it has most of."""
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return _dataset_files(folder)
    try:
        kinds = {path: _kind_of(path) for path in files_below(folder) if path.stem.lower() not in ("readme", "license")}
    except OSError as error:
        raise Refusal(f"cannot read manifest {error.filename}: {error.strerror}") from error
    if not any(kinds.values()):
        raise Refusal(f"manifest {folder} is a folder without tables, or text, Markdown, PDF or image files")
    if (usual := mode(filter(None, kinds.values()))) == "document":
        return [folder]
    if others := [path for path, kind in kinds.items() if kind != usual]:
        warn(f"{folder.name}: {len(others):,} file(s) that are not {usual} are left out, like {others[0].name}")
    return [path for path, kind in kinds.items() if kind == usual]


def _kind_of(path: Path) -> str | None:
    suffix = (path.with_suffix("") if path.suffix in (".gz", ".zst") else path).suffix.lower()
    return "document" if path.suffix.lower() in DOCUMENT_SUFFIXES else suffix if suffix in _TABLE_SUFFIXES else None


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
