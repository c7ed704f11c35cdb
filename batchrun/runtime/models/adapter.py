"""Loads a LoRA adapter's tensors, and checks that the model uses every one of them. `projections.py` applies them.

Each adapted linear layer has a pair of matrices, A and B. An adapter is a PEFT folder or a bare safetensors file.
"""

import re

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from batchrun.checkpoints.adapter_files import MERGE_REMEDY, AdapterFiles
from batchrun.core.errors import one_line

# Matches tensor names in a bare file, such as model.layers.3.mlp.up_proj.lora_a. There, A is [inputs, rank].
_BARE_FILE_NAME = re.compile(r"(?P<module>[^.]+\.[^.]+\.(?P<layer>\d+)\.(?P<path>.+))\.lora_(?P<side>[ab])")
# Matches PEFT's names, such as base_model.model.model.layers.3.mlp.up_proj.lora_A.weight. There, A is [rank, inputs].
_PEFT_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>(?:model\.|language_model\.)*layers\.(?P<layer>\d+)\.(?P<path>.+))"
    r"\.lora_(?P<side>[AB])\.weight"
)


class Adapter:
    """Holds the LoRA pairs until the model's layers `take` them.

    A module is identified by its layer index and its path within that layer, such as (3, "mlp.up_proj").
    """

    def __init__(self, files: AdapterFiles) -> None:
        self._files = files
        try:
            tensors = load_file(files.weights)
        except (SafetensorError, OSError) as error:
            raise files.refusal(f"it is not a whole safetensors file: {one_line(error)}") from error
        if not tensors:
            raise files.refusal("it holds no tensors")
        # Maps (layer, path) to the module's full name in the file.
        self._module_names: dict[tuple[int, str], str] = {}
        # Maps (layer, path, "a" or "b") to the matrix.
        self._matrices: dict[tuple[int, str, str], Tensor] = {}
        for name, tensor in tensors.items():
            if not self._add(name, tensor):
                raise files.refusal(f"{name} is not one matrix of a LoRA pair in a decoder layer; {MERGE_REMEDY}")

    def _add(self, name: str, tensor: Tensor) -> bool:
        """Store a tensor. Return False if it is not a LoRA matrix, or if it duplicates one that is already stored."""
        is_peft = self._files.peft_scaling is not None
        pattern = _PEFT_NAME if is_peft else _BARE_FILE_NAME
        match = pattern.fullmatch(name)
        if match is None or tensor.dim() != 2:
            return False
        layer = int(match["layer"])
        key = (layer, match["path"], match["side"].lower())
        if key in self._matrices:
            return False
        self._module_names[layer, match["path"]] = match["module"]
        matrix = tensor.T if is_peft else tensor
        self._matrices[key] = matrix.float().clone()
        return True

    def take(self, layer: int, path: str, inputs: int, outputs: int) -> tuple[Tensor, Tensor] | None:
        """Remove and return a module's A [inputs, rank] and B [rank, outputs] in fp32, or None if it has no pair.

        B is already multiplied by the adapter's scale.
        """
        module = self._module_names.pop((layer, path), None)
        if module is None:
            return None
        down = self._matrices.pop((layer, path, "a"), None)
        up = self._matrices.pop((layer, path, "b"), None)
        if down is None or up is None:
            raise self._files.refusal(f"{module} has only one matrix of its pair")
        rank = down.shape[1]
        if len(down) != inputs or up.shape != (rank, outputs):
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise self._files.refusal(
                f"{module} has shapes {shapes}, but the model needs [{inputs}, r], [r, {outputs}]"
            )
        return down, up * self._files.scale(module, rank)

    def refuse_leftovers(self) -> None:
        """Raise a Refusal if the model has not taken every pair."""
        if self._module_names:
            problem = f"the model has no linear layer {min(self._module_names.values())} that can be adapted"
            raise self._files.refusal(f"{problem}; check that --model is its base model, or {MERGE_REMEDY}")
