"""Files in S3, Google Cloud Storage or on the Hugging Face hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from batchrun.core.errors import Refusal, one_line

# A Path has only one slash after the scheme.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.DOTALL)
_SCHEMES = ("s3", "gs", "hf")
_CREDENTIALS = re.compile(r"(\b[a-z][a-z0-9+]+:/+)[^/\s:@]*:\S*@")
_QUERY = re.compile(r"\?[\w-]+=.*", re.DOTALL)  # A signed URL has its secret there.
# How Arrow's clients for S3 and Google Cloud Storage say that no server answered.
_NO_CONNECTION = re.compile(r"NETWORK_CONNECTION|curlCode: |CURL error \[")


class Unreachable(Refusal):
    """The store gave no answer at all, as on a node without a network."""


def is_remote(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.fullmatch(os.fspath(path))) and not os.path.lexists(path)


def url_of(path: str | os.PathLike[str]) -> str:
    return _URL.sub(r"\1://\2", os.fspath(path), 1)


def without_credentials(text: str) -> str:
    """Return a message in which no URL shows its user and password."""
    return _CREDENTIALS.sub(r"\1***@", text)


def without_secrets(name: str) -> str:
    """Return a path as it is, and a URL without its password and its query."""
    return _QUERY.sub("?***", without_credentials(name)) if _URL.match(name) else name


@contextlib.contextmanager
def file_system(path: str | os.PathLike[str], action: str) -> Iterator[tuple[Any, str]]:
    """An fsspec file system, and the name within it. Whatever goes wrong there becomes a Refusal."""
    url = url_of(path)
    scheme, _, name = url.partition("://")
    failure = f"cannot {action} {without_secrets(url)}"
    if scheme not in _SCHEMES:
        raise Refusal(f"{failure}; give a local file, or a URL of s3://, gs:// or hf://datasets/")
    if _CREDENTIALS.match(url):
        raise Refusal(f"{failure}; take the credentials out of the URL, and give them in the store's usual variables")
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
        kind = Unreachable if _got_no_answer(error) else Refusal
        raise kind(f"{failure}: {one_line(error)}") from error


def _got_no_answer(error: BaseException | None) -> bool:
    while error is not None:
        # The hub's releases use different HTTP libraries, which give these errors the same names.
        if type(error).__name__ in ("ConnectError", "ConnectTimeout", "OfflineModeIsEnabled"):
            return True
        if _NO_CONNECTION.search(str(error)):
            return True
        error = error.__cause__
    return False
