"""Gives a model's tensors one at a time, and accounts for every one of them."""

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

_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
QUANTISED = ("int8", "int8-dynamic")
PRECISIONS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    **dict.fromkeys(QUANTISED, torch.bfloat16),
}

Sources = dict[str, Callable[[], Any]]
Refuse = Callable[[str], Refusal]


class Factors(NamedTuple):
    """The matrix up · diag(scale) · downᵀ. Modules that share a bank hold the very same `up` and `down`."""

    up: Tensor
    scale: Tensor
    down: Tensor


def _plain_dict(*_: Any) -> dict[Any, Any]:
    return {}


def load_pickled(path: Path, refuse: Refuse) -> dict[str, Any]:
    """It runs no code that the file names."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        # PyTorch fills only a plain dict with items.
        with torch.serialization.safe_globals(
            [(_plain_dict if x.lower().endswith("dict") else StandIn, x) for x in names]
        ):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise refuse(f"{path.name} is an unsafe or damaged pickle; save only tensors and plain values in it") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise refuse(f"{path.name} is not a whole file of torch.save ({one_line(error)})") from error
    if not isinstance(content, dict):
        raise refuse(f"{path.name} holds no dict")
    return content


def in_memory(tensors: dict[str, Any]) -> Sources:
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def in_files(paths: Iterable[Path], refuse: Refuse) -> Sources:
    """Safetensors, or flat dicts of torch.save."""
    sources: Sources = {}
    for path in paths:
        try:
            if path.suffix != ".safetensors":
                sources |= in_memory(load_pickled(path, refuse))
                continue
            with safe_open(path, "pt") as file:
                sources |= {name: partial(_mapped, path, name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise refuse(f"{path.name} is damaged: {one_line(error)}") from error
    return sources


def _mapped(path: Path, name: str) -> Tensor:
    """A mapping per tensor, so that the file's pages do not stay resident."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


class Weights:
    """Gives copies, so a later edit of a file cannot reach us. They are rounded to `precision`."""

    def __init__(self, sources: Sources, precision: torch.dtype, refuse: Refuse, is_free_form: bool = False) -> None:
        """In free form, any module may be factorised or have a bias, whatever the config says."""
        self._unread, self._precision, self.refuse, self.is_free_form = sources, precision, refuse, is_free_form
        self._shared: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    @property
    def names(self) -> list[str]:
        return list(self._unread)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._peek(name).shape)

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self._checked(name, shape)
        return (stored if isinstance(stored, Tensor) else stored.float()).to(self._precision, copy=True)

    def take_exact(self, name: str, *shape: int) -> Tensor:
        """For a table of indices."""
        return self._checked(name, shape, is_float=False).clone()

    def outputs_of(self, prefix: str) -> int:
        return self.shape_of(f"{prefix}.A" if self._is_factorised(prefix) else f"{prefix}.weight")[0]

    def stored_matrix(self, prefix: str, outputs: int, inputs: int) -> Tensor | Quantised:
        return self._copied(self._checked(f"{prefix}.weight", (outputs, inputs)))

    def matrices(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Tensor | Quantised]:
        return map(self._copied, self._checked(name, (count, outputs, inputs)))

    def _copied(self, stored: Tensor | Quantised) -> Tensor | Quantised:
        """A dense one stays in bf16 if that loses nothing: a CPU's fp32 products widen it as they go."""
        if isinstance(stored, Quantised):
            return stored[torch.arange(len(stored))]
        is_narrow = stored.dtype == torch.bfloat16 and self._precision == torch.float32
        return stored.to(stored.dtype if is_narrow else self._precision, copy=True)

    def matrix(self, prefix: str, outputs: int, inputs: int) -> Tensor | Quantised | Factors:
        if not self._is_factorised(prefix):
            return self.stored_matrix(prefix, outputs, inputs)
        scale = self.take(f"{prefix}.c", self._peek(f"{prefix}.c").numel())
        return Factors(
            self._bank(f"{prefix}.A", outputs, len(scale)), scale, self._bank(f"{prefix}.B", inputs, len(scale))
        )

    def bias(self, prefix: str, outputs: int, is_expected: bool) -> Tensor | None:
        is_there = f"{prefix}.bias" in self if self.is_free_form else is_expected
        return self.take(f"{prefix}.bias", outputs) if is_there else None

    def skip(self, prefix: str) -> None:
        self._unread = {name: source for name, source in self._unread.items() if not name.startswith(prefix)}

    def refuse_leftovers(self, stock_config: Any = None) -> None:
        if problem := problem_with_unused(self._unread, self._is_zero, stock_config):
            raise self.refuse(problem)

    def _is_zero(self, name: str) -> bool:
        return not self._peek(name).any()

    def _is_factorised(self, prefix: str) -> bool:
        return self.is_free_form and all(f"{prefix}.{name}" in self for name in "ABc")

    def _bank(self, name: str, *shape: int) -> Tensor:
        stored = self._checked(name, shape)
        if id(stored) not in self._shared:
            self._shared[id(stored)] = stored, stored.to(self._precision, copy=True)
        return self._shared[id(stored)][1]

    def _peek(self, name: str) -> Any:
        """A tensor, or a quantised matrix."""
        if name not in self._unread:
            raise self.refuse(f"the weight {name} is missing")
        try:
            tensor = self._unread[name]()
        except KeyError as error:
            raise self.refuse(f"the quantised weight {name} lacks its {error.args[0]}") from error
        except (ValueError, RuntimeError, IndexError) as error:
            raise self.refuse(f"the weight {name} cannot be read: {one_line(error)}") from error
        if not isinstance(tensor, Tensor | Quantised):
            raise self.refuse(f"the weight {name} is not a tensor")
        return tensor.requires_grad_(False) if isinstance(tensor, Tensor) else tensor

    def _checked(self, name: str, shape: tuple[int, ...], is_float: bool = True) -> Any:
        tensor = self._peek(name)
        del self._unread[name]
        if tensor.shape != shape:
            raise self.refuse(f"the weight {name} has shape {list(tensor.shape)}, but its config implies {list(shape)}")
        if is_float and isinstance(tensor, Tensor) and tensor.dtype not in _FLOAT_TYPES:
            problem = f"the weight {name} is quantised ({tensor.dtype}) in a way that is not supported"
            raise self.refuse(f"{problem}, such as ModelOpt's; {QUANTISED_REMEDY}")
        return tensor
