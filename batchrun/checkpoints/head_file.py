"""The file of a linear probe (a "head"), which `batchrun tune` writes and a task refers to. No torch.

It is a safetensors file, whose metadata says which model and which prompt the probe was fitted on.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from batchrun.core.errors import Refusal, one_line

_METADATA_KEY = "batchrun_head"


class _Description(msgspec.Struct):
    """The fields of a ProbeFile that are stored as JSON in the metadata."""

    depth: int
    model: dict[str, str | None]
    prompt: str


@dataclass(frozen=True, eq=False)
class ProbeFile:
    """A linear probe that maps a hidden state to the logits of a question's options."""

    weight: np.ndarray  # [options, hidden], over states that have been through the model's final norm.
    bias: np.ndarray  # [options]
    seen: np.ndarray  # The input digests of the rows that it was fitted on.
    depth: int  # How many layers run before it.
    model: dict[str, str | None]  # The identity of the model that it was fitted on.
    prompt: str  # A digest of how its question is asked.
    # These two are known only for a probe that was read from a file.
    path: str = ""
    sha256: str = ""

    def encode(self) -> bytes:
        """Return the contents of its file."""
        tensors = {
            "weight": np.ascontiguousarray(self.weight, np.float32),
            "bias": np.ascontiguousarray(self.bias, np.float32),
            "seen": self.seen,
        }
        description = _Description(depth=self.depth, model=self.model, prompt=self.prompt)
        description_json = msgspec.json.encode(description, order="deterministic").decode()
        return save(tensors, {_METADATA_KEY: description_json})


def read_head(path: str) -> ProbeFile:
    """Read a linear probe's file, or refuse it."""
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
                path=path,
                sha256=digest,
            )
    except OSError as error:
        raise Refusal(f"cannot read the head {path}: {error.strerror or error}") from error
    except (SafetensorError, msgspec.DecodeError) as error:
        raise Refusal(f"{path} is not a head that `batchrun tune` wrote: {one_line(error)}") from error
