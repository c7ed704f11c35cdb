"""Reaches files in S3, in Google Cloud Storage or on the Hugging Face hub, and keeps secrets out of messages."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from batchrun.core.errors import Refusal, one_line

# A URL that went through pathlib has only one slash after its scheme.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.DOTALL)
_SCHEMES = ("s3", "gs", "hf")
_CREDENTIALS = re.compile(r"(\b[a-z][a-z0-9+]+:/+)[^/\s:@]*:\S*@")  # Like s3://user:password@. The group is s3://.
_QUERY = re.compile(r"\?[\w-]+=.*", re.DOTALL)  # A signed URL has its secret there.
# How Arrow's clients for S3 and Google Cloud Storage say that no server answered.
_NO_CONNECTION = re.compile(r"NETWORK_CONNECTION|curlCode: |CURL error \[")
# The hub's releases use different HTTP libraries, which give these errors the same names.
_NO_CONNECTION_ERRORS = ("ConnectError", "ConnectTimeout", "OfflineModeIsEnabled")


class Unreachable(Refusal):
    """The store gave no answer at all, as on a node without a network."""


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Return whether the path is a URL. A local file that is named like one takes precedence."""
    return bool(_URL.fullmatch(os.fspath(path))) and not os.path.lexists(path)


def url_of(path: str | os.PathLike[str]) -> str:
    """Return the URL with both slashes after its scheme."""
    return _URL.sub(r"\1://\2", os.fspath(path), count=1)


def without_credentials(text: str) -> str:
    """Return a message in which no URL shows its user and password."""
    return _CREDENTIALS.sub(r"\1***@", text)


def without_secrets(name: str) -> str:
    """Return a path as it is, and a URL without its password and its query."""
    return _QUERY.sub("?***", without_credentials(name)) if _URL.match(name) else name


@contextlib.contextmanager
def file_system(path: str | os.PathLike[str], action: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec file system of a URL, and the file's name within it.

    Whatever goes wrong in the block becomes a Refusal. `action` is the verb for its message, such as "read".
    """
    url = url_of(path)
    scheme, _, name = url.partition("://")
    failure = f"cannot {action} {without_secrets(url)}"
    if scheme not in _SCHEMES:
        raise Refusal(f"{failure}; give a local file, or a URL of s3://, gs:// or hf://datasets/")
    if _CREDENTIALS.match(url):
        raise Refusal(f"{failure}; take the credentials out of the URL, and give them in the store's usual variables")
    try:
        yield _connect(scheme, name), name
    except Refusal:
        raise
    except Exception as error:  # Each client raises errors of its own.
        refusal_type = Unreachable if _got_no_answer(error) else Refusal
        raise refusal_type(f"{failure}: {one_line(error)}") from error


def _connect(scheme: str, name: str) -> Any:
    """Return a fresh fsspec file system for the store that holds the named file."""
    if scheme == "hf":
        from huggingface_hub import HfFileSystem

        return HfFileSystem(skip_instance_cache=True)

    import pyarrow.fs
    from fsspec.implementations.arrow import ArrowFSWrapper

    if scheme == "gs":
        arrow_file_system = pyarrow.fs.GcsFileSystem()
    else:
        bucket = name.partition("/")[0]
        arrow_file_system, _ = pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")
    return ArrowFSWrapper(arrow_file_system, skip_instance_cache=True)


def _got_no_answer(error: BaseException | None) -> bool:
    """Return whether the error, or any that caused it, says that no server could be reached."""
    while error is not None:
        if type(error).__name__ in _NO_CONNECTION_ERRORS:
            return True
        if _NO_CONNECTION.search(str(error)):
            return True
        error = error.__cause__
    return False
