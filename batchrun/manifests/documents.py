"""Loads a request's document and its images, which are given in the manifest or in files beside it.

An image is not decoded here. It is only hashed, so that its request's hash changes when the image does.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.remote import without_secrets
from batchrun.core.requests import Image
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.manifests.formats.text import marked_encoding
from batchrun.manifests.record import Fields

MAX_DOCUMENT_BYTES = 64 << 20

_PDF_MAGIC = b"%PDF-"
_IMAGE_MAGICS = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")  # PNG, JPEG, and TIFF in either byte order.
_WEBP_MAGIC = b"WEBPVP8"
_WEBP_MAGIC_OFFSET = 8  # It follows "RIFF" and the file's size.
_NUM_CACHED_FILES = 4
# The maximum number of characters of a file name or a data URL to show in an error message.
_MAX_SHOWN_NAME_LENGTH = 200
_MAX_SHOWN_DATA_URL_LENGTH = 40


class Document(NamedTuple):
    """What a question is about. Each image knows its position in the text."""

    text: str | None = None
    images: tuple[Image, ...] = ()


class DocumentLoader:
    """Loads the documents of a manifest's records. `pdf` is the value of --pdf: text, images or skip-scans."""

    def __init__(self, pdf: str) -> None:
        self._pdf_mode = pdf
        # A table with one row per question often names the same file in many consecutive rows.
        self._read_file_cached = lru_cache(maxsize=_NUM_CACHED_FILES)(self._read_file)

    def load(self, fields: Fields, folder: Path) -> Document:
        """Return the record's `document` or `document_path`, or raise RowError. Paths are relative to `folder`."""
        if "document_path" not in fields:
            return _inline_document(fields["document"], folder)
        if "document" in fields:
            raise RowError(ErrorCode.BAD_FIELD, "document_path", "it cannot go with 'document'; keep only one of them")
        name = values.filled_text("document_path", fields["document_path"])
        with _failing_as_row_error(name, ErrorCode.UNREADABLE_DOCUMENT, "document_path"):
            path = folder / name
            stamp = stamp_of(path)
            # The stamp is the file's size and timestamps. Timestamps are coarse, so a file that has just changed could
            # change again and keep its stamp. Only a file whose last change is old enough ("settled") is cached.
            if stamp and stamp.is_settled:
                return self._read_file_cached(path, stamp)
            return self._read_file(path, stamp)

    def _read_file(self, path: Path, stamp: Stamp | None) -> Document:
        """Read a PDF, an image or a text, depending on its first bytes. `stamp` is only part of the cache key."""
        content = _read_bytes(path)
        if content.startswith(_PDF_MAGIC):
            return self._read_pdf(path, content)
        if content.startswith(_IMAGE_MAGICS) or content.startswith(_WEBP_MAGIC, _WEBP_MAGIC_OFFSET):
            return Document("", (_file_image(path, _digest(content)),))
        try:
            text = content.decode(marked_encoding(content) or "utf-8")
        except UnicodeDecodeError as error:
            raise ValueError(f"is not UTF-8 text (at byte {error.start + 1}); save it as UTF-8") from error
        return Document(text.replace("\r\n", "\n"))

    def _read_pdf(self, path: Path, content: bytes) -> Document:
        """Return a PDF's text layer, or with --pdf images an image of each page."""
        import pypdfium2

        from batchrun.manifests.scans import is_scan

        try:
            with pypdfium2.PdfDocument(content) as pdf:
                if self._pdf_mode == "images":
                    digest = _digest(content)
                    images = tuple(_file_image(path, digest, page=page) for page in range(len(pdf)))
                    return Document("", images)
                page_texts = [page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in pdf]
                scanned_pages = []
                if self._pdf_mode == "text":  # With skip-scans, scanned pages are not an error.
                    for index, text in enumerate(page_texts):
                        if is_scan(pdf[index], text):
                            scanned_pages.append(index + 1)
        except pypdfium2.PdfiumError as error:
            raise ValueError(f"is a damaged or locked PDF ({one_line(error)}); replace it") from error

        filled_texts = [text for text in page_texts if text.strip()]
        if not filled_texts:
            raise ValueError("has no text layer; use --pdf images with a model that reads images")
        if scanned_pages:
            raise ValueError(
                f"has {len(scanned_pages):,} page(s) that are scans or pictures, like page {scanned_pages[0]}; "
                "use --pdf images with a model that reads images, add a text layer by OCR, "
                "or leave them out with --pdf skip-scans"
            )
        return Document("\n\n".join(filled_texts))


