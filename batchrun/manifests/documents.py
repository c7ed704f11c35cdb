"""A request's document: given in the manifest, or in files beside it."""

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
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")


class Document(NamedTuple):
    text: str | None = None
    images: tuple[Image, ...] = ()


class DocumentLoader:
    def __init__(self, pdf: str) -> None:
        self._pdf = pdf
        self._from_file = lru_cache(maxsize=4)(self._read_document)  # Flat rows name one file many times.

    def load(self, fields: Fields, folder: Path) -> Document:
        if "document_path" not in fields:
            return _from_parts(fields["document"], folder)
        if "document" in fields:
            raise RowError(ErrorCode.BAD_FIELD, "document_path", "it cannot go with 'document'; keep only one of them")
        name = values.filled_text("document_path", fields["document_path"])
        with _reading(name, ErrorCode.UNREADABLE_DOCUMENT, "document_path"):
            stamp = stamp_of(folder / name)
            read = self._from_file if stamp and stamp.is_settled else self._read_document
            return read(folder / name, stamp)

    def _read_document(self, path: Path, _: Stamp | None) -> Document:
        content = _content(path)
        if content.startswith(b"%PDF-"):
            return self._read_pdf(path, content)
        if content.startswith(_IMAGE_STARTS) or content[8:15] == b"WEBPVP8":
            return Document("", (Image(0, hashlib.sha256(content).hexdigest(), None, str(path.absolute())),))
        try:
            return Document(content.decode(marked_encoding(content) or "utf-8").replace("\r\n", "\n"))
        except UnicodeDecodeError as error:
            raise ValueError(f"is not UTF-8 text (at byte {error.start + 1}); save it as UTF-8") from error

    def _read_pdf(self, path: Path, content: bytes) -> Document:
        import pypdfium2

        from batchrun.manifests.scans import is_scan

        try:
            with pypdfium2.PdfDocument(content) as pdf:
                if self._pdf == "images":
                    digest = hashlib.sha256(content).hexdigest()
                    return Document("", tuple(Image(0, digest, page, str(path.absolute())) for page in range(len(pdf))))
                pages = [page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in pdf]
                scans = [at + 1 for at, text in enumerate(pages) if self._pdf == "text" and is_scan(pdf[at], text)]
        except pypdfium2.PdfiumError as error:
            raise ValueError(f"is a damaged or locked PDF ({one_line(error)}); replace it") from error
        if not any(map(str.strip, pages)):
            raise ValueError("has no text layer; use --pdf images with a model that reads images")
        if scans:
            raise ValueError(
                f"has {len(scans):,} page(s) that are scans or pictures, like page {scans[0]}; use --pdf images with a "
                "model that reads images, add a text layer by OCR, or leave them out with --pdf skip-scans"
            )
        return Document("\n\n".join(page for page in pages if page.strip()))


def _from_parts(value: Any, folder: Path) -> Document:
    if type(value) is str:
        return Document(value)
    text, images = "", []
    for part in values.parts("document", value):
        if "image" not in part:
            text += values.part_text("document", part)
        elif "text" in part:
            raise values.bad("document", part, "either text or an image in each part")
        else:
            images.append(_image(len(text), values.filled_text("document", part["image"]), folder, "document"))
    return Document(text, tuple(images))


def images_of(messages: list[Fields], folder: Path) -> tuple[Image, ...]:
    """It takes them out of the messages."""
    images, start = [], 0
    for message in messages:
        if type(message.get(values.IMAGES)) is values.ImageParts:
            images += [_image(start + at, name, folder, "messages") for at, name in message.pop(values.IMAGES)]
        start += len(message["content"]) + 1
    return tuple(images)


def _image(at: int, name: str, folder: Path, field: str) -> Image:
    is_data = name.startswith("data:")
    with _reading(name[:40] if is_data else name, ErrorCode.UNREADABLE_IMAGE, field):
        if is_data:
            return Image(at, hashlib.sha256(urlopen(name).read()).hexdigest(), None, name)
        if name.startswith(("http://", "https://")):
            raise ValueError("is not fetched; download it, and give its path or a data URL")
        path = folder / (url2pathname(urlsplit(name).path) if name.startswith("file://") else name)
        return Image(at, hashlib.sha256(_content(path)).hexdigest(), None, str(path.absolute()))


def names_files(fields: Fields) -> bool:
    return "document_path" in fields or (
        type(fields.get("document")) is list and "image" in repr(fields["document"]).lower()
    )


def _content(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("is not a file; give a path relative to the manifest's folder")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise ValueError(f"is larger than {MAX_DOCUMENT_BYTES >> 20} MiB; split it")
    return path.read_bytes()


@contextlib.contextmanager
def _reading(name: str, code: ErrorCode, field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RowError(code, field, f"{without_secrets(name)[:200]} {error}") from error
    except OSError as error:
        problem = f"cannot read {without_secrets(name)[:200]} ({error.strerror or one_line(error)}); make it readable"
        raise RowError(code, field, problem) from error
