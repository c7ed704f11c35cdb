"""Hashes of a checkpoint's contents, for the identity. No torch.

Stored results are compared with these, so what goes into each hash must not change between releases.
"""

import contextlib
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from batchrun.checkpoints.checkpoint import (
    DEPTH_FILE,
    IMAGE_FILES,
    SPARE_VOCABULARY_FILES,
    TEKKEN_FILE,
    TOKENIZER_SETTINGS_FILES,
    VOCABULARY_FILES,
    Checkpoint,
)
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import one_line
from batchrun.core.requests import content_hash
from batchrun.core.stamps import cache_folder, stamp_of

_NOT_CONTENT = {"_name_or_path", "name_or_path", "transformers_version", "is_local", "local_files_only"}
_CACHED_FROM_BYTES = 16 << 20


def checkpoint_digests(checkpoint: Checkpoint) -> dict[str, str | None]:
    def if_present(*file_names: str) -> str | None:
        found = [_settings(checkpoint, name) for name in file_names]
        return content_hash(found) if any(found) else None

    try:
        tokenizer = tokenizer_digest(checkpoint)
        adapter_folder = _adapter_folder_digests(checkpoint.adapter_folder) if checkpoint.adapter_folder else {}
        single_file = _file_digests(checkpoint) if isinstance(checkpoint, FileCheckpoint) else {}
        with ThreadPoolExecutor(8) as threads:
            weights = list(threads.map(file_digest, checkpoint.weight_files()))
    except OSError as error:
        raise checkpoint.refusal(one_line(error)) from error
    return {
        "weights": content_hash(weights),
        "config": content_hash([_settings(checkpoint, "config.json"), checkpoint.eos_token_ids()]),
        "tokenizer": tokenizer,
        "chat_template": content_hash(checkpoint.chat_template()),
        "image_processor": if_present(*IMAGE_FILES),
        "depth_config": if_present(DEPTH_FILE),
        **adapter_folder,
        **single_file,
    }


def tokenizer_digest(checkpoint: Checkpoint) -> str:
    return content_hash([_vocabulary_digests(checkpoint), _tokenizer_settings(checkpoint)])


def without_later_spare_files(checkpoint: Checkpoint, recorded_digest: str | None) -> Checkpoint:
    """Leave out of the hash those files that nothing reads, if they alone have arrived since the recorded digest.

    That happens when a job is begun on an offline cache, and goes on where the hub can be reached.
    """
    if not (checkpoint.commit and checkpoint.path_of("tokenizer.json")):
        return checkpoint
    spare = [name for name in SPARE_VOCABULARY_FILES if checkpoint.path_of(name)]
    for count in range(len(spare) + 1):
        for names in combinations(spare, count):
            candidate = replace(checkpoint, unhashed_files=names)
            if tokenizer_digest(candidate) == recorded_digest:
                return candidate
    return checkpoint


def _vocabulary_digests(checkpoint: Checkpoint) -> dict[str, str]:
    names = [TEKKEN_FILE] if checkpoint.has_only_tekken else list(VOCABULARY_FILES)
    names = [name for name in names if name not in checkpoint.unhashed_files]
    return {name: file_digest(path) for name in names if (path := checkpoint.path_of(name))}


def _tokenizer_settings(checkpoint: Checkpoint) -> dict[str, dict[str, object]]:
    settings = {name: _settings(checkpoint, name) for name in TOKENIZER_SETTINGS_FILES}
    settings["tokenizer_config.json"].pop("chat_template", None)  # The template has a digest of its own.
    return settings


def _settings(checkpoint: Checkpoint, file_name: str) -> dict[str, object]:
    return {key: value for key, value in checkpoint.read_json(file_name).items() if key not in _NOT_CONTENT}


def _adapter_folder_digests(folder: Checkpoint) -> dict[str, str | None]:
    """Hash the tokenizer and the end tokens that were saved with an adapter, if any were."""
    end_ids = folder.eos_token_ids()
    if not (folder.has_vocabulary or end_ids or any(_tokenizer_settings(folder).values())):
        return {}
    return {"adapter_tokenizer": content_hash([tokenizer_digest(folder), end_ids])}


def _file_digests(checkpoint: FileCheckpoint) -> dict[str, str | None]:
    """The stored config is part of the weights' file, so `config` is only what overrides it."""
    code = checkpoint.options.model_code
    config = content_hash(checkpoint.options.model_config or {})
    return {"config": config, "passes": str(checkpoint.passes), "model_code": file_digest(code) if code else None}


def file_digest(path: Path) -> str:
    """SHA-256 of the file. That of a large one is remembered until the file is touched in any way."""
    stamp = stamp_of(path)
    entry = cache_folder() / "digests" / content_hash([os.fsencode(path.resolve()), path.stat().st_ino, stamp])
    with contextlib.suppress(OSError, ValueError):
        if len(remembered := entry.read_text()) == 64:  # Shorter while another process is writing it.
            return remembered
    worth_remembering = stamp is not None and stamp.is_settled and stamp.size >= _CACHED_FROM_BYTES
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if worth_remembering:
        with contextlib.suppress(OSError):  # A read-only home only costs time.
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(digest)
    return digest
