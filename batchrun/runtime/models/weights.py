"""Hands out a model's tensors one at a time, checks their shapes, and reports any that are left unused."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchrun.checkpoints.outline import StandIn
from batchrun.core.errors import Refusal, one_line
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.models.unused_tensors import QUANTISED_REMEDY, problem_with_unused

QUANTISED = ("int8", "int8-dynamic")  # The values of --precision that quantise weights as they are loaded.
# For each value of --precision, the dtype of the activations and of the weights that are not quantised.
PRECISIONS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.bfloat16,
    "int8-dynamic": torch.bfloat16,
}
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ZIP_MAGIC = b"PK"

Sources = dict[str, Callable[[], Any]]  # For each tensor's name, a function that reads it.
Refuse = Callable[[str], Refusal]  # Turns a problem into a Refusal that names the checkpoint.


class Factors(NamedTuple):
    """The matrix up · diag(scale) · downᵀ, whose factors a checkpoint names A, c and B respectively.

    Modules that share factors hold the same `up` and `down` objects, rather than copies.
    """

    up: Tensor  # [outputs, rank]
    scale: Tensor  # [rank]
    down: Tensor  # [inputs, rank]


def load_pickled(path: Path, refuse: Refuse) -> dict[str, Any]:
    """Load a dict that torch.save wrote, without running any code that the pickle refers to."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        # Replace each class or function that torch does not trust with an inert one. Only zip files can be scanned.
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        substitutes: list[Any] = [(_substitute_for(name), name) for name in unsafe_names]
        with torch.serialization.safe_globals(substitutes):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise refuse(f"{path.name} is an unsafe or damaged pickle; save only tensors and plain values in it") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise refuse(f"{path.name} is not a whole file of torch.save ({one_line(error)})") from error
    if not isinstance(content, dict):
        raise refuse(f"{path.name} holds no dict")
    return content


def _substitute_for(name: str) -> Callable[..., Any]:
    """Return an inert replacement for a class or function that a pickle refers to."""
    # PyTorch's restricted unpickler will not set items on StandIn, so a dict-like class becomes a plain dict.
    return _plain_dict if name.lower().endswith("dict") else StandIn


def _plain_dict(*_: Any) -> dict[Any, Any]:
    return {}


def in_memory(tensors: dict[str, Any]) -> Sources:
    """Return the sources of tensors that are loaded already."""
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def in_files(paths: Iterable[Path], refuse: Refuse) -> Sources:
    """Return the sources of the tensors in safetensors files, or in flat dicts of torch.save."""
    sources: Sources = {}
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    names = file.keys()
                sources |= {name: partial(_map_tensor, path, name) for name in names}
            else:
                sources |= in_memory(load_pickled(path, refuse))
        except (SafetensorError, OSError) as error:
            raise refuse(f"{path.name} is damaged: {one_line(error)}") from error
    return sources


