"""Expands what --manifest names (files, folders and glob patterns) into the paths that are read."""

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
# An accessory is a file that is often found in a data folder but holds no data. It is skipped without a warning.
_ACCESSORY_NAMES = {"thumbs.db", "desktop.ini", "dataset_info.json", "dataset_infos.json"}
_ACCESSORY_SUFFIXES = {".yaml", ".yml", ".toml", ".py", ".pyc", ".sh", ".ipynb", ".crc", ".md5", ".sha256"}
_DOCUMENT_KIND = "document"  # Text, Markdown, PDF and image files all have this kind. A table's kind is its suffix.

# Hugging Face's `save_to_disk` writes these two files.
_SPLITS_FILE = "dataset_dict.json"  # It lists the splits of a dataset.
_STATE_FILE = "state.json"  # It lists the Arrow files of one split.


def is_pattern(path: Path) -> bool:
    """Tell whether the path is a glob pattern. An existing file with a name like "a[1].csv" is not one."""
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def matching_files(
    patterns: Iterable[Path], warn: Callable[[str], None] = lambda warning: None, must_read_all: bool = False
) -> list[Path]:
    """Return the paths to read, in order and without duplicates.

    A folder of tables is expanded into its files. A folder of documents is returned as it is, since it is read as one
    table. If a folder mixes kinds of file, only the commonest kind is read, with a warning about the others. With
    `must_read_all`, such a folder raises Refusal instead.
    """
    by_absolute_path: dict[str, Path] = {}
    for pattern in patterns:
        for match in _matches_of(pattern):
            paths = _files_of_folder(match, warn, must_read_all) if match.is_dir() else [match]
            for path in paths:
                _refuse_unreadable(path)
                by_absolute_path.setdefault(os.path.abspath(path), path)
    return list(by_absolute_path.values())


def _matches_of(pattern: Path) -> list[Path]:
    if not is_pattern(pattern):
        return [pattern]
    names = sorted(glob.glob(str(pattern), recursive=True))
    if not names:
        raise Refusal(f"no manifest matches {pattern}")
    return [Path(name) for name in names]


def _refuse_unreadable(path: Path) -> None:
    if not os.path.exists(path):
        raise Refusal(f"manifest {path} does not exist")
    if not os.path.isfile(path) and not os.path.isdir(path):
        raise Refusal(f"manifest {path} is not a regular file")
    if not os.access(path, os.R_OK):
        raise Refusal(f"cannot read manifest {path}: permission denied")


def _files_of_folder(folder: Path, warn: Callable[[str], None], must_read_all: bool) -> list[Path]:
    """Return the folder's table files of the commonest kind, or the folder itself if it mostly holds documents."""
    if (folder / _SPLITS_FILE).exists() or (folder / _STATE_FILE).exists():
        return _dataset_files(folder)
    try:
        paths = files_below(folder)
    except OSError as error:
        raise Refusal(f"cannot read manifest {error.filename}: {error.strerror}") from error

    kinds = {path: _kind_of(path) for path in paths if not _is_accessory(path, must_read_all)}
    readable_kinds = [kind for kind in kinds.values() if kind is not None]
    if not readable_kinds:
        raise Refusal(f"manifest {folder} is a folder without tables, or text, Markdown, PDF or image files")
    commonest_kind = mode(readable_kinds)
    commonest_files = [path for path, kind in kinds.items() if kind == commonest_kind]
    other_files = [path for path, kind in kinds.items() if kind != commonest_kind]
    if commonest_kind != _DOCUMENT_KIND:
        # Ignore .log files among tables. Among documents they are reported, since they may be meant as documents too.
        other_files = [path for path in other_files if path.suffix.lower() != ".log"]

    if other_files:
        if must_read_all:
            raise _mixed_folder_refusal(folder, commonest_files, other_files)
        warn(f"{folder.name}: {len(other_files):,} file(s) of another kind are left out, like {other_files[0].name}")
    return [folder] if commonest_kind == _DOCUMENT_KIND else commonest_files


def _mixed_folder_refusal(folder: Path, commonest_files: list[Path], other_files: list[Path]) -> Refusal:
    """Return the refusal of a folder with several kinds of data file.

    No guess is safe. Skipping files may lose data, and reading them all may take in an export or an index as data.
    """
    tables = [path for path in commonest_files + other_files if _kind_of(path) in _TABLE_SUFFIXES]
    remedy = "move those out, or convert them"
    if len(tables) == 1:
        remedy += f", or, if the table is the manifest, give {tables[0]}"
    elif tables:
        pattern = f"{folder}/**/*{tables[0].suffix}"
        remedy += f", or name the tables to read, with --manifest for each or a pattern like '{pattern}'"
    usual_example = commonest_files[0].relative_to(folder)
    other_example = other_files[0].relative_to(folder)
    return Refusal(
        f"manifest {folder} has {len(commonest_files):,} file(s) like {usual_example}, and {len(other_files):,} that "
        f"cannot be read with them, like {other_example}; {remedy}"
    )


def _is_accessory(path: Path, must_read_all: bool) -> bool:
    """Tell whether the file holds no data, like a task file, a script or a checksum."""
    suffix = path.suffix.lower()
    if path.stem.lower() in ("readme", "license"):
        # With `must_read_all`, a file like license.csv counts as data, so that it is not skipped silently.
        is_table = must_read_all and suffix in _TABLE_SUFFIXES
        return not is_table
    is_office_lock = path.name.startswith("~$")  # Microsoft Office creates ~$a.xlsx while a.xlsx is open.
    return path.name.lower() in _ACCESSORY_NAMES or suffix in _ACCESSORY_SUFFIXES or is_office_lock


def _kind_of(path: Path) -> str | None:
    """Return "document", a table's suffix (".csv" for a.csv.gz too), or None for an unsupported type of file."""
    if path.suffix.lower() in DOCUMENT_SUFFIXES:
        return _DOCUMENT_KIND
    suffix = uncompressed_name(path).suffix.lower()
    return suffix if suffix in _TABLE_SUFFIXES else None


def _dataset_files(folder: Path) -> list[Path]:
    """Return the Arrow files of a dataset that `save_to_disk` wrote. Refuse one that has several splits."""
    try:
        if (folder / _SPLITS_FILE).exists():
            dataset = json.loads((folder / _SPLITS_FILE).read_bytes())
            first_split, *other_splits = dataset["splits"]
            if other_splits:
                splits = ", ".join([first_split, *other_splits])
                raise Refusal(f"manifest {folder} has the splits {splits}; name one, like {folder / first_split}")
            return _dataset_files(folder / first_split)
        state = json.loads((folder / _STATE_FILE).read_bytes())
        files = [folder / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(
            f"manifest {folder} is a folder, but no dataset that save_to_disk wrote; name its files, with a pattern "
            f"like '{folder}/*.parquet'"
        ) from error
    if not files:
        raise Refusal(f"manifest {folder} has no requests")
    return files
