"""Reads a checkpoint's tensors one at a time, and accounts for every one of them."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchrun.errors import one_line
from batchrun.runtime.models.checkpoint import Checkpoint

_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Weights:
    """Gives tensors rounded to `precision`, whatever type the products then use."""

    def __init__(self, checkpoint: Checkpoint, precision: torch.dtype) -> None:
        self._checkpoint = checkpoint
        self._precision = precision
        self._unread: dict[str, Path] = {}
        for path in checkpoint.weight_files():
            try:
                with safe_open(path, "pt") as file:
                    self._unread |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise checkpoint.refusal(f"{path.name} is damaged: {one_line(error)}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise self._checkpoint.refusal(f"the weight {name} is missing")
        # A copy, and a mapping per tensor: the file's pages do not stay resident, and a later edit cannot reach us.
        with safe_open(self._unread.pop(name), "pt") as file:
            tensor = file.get_tensor(name)
            if tensor.shape != shape:
                raise self._checkpoint.refusal(
                    f"the weight {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
                )
            if tensor.dtype not in _FLOAT_TYPES:
                raise self._checkpoint.refusal(f"the weight {name} is quantised ({tensor.dtype}): not supported")
            return tensor.to(self._precision, copy=True)

    def skip(self, prefix: str) -> None:
        self._unread = {name: path for name, path in self._unread.items() if not name.startswith(prefix)}

    def refuse_leftovers(self) -> None:
        # Old Llama checkpoints store the RoPE frequencies, which follow from the config.
        leftovers = sorted(name for name in self._unread if not name.endswith("rotary_emb.inv_freq"))
        if leftovers:
            more = f" and {len(leftovers) - 1} more" if len(leftovers) > 1 else ""
            raise self._checkpoint.refusal(f"config.json has no place for the weight {leftovers[0]}{more}")
