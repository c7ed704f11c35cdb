"""Tells whether a page of a PDF shows something that its text layer lacks, and that the model would therefore miss."""

import pypdfium2
from pypdfium2 import raw

_MAX_STAMP_CHARACTERS = 80  # A scan may have this much text: a page number, or the line that a scanner adds.
_MIN_SCANNED_FRACTION = 0.7  # Of the page's area.
_MAX_BLANK_SEGMENTS = 100  # A frame or a few rules. Text that was turned into outlines has far more.


def is_scan(page: pypdfium2.PdfPage, text: str) -> bool:
    """Tell whether a page with this text layer is a picture. A blank page is not, and nor is a scan after OCR."""
    num_characters = len(text.strip())
    if num_characters > _MAX_STAMP_CHARACTERS:
        return False
    images = list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    if num_characters == 0:
        return bool(images) or _num_drawn_segments(page) > _MAX_BLANK_SEGMENTS
    if _has_invisible_text(page):  # OCR lays such text over the picture.
        return False

    bounds = [image.get_bounds() for image in images]
    covered_area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return covered_area >= _MIN_SCANNED_FRACTION * page.get_width() * page.get_height()


def _num_drawn_segments(page: pypdfium2.PdfPage) -> int:
    paths = page.get_objects([raw.FPDF_PAGEOBJ_PATH])
    return sum(raw.FPDFPath_CountSegments(path) for path in paths)


def _has_invisible_text(page: pypdfium2.PdfPage) -> bool:
    texts = page.get_objects([raw.FPDF_PAGEOBJ_TEXT])
    return any(raw.FPDFTextObj_GetTextRenderMode(text) == raw.FPDF_TEXTRENDERMODE_INVISIBLE for text in texts)
