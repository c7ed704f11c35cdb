"""Reads the structure of a `torch.save` file, with each tensor as its shape. No torch.

Such a file is a pickle, and loading a pickle can run any code. The unpickler here never imports what the file names. It
puts an inert stand-in in the place of every class and function, so nothing from the file runs.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from batchrun.core.errors import one_line

_TORCH_MODULES = ("torch", "torch.storage", "torch.torch_version")
# What torch.load allows with weights_only, besides torch's own types.
_HARMLESS_GLOBALS = {
    "builtins.set",
    "__builtin__.set",
    "builtins.bytearray",
    "builtins.complex",
    "collections.Counter",
    "_codecs.encode",
}
# No metadata is made of these, so a file that names one is refused.
_BARRED_MODULES = ("os", "posix", "nt", "sys", "subprocess")
_BARRED_BUILTINS = ("eval", "exec", "__import__")

_ZIP_MAGIC = b"PK"
_LEGACY_HEADERS = 3  # In the format before zip files, so many small pickles come before the content.

_SECOND_PASS_KEYS = ("pass_embed", "layer_gates")
_MOST_SEARCH_DEPTH = 4  # How many nested dicts deep a second pass is looked for.


class Shape(tuple[int, ...]):
    """Stands for a tensor, of which only the shape is kept."""


class _Inert(str):
    """Stands for any other object of torch's, or for a harmless built-in one."""

    def __call__(self, *_: Any) -> "_Inert":
        return self


class StandIn(dict[Any, Any]):
    """Stands for an object of any other class, whose code is never imported. It holds the object's attributes.

    Its methods are those that unpickling may call.
    """

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *_: Any) -> "StandIn":
        return self

    def extend(self, items: Any) -> None:
        pass


class _Outliner(pickle.Unpickler):
    """An unpickler that imports nothing. It raises a PermissionError without an errno for a barred name."""

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if module == "collections" and name == "OrderedDict":
            return OrderedDict
        # A pickle can set attributes on what it is handed, so it gets a fresh function each time.
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return lambda storage, offset, size, *_: Shape(size)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in _TORCH_MODULES or qualified_name in _HARMLESS_GLOBALS:
            return _Inert(name)

        is_barred_builtin = module in ("builtins", "__builtin__") and name in _BARRED_BUILTINS
        if module in _BARRED_MODULES or is_barred_builtin:
            raise PermissionError(qualified_name)
        return StandIn

    def persistent_load(self, identifier: Any) -> None:
        """Stand in for a tensor's storage, which is never read."""
        return None


def outline(path: Path) -> dict[str, Any]:
    """Return the dict that a file holds, with a Shape for each tensor. If it cannot be used, a ValueError says why."""
    try:
        with path.open("rb") as file:
            content = _unpickle(file)
    except Exception as error:  # A damaged pickle can raise anything.
        is_barred = isinstance(error, PermissionError) and error.errno is None
        if is_barred:
            raise ValueError(
                f"it is an unsafe pickle: loading it would run {error}; save only tensors and plain values in it"
            ) from error
        raise ValueError(f"it is not a whole file of torch.save ({one_line(error)})") from error
    if not isinstance(content, dict):
        raise ValueError("it holds no dict")
    return content


def _unpickle(file: IO[bytes]) -> Any:
    """Return the outline of what was saved, in either of torch's two formats."""
    is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    file.seek(0)
    if is_zip:
        with zipfile.ZipFile(file) as archive:
            (pickle_name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return _Outliner(archive.open(pickle_name)).load()

    for _ in range(_LEGACY_HEADERS):
        _Outliner(file).load()
    return _Outliner(file).load()


def second_passes(content: dict[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield the keys that lead to each nested dict with the parameters of a LULUV2 model's second pass.

    They are searched for, because where real files keep them is unknown. `path` is the keys that led to `content`.
    """
    values = [content[key] for key in _SECOND_PASS_KEYS if key in content]
    if any(not isinstance(value, str | float) for value in values):
        yield path
    if len(path) >= _MOST_SEARCH_DEPTH:
        return
    for key, value in content.items():
        if isinstance(value, dict):
            yield from second_passes(value, (*path, key))
