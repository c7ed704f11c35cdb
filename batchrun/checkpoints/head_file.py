"""A fitted head as a safetensors file, with what it was fitted on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from batchrun.core.errors import Refusal, one_line

_KEY = "batchrun_head"


class _Description(msgspec.Struct):
    depth: int
    model: dict[str, str | None]
    prompt: str


@dataclass(frozen=True, eq=False)
class HeadFile:
    weight: np.ndarray  # [options, hidden], over states that have been through the model's final norm.
    bias: np.ndarray
    seen: np.ndarray  # The input digests of the rows that it was fitted on.
    depth: int  # How many layers run before it.
    model: dict[str, str | None]
    prompt: str  # A digest of how its question is asked.
    path: str = ""
    sha256: str = ""

    def encode(self) -> bytes:
        tensors = {name: np.ascontiguousarray(getattr(self, name), np.float32) for name in ("weight", "bias")}
        description = msgspec.json.encode(_Description(self.depth, self.model, self.prompt), order="deterministic")
        return save(tensors | {"seen": self.seen}, {_KEY: description.decode()})


def read_head(path: str) -> HeadFile:
    try:
        digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        with safe_open(path, "np") as file:
            found = msgspec.json.decode((file.metadata() or {}).get(_KEY, "{}"), type=_Description)
            weight, bias, seen = map(file.get_tensor, ("weight", "bias", "seen"))
    except OSError as error:
        raise Refusal(f"cannot read the head {path}: {error.strerror or error}") from error
    except (SafetensorError, msgspec.DecodeError) as error:
        raise Refusal(f"{path} is not a head that `batchrun tune` wrote: {one_line(error)}") from error
    return HeadFile(weight, bias, seen, found.depth, found.model, found.prompt, path, digest)
