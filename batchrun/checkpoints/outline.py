"""Reads the "outline" of a `torch.save` file: its contents, with each tensor replaced by its shape. No torch is needed.

Such a file is a pickle, and loading a pickle can run any code. The unpickler here never imports what the file names. It
replaces every class and function with an inert placeholder, so nothing from the file runs.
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
# A legitimate checkpoint never needs these, so a file that refers to one is rejected as unsafe.
_BARRED_MODULES = ("os", "posix", "nt", "sys", "subprocess")
_BARRED_BUILTINS = ("eval", "exec", "__import__")

_ZIP_MAGIC = b"PK"
_LEGACY_HEADERS = 3  # The number of header pickles before the content in torch's older, non-zip format.

# Models of the LULUV2 family can run their layers a second time, with extra parameters stored under these keys.
_SECOND_PASS_KEYS = ("pass_embed", "layer_gates")
_MAX_SEARCH_DEPTH = 4  # The number of levels of nested dicts to search for those keys.


class Shape(tuple[int, ...]):
    """A placeholder for a tensor, which keeps only its shape."""


class _Inert(str):
    """A placeholder for any other torch object, or for one of `_HARMLESS_GLOBALS`. It keeps only the name."""

    def __call__(self, *_: Any) -> "_Inert":
        return self


class StandIn(dict[Any, Any]):
    """A placeholder for an object of any other class, whose code is never imported. It holds the object's attributes.

    The methods exist only because the unpickler may call them while it rebuilds the object.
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
    """An unpickler that imports nothing. It raises PermissionError if the file refers to a barred name."""

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if module == "collections" and name == "OrderedDict":
            return OrderedDict
        # A pickle can set attributes on whatever we return, so return a new lambda rather than a shared function.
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
        """Return None in place of a tensor's storage, which is never read."""
        return None


def outline(path: Path) -> dict[str, Any]:
    """Return the dict that a file holds, with a Shape for each tensor. Raise ValueError if it is unusable."""
    try:
        with path.open("rb") as file:
            content = _unpickle(file)
    except Exception as error:  # A damaged pickle can raise anything.
        # The PermissionError from `find_class` has no errno, unlike one from the operating system.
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
    """Yield the key path of each nested dict that holds the parameters of a LULUV2 model's second pass.

    We search because we do not know where real checkpoints keep them. `path` is the key path of `content` itself.
    """
    # A string or a float under one of these keys is not a parameter, so it does not count as a match.
    values = [content[key] for key in _SECOND_PASS_KEYS if key in content]
    if any(not isinstance(value, str | float) for value in values):
        yield path
    if len(path) >= _MAX_SEARCH_DEPTH:
        return
    for key, value in content.items():
        if isinstance(value, dict):
            yield from second_passes(value, (*path, key))
