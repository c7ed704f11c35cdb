"""Files in S3, Google Cloud Storage or on the Hugging Face hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from batchrun.errors import Refusal, one_line

# A Path has only one slash after the scheme.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.DOTALL)
_SCHEMES = ("s3", "gs", "hf")


def is_remote(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.fullmatch(os.fspath(path))) and not os.path.lexists(path)


def url_of(path: str | os.PathLike[str]) -> str:
    return _URL.sub(r"\1://\2", os.fspath(path), 1)


@contextlib.contextmanager
def file_system(path: str | os.PathLike[str], action: str) -> Iterator[tuple[Any, str]]:
    """An fsspec file system, and the name within it. Whatever goes wrong there becomes a Refusal."""
    scheme, _, name = url_of(path).partition("://")
    if scheme not in _SCHEMES:
        raise Refusal(f"cannot {action} {url_of(path)}; give a local file, or a URL of s3://, gs:// or hf://datasets/")
    try:
        if scheme == "hf":
            from huggingface_hub import HfFileSystem

            yield HfFileSystem(skip_instance_cache=True), name
        else:
            import pyarrow.fs
            from fsspec.implementations.arrow import ArrowFSWrapper

            stock = (
                pyarrow.fs.GcsFileSystem()
                if scheme == "gs"
                else pyarrow.fs.FileSystem.from_uri(f"s3://{name.partition('/')[0]}")[0]
            )
            yield ArrowFSWrapper(stock, skip_instance_cache=True), name
    except Refusal:
        raise
    except Exception as error:  # Each client raises errors of its own.
        raise Refusal(f"cannot {action} {url_of(path)}: {one_line(error)}") from error
