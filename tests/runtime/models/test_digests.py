"""Tests the hashes of a checkpoint's files.

An output folder records these hashes, so that a rerun can tell whether the model has changed.
"""

import hashlib
import os
import shutil

import pytest

from batchrun.checkpoints import digests
from batchrun.checkpoints.checkpoint import find_checkpoint
from tests.support.models import edit_json


def digests_of(folder):
    return digests.checkpoint_digests(find_checkpoint(str(folder), revision=None))


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (lambda folder: edit_json(folder / "config.json", transformers_version="9", _name_or_path="x"), []),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), ["config"]),
        (lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[2, 5]), ["config"]),
        (lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"}), ["tokenizer"]),
        (lambda folder: (folder / "chat_template.jinja").write_text("x"), ["chat_template"]),
    ],
)
def test_digests_follow_content_and_not_paths(tiny_model, tmp_path, edit, changed):
    edit(shutil.copytree(tiny_model, tmp_path / "copy"))
    before = digests_of(tiny_model)
    after = digests_of(tmp_path / "copy")
    assert [name for name in before if before[name] != after[name]] == changed


def test_a_cached_digest_is_invalidated_by_an_edit_that_keeps_size_and_mtime(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # Normally a digest is not cached if the file is small or was only just written. Turn off both conditions.
    monkeypatch.setattr(digests, "_CACHED_FROM_BYTES", 1)
    monkeypatch.setattr("batchrun.core.stamps.CLOCK_TICK_SECONDS", -1)
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    before = path.stat()
    assert digests.file_digest(path) == hashlib.sha256(b"old").hexdigest()
    assert len(list((tmp_path / "cache").rglob("digests/*"))) == 1
    # Rewrite the file and restore its mtime. Only its ctime, which cannot be set back, then reveals the edit.
    # The file system's clock is coarse, so repeat until the ctime has changed.
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.file_digest(path) == hashlib.sha256(b"new").hexdigest()
