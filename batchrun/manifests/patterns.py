"""From what --manifest names to files."""

import glob
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import mode

from batchrun.core.errors import Refusal
from batchrun.manifests.formats.compression import uncompressed_name
from batchrun.manifests.formats.files import DOCUMENT_SUFFIXES, files_below

_TABLE_SUFFIXES = {
    ".parquet",
    ".jsonl",
    ".ndjson",
    ".json",
    ".csv",
    ".tsv",
    ".arrow",
    ".feather",
    ".xlsx",
    ".xls",
    ".ods",
}
_ACCESSORY_NAMES = {"thumbs.db", "desktop.ini", "dataset_info.json", "dataset_infos.json"}
_ACCESSORY_SUFFIXES = {".yaml", ".yml", ".toml", ".py", ".pyc", ".sh", ".ipynb", ".crc", ".md5", ".sha256"}


def is_pattern(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def matching_files(
    patterns: Iterable[Path], warn: Callable[[str], None] = lambda warning: None, must_read_all: bool = False
) -> list[Path]:
    """A folder of tables stands for its files, in order. One of documents is a table itself.

    Data files of another kind than most in their folder are left out, or with `must_read_all` refused.
    """
    found: dict[str, Path] = {}
    for pattern in patterns:
        paths = (
            [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]
            if is_pattern(pattern)
            else [pattern]
        )
        if not paths:
            raise Refusal(f"no manifest matches {pattern}")
        for path in (file for each in paths for file in _files_of(each, warn, must_read_all)):
            if not (os.path.isfile(path) or os.path.isdir(path)):
                raise Refusal(
                    f"manifest {path} {'is not a regular file' if os.path.exists(path) else 'does not exist'}"
                )
            if not os.access(path, os.R_OK):
                raise Refusal(f"cannot read manifest {path}: permission denied")
            found.setdefault(os.path.abspath(path), path)
    return list(found.values())


def _files_of(folder: Path, warn: Callable[[str], None], must_read_all: bool) -> list[Path]:
    """It is a folder of whichever kind of file it has most of. A file stands for itself."""
    if not folder.is_dir():
        return [folder]
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return _dataset_files(folder)
    try:
        kinds = {path: _kind_of(path) for path in files_below(folder) if not _is_accessory(path, must_read_all)}
    except OSError as error:
        raise Refusal(f"cannot read manifest {error.filename}: {error.strerror}") from error
    if not any(kinds.values()):
        raise Refusal(f"manifest {folder} is a folder without tables, or text, Markdown, PDF or image files")
    usual = mode(filter(None, kinds.values()))
    files = [path for path, kind in kinds.items() if kind == usual]
    others = [path for path, kind in kinds.items() if kind != usual]
    if usual != "document":  # Among documents, a log may be one of them.
        others = [path for path in others if path.suffix.lower() != ".log"]
    if others and must_read_all:
        raise _mixed_folder(folder, files, others)
    if others:
        warn(f"{folder.name}: {len(others):,} file(s) of another kind are left out, like {others[0].name}")
    return [folder] if usual == "document" else files


def _mixed_folder(folder: Path, files: list[Path], others: list[Path]) -> Refusal:
    """Reading them all as one table could be as wrong as leaving some out: one may be an export, or an index."""
    tables = [path for path in files + others if _kind_of(path) not in (None, "document")]
    remedy = "move those out, or convert them"
    if len(tables) == 1:
        remedy += f", or, if the table is the manifest, give {tables[0]}"
    elif tables:
        pattern = f"{folder}/**/*{tables[0].suffix}"
        remedy += f", or name the tables to read, with --manifest for each or a pattern like '{pattern}'"
    return Refusal(
        f"manifest {folder} has {len(files):,} file(s) like {files[0].relative_to(folder)}, and {len(others):,} that "
        f"cannot be read with them, like {others[0].relative_to(folder)}; {remedy}"
    )


def _is_accessory(path: Path, must_read_all: bool) -> bool:
    """Tell whether it is a file that lies beside data and holds none, such as a task, a script or a checksum."""
    if path.stem.lower() in ("readme", "license"):
        return not (must_read_all and path.suffix.lower() in _TABLE_SUFFIXES)  # license.csv is a table like any other.
    return (
        path.name.lower() in _ACCESSORY_NAMES
        or path.suffix.lower() in _ACCESSORY_SUFFIXES
        or path.name.startswith("~$")  # Office has the file of that name open.
    )


def _kind_of(path: Path) -> str | None:
    if path.suffix.lower() in DOCUMENT_SUFFIXES:
        return "document"
    suffix = uncompressed_name(path).suffix.lower()
    return suffix if suffix in _TABLE_SUFFIXES else None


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
