"""Reads a `torch.save` file's structure, with each tensor as its shape. It runs nothing from the file. No torch."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from batchrun.core.errors import one_line

# What torch.load allows with weights_only, besides torch's own types.
_HARMLESS = {
    "builtins.set",
    "__builtin__.set",
    "builtins.bytearray",
    "builtins.complex",
    "collections.Counter",
    "_codecs.encode",
}
_BARRED = ("os", "posix", "nt", "sys", "subprocess")  # No metadata is made of these.
_LEGACY_HEADERS = 3


class Shape(tuple[int, ...]):
    """Stands for a tensor."""


class _Inert(str):
    """Stands for any other object of torch's."""

    def __call__(self, *_: Any) -> "_Inert":
        return self


class StandIn(dict[Any, Any]):
    """Takes the place of an object of any other class, whose code is never imported. It holds its attributes."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: Any) -> "StandIn":
        return self

    def extend(self, items: Any) -> None:
        pass


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return lambda storage, offset, size, *_: Shape(size)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.storage", "torch.torch_version") or f"{module}.{name}" in _HARMLESS:
            return _Inert(name)
        if module in _BARRED or (module in ("builtins", "__builtin__") and name in ("eval", "exec", "__import__")):
            raise PermissionError(f"{module}.{name}")
        return StandIn

    def persistent_load(self, identifier: Any) -> None:
        return None


def outline(path: Path) -> dict[str, Any]:
    """Raises ValueError with the reason why the file cannot be used."""
    try:
        with path.open("rb") as file:
            content = _read(file)
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, PermissionError) and error.errno is None:
            raise ValueError(
                f"it is an unsafe pickle: loading it would run {error}; save only tensors and plain values in it"
            ) from error
        raise ValueError(f"it is not a whole file of torch.save ({one_line(error)})") from error
    if not isinstance(content, dict):
        raise ValueError("it holds no dict")
    return content


def _read(file: IO[bytes]) -> Any:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        return [_Outliner(file).load() for _ in range(_LEGACY_HEADERS + 1)][-1]
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _Outliner(archive.open(name)).load()


def second_passes(content: dict[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys that lead to each dict with parameters of a second pass. Where real files keep them is unknown."""
    if any(name in content and not isinstance(content[name], str | float) for name in ("pass_embed", "layer_gates")):
        yield path
    for key, value in content.items() if len(path) < 4 else ():
        if isinstance(value, dict):
            yield from second_passes(value, (*path, key))
