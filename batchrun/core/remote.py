"""Accesses files in S3, Google Cloud Storage or the Hugging Face hub, and redacts secrets from URLs in messages."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from batchrun.core.errors import Refusal, one_line

# One slash after the scheme is enough, because pathlib collapses "s3://bucket" to "s3:/bucket".
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.DOTALL)
_SCHEMES = ("s3", "gs", "hf")
# Matches "s3://user:password@", and captures "s3://".
_CREDENTIALS = re.compile(r"(\b[a-z][a-z0-9+]+:/+)[^/\s:@]*:\S*@")
_QUERY_STRING = re.compile(r"\?[\w-]+=.*", re.DOTALL)  # A signed URL carries its secret in the query string.
# Matches the error messages of Arrow's S3 and Google Cloud Storage clients when they cannot connect.
_CONNECTION_ERROR_TEXT = re.compile(r"NETWORK_CONNECTION|curlCode: |CURL error \[")
# These exceptions are matched by class name, because versions of huggingface_hub use different HTTP libraries.
_CONNECTION_ERROR_NAMES = ("ConnectError", "ConnectTimeout", "OfflineModeIsEnabled")


class Unreachable(Refusal):
    """No connection to the remote store could be made, for example on a node without network access."""


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Return whether the path is a URL. An existing local file takes precedence, whatever its name."""
    return bool(_URL.fullmatch(os.fspath(path))) and not os.path.lexists(path)


def url_of(path: str | os.PathLike[str]) -> str:
    """Return the URL with both slashes after its scheme."""
    return _URL.sub(r"\1://\2", os.fspath(path), count=1)


def without_credentials(text: str) -> str:
    """Return the text with the user name and password of every URL replaced by ***."""
    return _CREDENTIALS.sub(r"\1***@", text)


def without_secrets(name: str) -> str:
    """Redact the credentials and the query string of a URL. A local path is returned unchanged."""
    return _QUERY_STRING.sub("?***", without_credentials(name)) if _URL.match(name) else name


@contextlib.contextmanager
def file_system(path: str | os.PathLike[str], action: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec file system of a URL, and the file's name within it.

    Any exception in the `with` block is re-raised as a Refusal, an error meant for the user. `action` is the verb in
    its message, such as "read" in "cannot read s3://...".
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
    except Exception as error:  # The storage clients have no exception type in common.
        refusal_type = Unreachable if _is_connection_error(error) else Refusal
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


def _is_connection_error(error: BaseException | None) -> bool:
    """Return whether the error, or any that caused it, says that no server could be reached."""
    while error is not None:
        if type(error).__name__ in _CONNECTION_ERROR_NAMES:
            return True
        if _CONNECTION_ERROR_TEXT.search(str(error)):
            return True
        error = error.__cause__
    return False
