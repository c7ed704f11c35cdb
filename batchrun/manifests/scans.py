"""Detects scanned PDF pages. Their content is missing from the text layer, so the model would not see it."""

import pypdfium2
from pypdfium2 import raw

# A scanned page may still have a little text, such as a page number or a line that the scanner adds.
_MAX_CHARACTERS_IN_SCAN = 80
# A page with a little text counts as scanned if images cover at least this fraction of its area.
_MIN_SCANNED_FRACTION = 0.7
# A blank page may have a frame or a few ruled lines. Text converted to vector outlines has far more path segments.
_MAX_BLANK_SEGMENTS = 100


def is_scan(page: pypdfium2.PdfPage, text: str) -> bool:
    """Tell whether a page, whose extracted text is `text`, is a scan. Blank pages and scans with OCR do not count."""
    num_characters = len(text.strip())
    if num_characters > _MAX_CHARACTERS_IN_SCAN:
        return False
    images = list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    if num_characters == 0:
        return bool(images) or _num_drawn_segments(page) > _MAX_BLANK_SEGMENTS
    if _has_invisible_text(page):  # OCR software adds its result as invisible text on top of the image.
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
