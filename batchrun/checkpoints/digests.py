"""Hashes a checkpoint's contents. It does not import torch.

The hashes go into the "model identity", which is stored with a job's results so that a resumed job can check that it
has the same model. What goes into each hash must therefore not change between releases.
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
from batchrun.checkpoints.encoder import EncoderCheckpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import one_line
from batchrun.core.requests import content_hash
from batchrun.core.stamps import cache_folder, stamp_of

# These keys say where and by what a file was saved, and nothing about the model.
_UNHASHED_KEYS = {"_name_or_path", "name_or_path", "transformers_version", "is_local", "local_files_only"}
_CACHED_FROM_BYTES = 16 << 20  # The smallest file whose digest is worth caching on disk (16 MiB).
_HASHING_THREADS = 8
_SHA256_HEX_LENGTH = 64


def checkpoint_digests(checkpoint: Checkpoint) -> dict[str, str | None]:
    """Return a digest for each part of a model, such as "weights" or "tokenizer". An absent part may be None."""
    try:
        tokenizer = tokenizer_digest(checkpoint)
        adapter_digests = _adapter_folder_digests(checkpoint.adapter_folder) if checkpoint.adapter_folder else {}
        single_file_digests = _single_file_digests(checkpoint) if isinstance(checkpoint, FileCheckpoint) else {}
        encoder_digests = _encoder_digests(checkpoint) if isinstance(checkpoint, EncoderCheckpoint) else {}
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            weight_digests = list(threads.map(file_digest, checkpoint.weight_files()))
    except OSError as error:
        raise checkpoint.refusal(one_line(error)) from error
    return {
        "weights": content_hash(weight_digests),
        "config": content_hash([_hashed_settings(checkpoint, "config.json"), checkpoint.eos_token_ids()]),
        "tokenizer": tokenizer,
        "chat_template": content_hash(checkpoint.chat_template()),
        "image_processor": _digest_if_present(checkpoint, IMAGE_FILES),
        "depth_config": _digest_if_present(checkpoint, (DEPTH_FILE,)),
        **adapter_digests,
        **single_file_digests,
        **encoder_digests,
    }


def model_digest(checkpoint: Checkpoint) -> str:
    """Return one digest of all of a model's files."""
    return content_hash(checkpoint_digests(checkpoint))


def tokenizer_digest(checkpoint: Checkpoint) -> str:
    """Return a digest of the vocabulary and the tokenizer's settings, without the chat template."""
    return content_hash([_vocabulary_digests(checkpoint), _tokenizer_settings(checkpoint)])


def ignoring_vocabulary_files_added_later(checkpoint: Checkpoint, recorded_digest: str | None) -> Checkpoint:
    """Return the checkpoint with some spare files marked as unhashed, if that makes it match the recorded digest.

    Spare files, such as vocab.json, are never read if there is a tokenizer.json, but they are still hashed. A job that
    starts from an offline cache without them, and resumes with access to the hub, downloads them. That must not count
    as a change of tokenizer, so try leaving out each subset of them.
    """
    if not (checkpoint.commit and checkpoint.path_of("tokenizer.json")):
        return checkpoint
    spare_files = [name for name in SPARE_VOCABULARY_FILES if checkpoint.path_of(name)]
    for num_left_out in range(len(spare_files) + 1):
        for left_out in combinations(spare_files, num_left_out):
            candidate = replace(checkpoint, unhashed_files=left_out)
            if tokenizer_digest(candidate) == recorded_digest:
                return candidate
    return checkpoint


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. For a large file it is cached on disk, keyed by path, inode, size and timestamps."""
    stamp = stamp_of(path)
    cache_key = content_hash([os.fsencode(path.resolve()), path.stat().st_ino, stamp])
    cache_entry = cache_folder() / "digests" / cache_key
    with contextlib.suppress(OSError, ValueError):
        cached_digest = cache_entry.read_text()
        if len(cached_digest) == _SHA256_HEX_LENGTH:  # It is shorter while another process is writing it.
            return cached_digest

    # A stamp is not "settled" just after a write, when a second write could leave the same timestamps.
    should_cache = stamp is not None and stamp.is_settled and stamp.size >= _CACHED_FROM_BYTES
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if should_cache:
        with contextlib.suppress(OSError):  # If the cache is read-only, the file is simply hashed again next time.
            cache_entry.parent.mkdir(parents=True, exist_ok=True)
            cache_entry.write_text(digest)
    return digest


def _hashed_settings(checkpoint: Checkpoint, file_name: str) -> dict[str, object]:
    """Return a JSON file's contents without `_UNHASHED_KEYS`, or an empty dict if there is no such file."""
    return {key: value for key, value in checkpoint.read_json(file_name).items() if key not in _UNHASHED_KEYS}


def _digest_if_present(checkpoint: Checkpoint, file_names: tuple[str, ...]) -> str | None:
    """Return one digest of some JSON files, or None if none of them sets anything."""
    settings = [_hashed_settings(checkpoint, name) for name in file_names]
    return content_hash(settings) if any(settings) else None


def _vocabulary_digests(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the digest of each vocabulary file by file name, skipping the checkpoint's `unhashed_files`."""
    file_names = (TEKKEN_FILE,) if checkpoint.has_only_tekken else VOCABULARY_FILES
    digests = {}
    for name in file_names:
        path = checkpoint.path_of(name)
        if path and name not in checkpoint.unhashed_files:
            digests[name] = file_digest(path)
    return digests


def _tokenizer_settings(checkpoint: Checkpoint) -> dict[str, dict[str, object]]:
    """Return the settings to hash from each of the tokenizer's config files, by file name."""
    settings = {name: _hashed_settings(checkpoint, name) for name in TOKENIZER_SETTINGS_FILES}
    settings["tokenizer_config.json"].pop("chat_template", None)  # The template has a digest of its own.
    return settings


def _adapter_folder_digests(folder: Checkpoint) -> dict[str, str | None]:
    """Hash the tokenizer and the EOS tokens that were saved with an adapter, if any were."""
    eos_token_ids = folder.eos_token_ids()
    if not (folder.has_vocabulary or eos_token_ids or any(_tokenizer_settings(folder).values())):
        return {}
    return {"adapter_tokenizer": content_hash([tokenizer_digest(folder), eos_token_ids])}


def _single_file_digests(checkpoint: FileCheckpoint) -> dict[str, str | None]:
    """Hash the options of a model that is a single `torch.save` file.

    Its own config is inside that file and is hashed with the weights, so "config" covers only --model-config.
    """
    model_code = checkpoint.options.model_code
    return {
        "config": content_hash(checkpoint.options.model_config or {}),
        "passes": str(checkpoint.passes),
        "model_code": file_digest(model_code) if model_code else None,
    }


def _encoder_digests(checkpoint: EncoderCheckpoint) -> dict[str, str | None]:
    """Hash what an encoder has beyond a language model's files, such as its pooling and its prompts."""
    digests = {name: file_digest(path) for name, path in checkpoint.extra_files().items()}
    return {"encoder_files": content_hash(digests)}