def _inline_document(value: Any, folder: Path) -> Document:
    """Return the document for a `document` field, which is a text or a list of texts and images."""
    if type(value) is str:
        return Document(value)
    text = ""
    images = []
    for part in values.parts("document", value):
        if "image" not in part:
            text += values.part_text("document", part)
        elif "text" in part:
            raise values.bad("document", part, "either text or an image in each part")
        else:
            name = values.filled_text("document", part["image"])
            images.append(_load_image(name, folder, position=len(text), field="document"))
    return Document(text, tuple(images))


def images_of(messages: list[Fields], folder: Path) -> tuple[Image, ...]:
    """Take the images out of the messages, in place, and return them.

    An image's position is its offset in the text of all the messages, joined with one separator character.
    """
    images = []
    message_start = 0
    for message in messages:
        if type(message.get(values.IMAGES)) is values.ImageParts:
            for offset, name in message.pop(values.IMAGES):
                images.append(_load_image(name, folder, position=message_start + offset, field="messages"))
        message_start += len(message["content"]) + 1
    return tuple(images)


def refers_to_files(fields: Fields) -> bool:
    """Return whether the record's document may come from other files, which can change while the manifest does not."""
    if "document_path" in fields:
        return True
    # The list's parts may be malformed, so search its repr rather than walk it. A false positive only costs time.
    document = fields.get("document")
    return type(document) is list and "image" in repr(document).lower()


def _load_image(name: str, folder: Path, position: int, field: str) -> Image:
    """Return the image at a path, a file URL or a data URL, or raise RowError."""
    is_data_url = name.startswith("data:")
    shown_name = name[:_MAX_SHOWN_DATA_URL_LENGTH] if is_data_url else name
    with _failing_as_row_error(shown_name, ErrorCode.UNREADABLE_IMAGE, field):
        if is_data_url:
            content = urlopen(name).read()  # This decodes the data URL, without any network access.
            return Image(at=position, sha256=_digest(content), path=name)
        if name.startswith(("http://", "https://")):
            raise ValueError("is not fetched; download it, and give its path or a data URL")
        if name.startswith("file://"):
            name = url2pathname(urlsplit(name).path)
        path = folder / name
        return _file_image(path, _digest(_read_bytes(path)), position=position)


def _file_image(path: Path, digest: str, position: int = 0, page: int | None = None) -> Image:
    return Image(at=position, sha256=digest, page=page, path=str(path.absolute()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("is not a file; give a path relative to the manifest's folder")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise ValueError(f"is larger than {MAX_DOCUMENT_BYTES >> 20} MiB; split it")
    return path.read_bytes()


@contextlib.contextmanager
def _failing_as_row_error(name: str, code: ErrorCode, field: str) -> Iterator[None]:
    """Turn a failure to read the named file into a RowError.

    A ValueError's message is appended to the file's name, so it must read like "is not a file".
    """
    try:
        yield
    except ValueError as error:
        raise RowError(code, field, f"{_name_for_message(name)} {error}") from error
    except OSError as error:
        reason = error.strerror or one_line(error)
        raise RowError(code, field, f"cannot read {_name_for_message(name)} ({reason}); make it readable") from error


def _name_for_message(name: str) -> str:
    return without_secrets(name)[:_MAX_SHOWN_NAME_LENGTH]
