"""Recognises encoders, and finds their files. It does not import torch.

An encoder here is any model that reads a text once and writes nothing, whatever its architecture. An embedding model
gives a vector, and a classifier gives a score for each of its labels. Rerankers and reward models are classifiers.
"""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from batchrun.checkpoints.checkpoint import MODULES_FILE, Checkpoint, download, download_weights, locate_checkpoint
from batchrun.core.errors import one_line
from batchrun.core.kinds import CLASSIFIER, EMBEDDING
from batchrun.core.stamps import Stamp, stamp_of

# The files that an encoder may have besides those of a language model.
_EXTRA_FILES = (
    MODULES_FILE,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
)
_MODULE_FILES = ("config.json", "model.safetensors")  # These lie in the folder of a module, such as 1_Pooling.
_LIBRARY_PREFIX = "sentence_transformers."


@dataclass(frozen=True)
class EncoderCheckpoint(Checkpoint):
    """The files of an embedding model or a classifier."""

    kind: str = EMBEDDING  # The kind of request that it answers.
    extra_names: tuple[str, ...] = ()  # The files that it may have besides those of a language model.

    @property
    def default_precision(self) -> str | None:
        """fp32 for a model that is stored in it. Such models are small, and people compare their numbers closely."""
        config = self.read_json("config.json")
        stored_type = config.get("dtype") or config.get("torch_dtype") or "float32"
        return "fp32" if stored_type == "float32" else None

    def extra_files(self) -> dict[str, Path]:
        """Return the files that it has besides those of a language model, by their names within its folder."""
        return {name: self.folder / name for name in self.extra_names if self.path_of(name)}

    def own_stamps(self) -> list[Stamp | None]:
        return super().own_stamps() + [stamp_of(self.folder / name) for name in self.extra_names]


def as_encoder(checkpoint: Checkpoint, with_weights: bool = True) -> EncoderCheckpoint | None:
    """Return the model as an encoder, with the rest of its files, or None if it is not one."""
    modules = _modules_of(checkpoint)
    architectures = checkpoint.read_json("config.json").get("architectures") or []
    if any(module["type"].endswith(".Pooling") for module in modules):
        kind = EMBEDDING
    elif any(str(name).endswith("ForSequenceClassification") for name in architectures):
        kind = CLASSIFIER
    else:
        return None

    extra_names = list(_EXTRA_FILES)
    for module in modules:
        _check_module(checkpoint, module)
        if module["path"]:
            extra_names += [f"{module['path']}/{name}" for name in _MODULE_FILES]
    if checkpoint.commit is not None:
        download(checkpoint.name, checkpoint.commit, ["config.json", *extra_names])
    if with_weights:
        download_weights(checkpoint)
    return EncoderCheckpoint(
        checkpoint.name, checkpoint.folder, checkpoint.commit, kind=kind, extra_names=tuple(extra_names)
    )


def find_embedding_model(name: str, revision: str | None = None) -> EncoderCheckpoint:
    """Return the embedding model in the folder `name`, or download it. Raise Refusal if it is any other model."""
    checkpoint = locate_checkpoint(name, revision)
    encoder = as_encoder(checkpoint)
    if encoder is None or encoder.kind != EMBEDDING:
        raise checkpoint.refusal(f"it is not an embedding model, which has a {MODULES_FILE} that names its pooling")
    return encoder


def _modules_of(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Return the steps that sentence-transformers runs on a text, such as the network and then its pooling."""
    path = checkpoint.path_of(MODULES_FILE)
    if path is None:
        return []
    try:
        return [{"type": str(module["type"]), "path": str(module["path"])} for module in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise checkpoint.refusal(f"cannot read {MODULES_FILE}: {one_line(error)}") from error


def _check_module(checkpoint: Checkpoint, module: dict[str, Any]) -> None:
    """Refuse a module that would run the model's own code, or whose files would not be part of its identity."""
    if not module["type"].startswith(_LIBRARY_PREFIX):
        raise checkpoint.refusal(f"{MODULES_FILE} names {module['type']}, and a model's own code is never run")
    path = PurePosixPath(module["path"])
    if path.is_absolute() or ".." in path.parts:
        raise checkpoint.refusal(f"{MODULES_FILE} names the folder {path}, which is outside the model")
