"""Reads and writes linear probes (also called "heads"). It does not import torch.

`batchrun tune` fits a probe to answer one multiple-choice question, and a task file can then refer to it. The probe is
stored as a safetensors file, whose metadata says which model and which prompt it was fitted on. It reads a hidden state
of the language model, or the text's embedding from an encoder, or both.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from batchrun.core.errors import Refusal, one_line
from batchrun.core.gaussian import gaussian_kernel

_METADATA_KEY = "batchrun_head"


class ProbeEncoder(msgspec.Struct, frozen=True):
    """The embedding model whose vectors a probe reads."""

    name: str  # A name on the hub, or a folder.
    commit: str | None
    digest: str  # A digest of all its files.


class _Description(msgspec.Struct, omit_defaults=True):
    """The fields of a ProbeFile that are stored as JSON in the metadata."""

    depth: int
    model: dict[str, str | None]
    prompt: str
    encoder: ProbeEncoder | None = None
    gamma: float | None = None
    review_reason: str | None = None


@dataclass(frozen=True, eq=False)
class ProbeFile:
    """A linear probe that maps a hidden state, an embedding or both to the logits of a question's options."""

    weight: np.ndarray  # [options, hidden]. It is applied to hidden states after the model's final norm.
    bias: np.ndarray  # [options]
    seen: np.ndarray  # A uint64 hash of each training row's input, so that evaluation can exclude those rows.
    depth: int  # The number of model layers that run before the hidden state is read, or 0 if none is read.
    model: dict[str, str | None]  # The identity of the model that it was fitted on: hashes of its weights and so on.
    prompt: str  # A hash of the question's wording in the task.
    encoder: ProbeEncoder | None = None
    encoder_weight: np.ndarray | None = None  # [options, the embedding's dimensions]
    # A saved student applies `encoder_weight` [options, centres] to the embedding's Gaussian kernel with these centres.
    centres: np.ndarray | None = None
    gamma: float | None = None
    review_reason: str | None = None  # A saved student inherits this from the model that taught it.
    # These two are known only for a probe that was read from a file.
    path: str = ""
    sha256: str = ""

    @property
    def strategy(self) -> str | None:
        """What its rows have in the `strategy` column, which the summary shows too."""
        return None if self.centres is None else "a saved student, for which no promise of agreement holds"

    def logits_of_embedding(self, embedding: np.ndarray) -> np.ndarray:
        """Return the embedding's part of the logits. If a hidden state has a part too, the bias goes with that one."""
        assert self.encoder_weight is not None
        if self.centres is not None and self.gamma is not None:
            (embedding,) = gaussian_kernel(embedding[None], self.centres, self.gamma)
        logits = self.encoder_weight @ embedding
        return logits if self.depth else logits + self.bias

    def encode(self) -> bytes:
        """Serialise the probe as the bytes of a safetensors file."""
        tensors = {
            "weight": np.ascontiguousarray(self.weight, np.float32),
            "bias": np.ascontiguousarray(self.bias, np.float32),
            "seen": self.seen,
        }
        if self.encoder_weight is not None:
            tensors["encoder_weight"] = np.ascontiguousarray(self.encoder_weight, np.float32)
        if self.centres is not None:
            tensors["centres"] = np.ascontiguousarray(self.centres, np.float32)
        description = _Description(self.depth, self.model, self.prompt, self.encoder, self.gamma, self.review_reason)
        description_json = msgspec.json.encode(description, order="deterministic").decode()
        return save(tensors, {_METADATA_KEY: description_json})


def read_head(path: str) -> ProbeFile:
    """Read a linear probe. Raise Refusal if the file is unreadable or is not a probe."""
    try:
        digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            description = msgspec.json.decode(metadata.get(_METADATA_KEY, "{}"), type=_Description)
            return ProbeFile(
                weight=file.get_tensor("weight"),
                bias=file.get_tensor("bias"),
                seen=file.get_tensor("seen"),
                depth=description.depth,
                model=description.model,
                prompt=description.prompt,
                encoder=description.encoder,
                encoder_weight=file.get_tensor("encoder_weight") if description.encoder else None,
                centres=file.get_tensor("centres") if description.gamma else None,
                gamma=description.gamma,
                review_reason=description.review_reason,
                path=path,
                sha256=digest,
            )
    except OSError as error:
        raise Refusal(f"cannot read the head {path}: {error.strerror or error}") from error
    except (SafetensorError, msgspec.DecodeError) as error:
        raise Refusal(f"{path} is not a head that `batchrun tune` wrote: {one_line(error)}") from error
