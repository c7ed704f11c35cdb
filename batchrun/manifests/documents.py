"""A request's document: given in the manifest, or in a file beside it."""

from pathlib import Path

from batchrun.errors import ErrorCode, RowError, one_line
from batchrun.manifests import values
from batchrun.manifests.record import Fields

MAX_DOCUMENT_BYTES = 64 << 20


def load_document(fields: Fields, folder: Path) -> str | None:
    if "document_path" not in fields:
        return values.joined_parts("document", fields["document"]) if "document" in fields else None
    if "document" in fields:
        raise RowError(ErrorCode.BAD_FIELD, "document_path", "it cannot go with 'document'; keep only one of them")
    name = values.filled_text("document_path", fields["document_path"])
    path = folder / name
    try:
        if not path.is_file():
            raise _unreadable(f"{name} is not a file; give a path relative to the manifest's folder")
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise _unreadable(f"{name} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB; split it")
        content = path.read_bytes()
        if content.startswith(b"%PDF-"):
            raise RowError(ErrorCode.UNSUPPORTED, "document_path", f"{name} is a PDF; give its text in a UTF-8 file")
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise _unreadable(f"{name} is not UTF-8 text (at byte {error.start + 1}); save it as UTF-8") from error
    except OSError as error:
        raise _unreadable(f"cannot read {name} ({error.strerror or one_line(error)}); make it readable") from error


def _unreadable(problem: str) -> RowError:
    return RowError(ErrorCode.UNREADABLE_DOCUMENT, "document_path", problem)
