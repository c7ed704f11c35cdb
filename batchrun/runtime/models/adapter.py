"""Reads a LoRA adapter's tensors, and accounts for every one of them."""

import re

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from batchrun.checkpoints.adapter_files import MERGE_REMEDY, AdapterFiles
from batchrun.core.errors import one_line

_PAIR_NAME = re.compile(r"(?P<module>[^.]+\.[^.]+\.(?P<layer>\d+)\.(?P<path>.+))\.lora_(?P<side>[ab])")
_PEFT_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>(?:model\.|language_model\.)*layers\.(?P<layer>\d+)\.(?P<path>.+))"
    r"\.lora_(?P<side>[AB])\.weight"
)


class Adapter:
    def __init__(self, files: AdapterFiles) -> None:
        self._files = files
        try:
            tensors = load_file(files.weights)
        except (SafetensorError, OSError) as error:
            raise files.refusal(f"it is not a whole safetensors file: {one_line(error)}") from error
        if not tensors:
            raise files.refusal("it holds no tensors")
        is_peft = files.peft_scaling is not None
        self._modules: dict[tuple[int, str], str] = {}
        self._sides: dict[tuple[int, str, str], Tensor] = {}
        for name, tensor in tensors.items():
            match = (_PEFT_NAME if is_peft else _PAIR_NAME).fullmatch(name)
            key = (int(match["layer"]), match["path"], match["side"].lower()) if match else None
            if match is None or key is None or key in self._sides or tensor.dim() != 2:
                raise files.refusal(f"{name} is not one matrix of a LoRA pair in a decoder layer; {MERGE_REMEDY}")
            self._modules[key[:2]] = match["module"]
            self._sides[key] = (tensor.T if is_peft else tensor).float().clone()

    def take(self, layer: int, path: str, inputs: int, outputs: int) -> tuple[Tensor, Tensor] | None:
        """[inputs, rank] and [rank, outputs] in fp32, with the scale folded into the second."""
        module = self._modules.pop((layer, path), None)
        if module is None:
            return None
        down, up = (self._sides.pop((layer, path, side), None) for side in "ab")
        if down is None or up is None:
            raise self._files.refusal(f"{module} has only one matrix of its pair")
        if len(down) != inputs or up.shape != (down.shape[1], outputs):
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise self._files.refusal(
                f"{module} has shapes {shapes}, but the model needs [{inputs}, r], [r, {outputs}]"
            )
        return down, up * self._files.scale(module, len(up))

    def refuse_leftovers(self) -> None:
        if self._modules:
            problem = f"the model has no linear layer {min(self._modules.values())} that can be adapted"
            raise self._files.refusal(f"{problem}; check that --model is its base model, or {MERGE_REMEDY}")