def _map_tensor(path: Path, name: str) -> Tensor:
    """Memory-map the file afresh for one tensor, so that its pages are released when the tensor is freed."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


class Weights:
    """The tensors of a checkpoint that have not been taken yet. Each can be taken once.

    Taking a tensor returns a copy, rounded to `precision`, so a later edit of the file cannot change the model.
    """

    def __init__(
        self, sources: Sources, precision: torch.dtype, refuse: Refuse, layout_follows_tensors: bool = False
    ) -> None:
        """With `layout_follows_tensors`, the tensors, not the config, say if a module is factorised or has a bias."""
        self.refuse = refuse
        self.layout_follows_tensors = layout_follows_tensors
        self._remaining = sources
        self._precision = precision
        # Maps id(stored factor) to that factor and its single copy. Holding the factor prevents reuse of its id.
        self._factor_copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._remaining

    @property
    def names(self) -> list[str]:
        return list(self._remaining)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._peek(name).shape)

    def outputs_of(self, prefix: str) -> int:
        """Return the number of outputs of the linear module `prefix`, without taking it."""
        name = f"{prefix}.A" if self._is_factorised(prefix) else f"{prefix}.weight"
        return self.shape_of(name)[0]

    def take(self, name: str, *shape: int) -> Tensor:
        """Take a tensor of this shape. A quantised one is restored to floating point."""
        stored = self._pop(name, shape)
        if not isinstance(stored, Tensor):
            stored = stored.float()
        return stored.to(self._precision, copy=True)

    def take_exact(self, name: str, *shape: int) -> Tensor:
        """Take a tensor without changing its dtype, which suits tensors of indices."""
        return self._pop(name, shape, is_float=False).clone()

    def stored_matrix(self, prefix: str, outputs: int, inputs: int) -> Tensor | Quantised:
        """Take a linear module's matrix, which stays quantised if it is."""
        return self._copy_matrix(self._pop(f"{prefix}.weight", (outputs, inputs)))

    def matrices(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Tensor | Quantised]:
        """Take a stack of matrices. Each is copied only when the iterator reaches it."""
        return map(self._copy_matrix, self._pop(name, (count, outputs, inputs)))

    def matrix(self, prefix: str, outputs: int, inputs: int) -> Tensor | Quantised | Factors:
        """Take a linear module's matrix in whichever form it is stored."""
        if not self._is_factorised(prefix):
            return self.stored_matrix(prefix, outputs, inputs)
        rank = self._peek(f"{prefix}.c").numel()
        scale = self.take(f"{prefix}.c", rank)
        up = self._take_factor(f"{prefix}.A", outputs, rank)
        down = self._take_factor(f"{prefix}.B", inputs, rank)
        return Factors(up, scale, down)

    def bias(self, prefix: str, outputs: int, is_expected: bool) -> Tensor | None:
        """Take a linear module's bias if the config expects one, or, with `layout_follows_tensors`, if it exists."""
        name = f"{prefix}.bias"
        has_bias = name in self if self.layout_follows_tensors else is_expected
        return self.take(name, outputs) if has_bias else None

    def skip(self, prefix: str) -> None:
        """Discard all tensors whose names start with `prefix`, without reading them."""
        self._remaining = {name: source for name, source in self._remaining.items() if not name.startswith(prefix)}

    def refuse_leftovers(self, hf_config: Any = None) -> None:
        """Raise a Refusal if the model would answer wrongly without a tensor that has not been taken."""
        problem = problem_with_unused(self._remaining, self._is_zero, hf_config)
        if problem:
            raise self.refuse(problem)

    def _is_zero(self, name: str) -> bool:
        return not self._peek(name).any()

    def _is_factorised(self, prefix: str) -> bool:
        return self.layout_follows_tensors and all(f"{prefix}.{part}" in self for part in ("A", "B", "c"))

    def _copy_matrix(self, stored: Tensor | Quantised) -> Tensor | Quantised:
        if isinstance(stored, Quantised):
            return stored[torch.arange(len(stored))]  # Indexing with a tensor copies.
        # At fp32 precision a bf16 matrix stays in bf16. That loses nothing, as the CPU kernels convert it on the fly.
        stays_bf16 = stored.dtype == torch.bfloat16 and self._precision == torch.float32
        return stored.to(stored.dtype if stays_bf16 else self._precision, copy=True)

    def _take_factor(self, name: str, *shape: int) -> Tensor:
        """Take a factor. Modules that share a stored factor all get the same copy."""
        stored = self._pop(name, shape)
        if id(stored) not in self._factor_copies:
            self._factor_copies[id(stored)] = (stored, stored.to(self._precision, copy=True))
        _, copy = self._factor_copies[id(stored)]
        return copy

    def _peek(self, name: str) -> Any:
        """Return a stored tensor or quantised matrix, without marking it as taken."""
        if name not in self._remaining:
            raise self.refuse(f"the weight {name} is missing")
        try:
            tensor = self._remaining[name]()
        except KeyError as error:
            raise self.refuse(f"the quantised weight {name} lacks its {error.args[0]}") from error
        except (ValueError, RuntimeError, IndexError) as error:
            raise self.refuse(f"the weight {name} cannot be read: {one_line(error)}") from error
        if isinstance(tensor, Quantised):
            return tensor
        if not isinstance(tensor, Tensor):
            raise self.refuse(f"the weight {name} is not a tensor")
        return tensor.requires_grad_(False)

    def _pop(self, name: str, shape: tuple[int, ...], is_float: bool = True) -> Any:
        """Mark a tensor as taken, check it, and return it without a copy."""
        tensor = self._peek(name)
        del self._remaining[name]
        if tensor.shape != shape:
            raise self.refuse(f"the weight {name} has shape {list(tensor.shape)}, but its config implies {list(shape)}")
        if is_float and isinstance(tensor, Tensor) and tensor.dtype not in _FLOAT_TYPES:
            problem = f"the weight {name} is quantised ({tensor.dtype}) in a way that is not supported"
            raise self.refuse(f"{problem}, such as ModelOpt's; {QUANTISED_REMEDY}")
        return tensor
