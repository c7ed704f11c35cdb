"""Hashes of a checkpoint's contents, for the identity. No torch.

Stored results are compared with these, so what goes into each hash must not change between releases.
"""

import contextlib
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batchrun.checkpoints.checkpoint import (
    DEPTH_FILE,
    IMAGE_FILES,
    TOKENIZER_SETTINGS_FILES,
    VOCABULARY_FILES,
    Checkpoint,
)
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.errors import one_line
from batchrun.requests import content_hash
from batchrun.stamps import cache_folder, stamp_of

_NOT_CONTENT = {"_name_or_path", "name_or_path", "transformers_version", "is_local", "local_files_only"}
_CACHED_FROM_BYTES = 16 << 20


def checkpoint_digests(checkpoint: Checkpoint) -> dict[str, str | None]:
    def settings(file_name: str) -> dict[str, object]:
        return {key: value for key, value in checkpoint.read_json(file_name).items() if key not in _NOT_CONTENT}

    def if_present(*file_names: str) -> str | None:
        return content_hash(found) if any(found := list(map(settings, file_names))) else None

    tokenizer_settings = {name: settings(name) for name in TOKENIZER_SETTINGS_FILES}
    tokenizer_settings["tokenizer_config.json"].pop("chat_template", None)
    try:
        vocabulary = {name: file_digest(path) for name in VOCABULARY_FILES if (path := checkpoint.path_of(name))}
        single_file = _file_digests(checkpoint) if isinstance(checkpoint, FileCheckpoint) else {}
        with ThreadPoolExecutor(8) as threads:
            weights = list(threads.map(file_digest, checkpoint.weight_files()))
    except OSError as error:
        raise checkpoint.refusal(one_line(error)) from error
    return {
        "weights": content_hash(weights),
        "config": content_hash([settings("config.json"), checkpoint.eos_token_ids()]),
        "tokenizer": content_hash([vocabulary, tokenizer_settings]),
        "chat_template": content_hash(checkpoint.chat_template()),
        "image_processor": if_present(*IMAGE_FILES),
        "depth_config": if_present(DEPTH_FILE),
    } | single_file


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
